"""Live tracing on CUDA."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter_ns

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda import driver, nvml, nvtx
from gpugauge.backends.cuda.activity import Listener, listen
from gpugauge.backends.cuda.calls import Detail, waits
from gpugauge.backends.cuda.library import cupti
from gpugauge.backends.cuda.records import CALL, WORK, Records, chosen, concatenated
from gpugauge.backends.cuda.work import (
    call_columns,
    lacks_queued_times,
    latest_submits,
    launches,
    plain_kernels,
    work_columns,
)
from gpugauge.backends.tracing import Traced, Tracer
from gpugauge.model.source import Source

# The record of a call is made when it returns, so it can come a little after that of its work.
_CALL_LAG_NS = 50_000_000
# Work that ended this long ago is passed on even if something launched before it still runs.
_LONGEST_HOLD_NS = 600_000_000
# A kernel that never ends must not make everything after it wait in memory.
_LONGEST_BACKLOG_NS = 60_000_000_000
# To synchronise would spoil a graph that the program is capturing just then, so it is the last resort.
_PATIENCE_S = 5.0
# Larger batches no longer fit in memory that is being reused, and fresh pages slow the whole process.
_BACKLOG_BYTES = 16 << 20
# This many kernels, and nothing else, show a program for which the cost of each launch matters.
_PLAIN_RUN = 1000
_SHORT_QUEUE_NS = 10_000_000


class CudaTracer:
    """Records of host calls double the cost of a launch, so it keeps only those that the program needs.

    It has none while the program launches nothing but plain kernels. Anything else switches on those of all
    launches, and it then drops those of kernels again unless threads have to be told apart.
    """

    def __init__(self, listener: Listener, all_calls: bool, queued_times: bool) -> None:
        """`queued_times` says that kernels are sure to carry their own submit times."""
        self._listener = listener
        self._least_detail = Detail.EVERYTHING if all_calls else Detail.WORK
        self._choosing = threading.Lock()
        self._kernels_seen = 0
        self._ranges = nvtx.Ranges()
        self._held = np.empty(0, WORK)
        self._calls = np.empty(0, CALL)
        self._devices: set[int] = set()
        if all_calls or not (queued_times and listener.doze()):
            listener.want(max(self._least_detail, Detail.LAUNCHES))

    def tell_threads_apart(self) -> None:
        # Every caller waits until the records are on, and not just the first.
        with self._choosing:
            if self._least_detail < Detail.LAUNCHES:
                self._least_detail = Detail.LAUNCHES
                self._listener.want(Detail.LAUNCHES)

    def has_backlog(self) -> bool:
        return self._listener.unread_bytes() > _BACKLOG_BYTES

    def drain(self, final: bool) -> Traced:
        asked_ns, detail = perf_counter_ns(), self._listener.detail
        records = self._listener.take(wait=final, patience_s=_PATIENCE_S)
        if not final:
            self._adapt(records, detail)
        work = concatenated([self._held, records.work], WORK)
        calls = concatenated([self._calls, records.calls], CALL)
        submit, thread = launches(work, calls)
        launched = latest_submits(work, submit)

        settled_ns = self._listener.complete_until_ns - _CALL_LAG_NS
        ready = final | (work["end"] < max(settled_ns, asked_ns - _LONGEST_HOLD_NS))
        horizon_ns = max(int(launched[~ready].min(initial=settled_ns)), asked_ns - _LONGEST_BACKLOG_NS)
        self._held, self._calls = chosen(work, ~ready), chosen(calls, calls["end"] >= horizon_ns)
        rows = np.flatnonzero(ready)
        rows = rows[np.argsort(launched[rows], kind="stable")]

        self._devices.update(np.flatnonzero(np.bincount(records.work["device"])).tolist())
        theirs = records.calls["thread"] != threading.get_native_id()
        kept = theirs if self._least_detail == Detail.EVERYTHING else theirs & waits(records.calls)
        return Traced(
            work=pa.table(work_columns(chosen(work, rows), submit[rows], thread[rows])),
            launched_ns=launched[rows],
            calls=pa.table(call_columns(chosen(records.calls, kept))),
            closed=self._ranges.closed_by(records.markers),
            still_open=self._ranges.still_open(),
            horizon_ns=horizon_ns,
            lost=records.lost,
        )

    def _adapt(self, records: Records, detail: Detail) -> None:
        """Go down a step from the `detail` that the records were made with, if they allow it."""
        work = records.work
        self._kernels_seen += len(work)
        if len(np.unique(records.markers["thread"])) > 1 or lacks_queued_times(work):
            self.tell_threads_apart()
        with self._choosing:
            if detail <= self._least_detail or self._kernels_seen < _PLAIN_RUN:
                return
            if detail == Detail.LAUNCHES:
                self._listener.want(Detail.SUBMITS)
            elif _only_launching(records):
                self._listener.doze()

    def readings(self) -> list[tuple[int, str, float]]:
        in_use = driver.devices_in_use()
        return [(index, *reading) for index in in_use for reading in nvml.read_all(index).items()]

    def describe(self, source: Source) -> None:
        source.api, source.api_version = "CUDA", driver.version()
        source.devices = [
            nvml.describe(index) for index in sorted(self._devices.union(driver.devices_in_use()))
        ]


def _only_launching(records: Records) -> bool:
    """Behind a long queue the host may be in a wait just now, whose record would be lost."""
    work = records.work
    if len(work) < _PLAIN_RUN or len(records.calls) or len(records.markers):
        return False
    return bool(plain_kernels(work).all() and (work["start"] - work["queued"]).max() < _SHORT_QUEUE_NS)


@contextmanager
def tracing(all_calls: bool = False) -> Iterator[Tracer]:
    """It neither initialises CUDA nor makes a context. One thread drains it, and its calls are left out."""
    driver.load_driver_library()
    nvtx.route_to_cupti()
    # NVML's first answers take tens of milliseconds, during which the program's own calls can wait.
    for index in driver.devices_in_use():
        nvml.describe(index)
        nvml.read_all(index)
    # CUPTI promises them only if they were asked for before CUDA started, though 13.0 always gives them.
    queued_times = cupti().release == "13.0" or not driver.device_count()
    with listen(nvtx=True) as listener:
        yield CudaTracer(listener, all_calls, queued_times)
