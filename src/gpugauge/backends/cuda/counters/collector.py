"""Counters on CUDA: the workload is called once for each pass, and each kernel is a range.

CUPTI cannot make ranges of the kernels in a graph, or of copies. A workload that launches a graph, or only
copies, gets a range between each two marks instead.
"""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from ctypes import c_void_p
from time import perf_counter_ns

import numpy as np

from gpugauge.backends.counting import Readings, different_work, refuse_collectives
from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.activity import listen
from gpugauge.backends.cuda.context import Context
from gpugauge.backends.cuda.counters.dry_run import DryRun, dry_run, launch_times
from gpugauge.backends.cuda.counters.native import AUTO_RANGE, USER_RANGE
from gpugauge.backends.cuda.counters.readings import readings_of
from gpugauge.backends.cuda.counters.session import RANGES_KEPT, Session, device_catalogue, session
from gpugauge.model.errors import DeviceError


class RangeCollector:
    """`around_first_run(context)` is entered for the first call, before any counter has met its kernels."""

    _first: DryRun
    _session: Session

    def __init__(
        self,
        index: int,
        names: Sequence[str],
        around_first_run: Callable[[c_void_p], AbstractContextManager[object]],
        resources: ExitStack,
    ) -> None:
        self._around_first_run = around_first_run
        self._index, self._names, self._resources = index, names, resources
        self._catalogue = device_catalogue(index)
        self._configuration = self._catalogue.configuration(names)
        self._context = Context(index, resources)
        self._listener = resources.enter_context(listen(serial=True))
        self._has_run = self._cold = False
        self._marking = threading.Lock()
        self._mark = 0
        self._calls = self._most_calls = 0  # in each pass
        self._call_edges_ns: list[int] = []  # when each call of these passes began and ended
        self._unread: list[Readings] = []

    @property
    def passes(self) -> int:
        return self._configuration.passes

    def dry_run(self, workload: Callable[[], object]) -> None:
        if self._has_run:
            if difference := self._first.difference(dry_run(workload, self._listener, self._index)):
                raise different_work(difference)
            return
        with self._around_first_run(self._context.handle):
            seen = dry_run(workload, self._listener, self._index)
        refuse_collectives(seen.names)
        self._first, self._has_run = seen, True

    def batch(self, rounds: int) -> int:
        seen = self._first
        mode, ranges = (AUTO_RANGE, len(seen.names)) if seen.by_kernel else (USER_RANGE, 2 * seen.scopes + 1)
        # CUPTI drops ranges beyond its room without a word. One to spare shows that there were more.
        if not self._most_calls:
            room = max(min(rounds, (RANGES_KEPT - 1) // ranges), 1) * ranges + 1
            self._session = self._resources.enter_context(
                session(self._context.handle, self._configuration, mode, room)
            )
            self._most_calls = (self._session.terms.capacity - 1) // ranges if seen.by_kernel else 1
        self._calls = min(rounds, self._most_calls)
        return self._calls

    def begin(self, pass_index: int) -> tuple[()]:
        if pass_index == 0:
            self._call_edges_ns.clear()
        return ()

    def clear_cache(self) -> None:
        self._cold = True

    def start(self) -> None:
        # A memset is no kernel's range, so there it can come last, after CUPTI has used the cache itself.
        clears_last = self._cold and self._first.by_kernel
        if not self._call_edges_ns:
            if not clears_last:
                self._session.prime()
            self._session.begin_round()
        self._prepare(clear=self._cold and not clears_last)
        self._session.start_pass()
        self._prepare(clear=clears_last)
        self._mark = 0
        self._call_edges_ns.append(perf_counter_ns())

    def between_calls(self) -> None:
        self._call_edges_ns.append(perf_counter_ns())
        self._prepare(clear=self._cold)
        self._call_edges_ns.append(perf_counter_ns())

    def _prepare(self, clear: bool) -> None:
        """Let earlier work end. The cache is cleared as it is for timing, so that both describe one state."""
        driver.synchronise_all()
        if clear:
            self._context.clear_cache()
            self._context.synchronise()

    def mark(self, commands: object = None) -> int:
        with self._marking:
            self._mark += 1
            self._session.mark(self._mark)
            return self._mark

    def stop(self) -> None:
        self._call_edges_ns.append(perf_counter_ns())
        if self._session.stop_pass() != (len(self._call_edges_ns) == 2 * self._calls * self.passes):
            raise DeviceError(f"CUPTI planned {self.passes} passes, and then ran another number of them.")

    def read(self) -> Readings:
        self._unread = self._unread or self._read_rounds()
        return self._unread.pop(0)

    def _read_rounds(self) -> list[Readings]:
        launched = launch_times(self._listener.take(wait=True).calls)
        launches = np.diff(np.searchsorted(launched, self._call_edges_ns))[::2]
        if launches.min() != launches.max():
            raise different_work(f"they made from {launches.min()} to {launches.max()} launches")
        values = self._configuration.evaluate(self._session.end_round())
        count = len(next(iter(values.values())))
        expected = self._calls * len(self._first.names) if self._first.by_kernel else self._mark + 1
        if count != expected:
            raise different_work(
                f"counters came for {count} kernels or scopes where {expected} were expected"
            )
        by_call = {name: each.reshape(self._calls, -1) for name, each in values.items()}
        return [
            readings_of(
                self._catalogue, self._names, {name: v[call] for name, v in by_call.items()}, self._first
            )
            for call in range(self._calls)
        ]
