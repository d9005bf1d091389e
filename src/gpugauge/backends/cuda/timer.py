"""Timing on CUDA. A mark is a host time, and work falls between marks by when it was submitted."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter_ns

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.activity import listen
from gpugauge.backends.cuda.context import Context, clearing_streams
from gpugauge.backends.cuda.records import MEMSET, Rows, chosen
from gpugauge.backends.cuda.work import latest_submits, launches, work_columns
from gpugauge.backends.protocols import Timings
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column
from gpugauge.model.errors import InputError

_NO_MARKS: Ints = np.empty(0, np.int64)


class CudaTimer:
    """Without an `index`, the device is the one that the first work runs on, and `found` hears of it."""

    def __init__(
        self, index: int | None, found: Callable[[int], None], back_to_back: bool, resources: ExitStack
    ) -> None:
        self._index = index
        self._chosen_by_user = index is not None
        self._found = found
        self._back_to_back = back_to_back
        self._resources = resources
        self._context = None if index is None else Context(index, resources)
        driver.synchronise_all()
        self._listener = resources.enter_context(listen())
        self._queues_ahead = back_to_back
        self._first_mark = True
        self._last_mark = 0
        self._firsts: list[int] = []
        self._lasts: list[int] = []

    def begin(self) -> tuple[()]:
        self._first_mark = True
        return ()

    def clear_cache(self) -> None:
        if self._context is not None:
            self._context.barrier()
            self._context.clear_cache()

    def mark(self, commands: object = None) -> int:
        if self._first_mark:
            self._first_mark = False
            self._follow_earlier_work()
            self._firsts.append(perf_counter_ns())
            return self._firsts[-1]
        now = self._last_mark = perf_counter_ns()
        return now

    def submit(self) -> None:
        self._lasts.append(self._last_mark)

    def poll(self, wait: bool) -> Timings:
        driver.synchronise_all()
        records = self._listener.take(wait)
        work = self._counted(records.work)
        submit, thread = launches(work, records.calls)
        marks = submit
        if (submit < 0).any():
            # Work that no traced call launched, such as a copy of the driver's own, is placed by when it ran.
            ran = latest_submits(work, submit)
            last = np.array([self._firsts[0], *self._lasts])[np.searchsorted(self._firsts, ran, side="right")]
            marks = np.where(submit < 0, np.minimum(ran, last - 1), submit)
        # A host that queues ahead of the device hides the gaps between its launches from the span. A lone
        # dispatch has none, and is sampled about twice as fast that way.
        in_each = np.searchsorted(np.sort(marks), [self._firsts, self._lasts])
        self._queues_ahead = self._back_to_back or bool((in_each[1] - in_each[0] <= 1).all())
        self._firsts, self._lasts = [], []
        rows = pa.table(work_columns(work, submit, thread) | {"mark": column(marks)})
        return Timings(_NO_MARKS, _NO_MARKS, rows, records.lost)

    def _follow_earlier_work(self) -> None:
        if self._context is None:
            driver.synchronise_all()
        elif self._queues_ahead:
            self._context.barrier()
        else:
            self._context.synchronise()

    def _counted(self, work: Rows) -> Rows:
        """The workload's work on our device, in launch order."""
        counts = np.ones(len(work), np.bool_)
        for stream in clearing_streams.intersection(np.unique(work["stream"]).tolist()):
            counts &= (work["stream"] != stream) | (work["kind"] != MEMSET)
        if self._chosen_by_user:
            counts &= work["device"] == self._index
        else:
            self._note_devices(np.flatnonzero(np.bincount(work["device"][counts])).tolist())
        rows = np.flatnonzero(counts)
        return chosen(work, rows[np.lexsort((work["start"][rows], work["correlation"][rows]))])

    def _note_devices(self, used: list[int]) -> None:
        if self._index is None and len(used) == 1:
            self._index = used[0]
            self._context = Context(used[0], self._resources)
            self._found(used[0])
        elif used and used != [self._index]:
            raise InputError(
                f"The workload uses more than one CUDA device, {used[-1]} among them, and a measurement is "
                f"of one. Say which, as in on=gg.CUDA({used[0]})."
            )
