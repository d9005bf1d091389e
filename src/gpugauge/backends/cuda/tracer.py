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
from gpugauge.backends.cuda.records import CALL, WORK, chosen, concatenated
from gpugauge.backends.cuda.work import call_columns, latest_submits, launches, work_columns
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
_BACKLOG_BYTES = 12 << 20


class CudaTracer:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._ranges = nvtx.Ranges()
        self._held = np.empty(0, WORK)
        self._calls = np.empty(0, CALL)
        self._devices: set[int] = set()

    def has_backlog(self) -> bool:
        return self._listener.unread_bytes() > _BACKLOG_BYTES

    def drain(self, final: bool) -> Traced:
        asked_ns = perf_counter_ns()
        records = self._listener.take(wait=final, patience_s=_PATIENCE_S)
        work = concatenated([self._held, records.work], WORK)
        calls = concatenated([self._calls, records.calls], CALL)
        submit, thread = launches(work, calls)
        launched = latest_submits(work, submit)

        settled_ns = self._listener.complete_until_ns - _CALL_LAG_NS
        # The record of a launch can lie in a later buffer than its work, behind work that still runs.
        awaits_call = (submit < 0) & (self._listener.detail > Detail.WORK)
        held_since_ns = asked_ns - np.where(awaits_call, _LONGEST_BACKLOG_NS, _LONGEST_HOLD_NS)
        ready = final | (work["end"] < np.maximum(settled_ns, held_since_ns))
        horizon_ns = max(int(launched[~ready].min(initial=settled_ns)), asked_ns - _LONGEST_BACKLOG_NS)
        self._held, self._calls = chosen(work, ~ready), chosen(calls, calls["end"] >= horizon_ns)
        rows = np.flatnonzero(ready)
        rows = rows[np.argsort(launched[rows], kind="stable")]

        self._devices.update(np.flatnonzero(np.bincount(records.work["device"])).tolist())
        theirs = records.calls["thread"] != threading.get_native_id()
        kept = theirs if self._listener.detail == Detail.EVERYTHING else theirs & waits(records.calls)
        return Traced(
            work=pa.table(work_columns(chosen(work, rows), submit[rows], thread[rows])),
            launched_ns=launched[rows],
            calls=pa.table(call_columns(chosen(records.calls, kept))),
            closed=self._ranges.closed_by(records.markers),
            still_open=self._ranges.still_open(),
            horizon_ns=horizon_ns,
            lost=records.lost,
        )

    def readings(self) -> list[tuple[int, str, float]]:
        in_use = driver.devices_in_use()
        return [
            (index, *reading)
            for index in in_use
            for reading in nvml.read_all(driver.device_uuid(index)).items()
        ]

    def describe(self, source: Source) -> None:
        source.api, source.api_version = "CUDA", driver.version()
        source.devices = [
            nvml.describe(index) for index in sorted(self._devices.union(driver.devices_in_use()))
        ]


@contextmanager
def tracing(detail: Detail) -> Iterator[Tracer]:
    """It neither initialises CUDA nor makes a context. One thread drains it, and its calls are left out."""
    driver.load_driver_library()
    nvtx.route_to_cupti()
    # NVML's first answers take tens of milliseconds, during which the program's own calls can wait.
    for index in driver.devices_in_use():
        nvml.describe(index)
        nvml.read_all(driver.device_uuid(index))
    # Without the times of launches, NVTX ranges could be given no work.
    with listen(detail, nvtx=detail > Detail.WORK) as listener:
        yield CudaTracer(listener)
