"""Counters on CUDA: the workload is called once for each pass, and each kernel is a range.

CUPTI cannot make ranges of the kernels in a graph, or of copies. A workload that launches a graph, or only
copies, gets a range between each two marks instead.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import perf_counter_ns

import numpy as np

from gpugauge.backends.counting import Readings, different_work, refuse_collectives
from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.activity import listen
from gpugauge.backends.cuda.counters.dry_run import Rehearsal, launch_times, rehearse
from gpugauge.backends.cuda.counters.eviction import Eviction
from gpugauge.backends.cuda.counters.native import AUTO_RANGE, USER_RANGE
from gpugauge.backends.cuda.counters.readings import readings_of
from gpugauge.backends.cuda.counters.session import Session, device_catalogue, session
from gpugauge.model.errors import DeviceError


@contextmanager
def collecting(index: int, names: Sequence[str]) -> Iterator["RangeCollector"]:
    with ExitStack() as resources:
        yield RangeCollector(index, names, resources)


class RangeCollector:
    _first: Rehearsal
    _session: Session

    def __init__(self, index: int, names: Sequence[str], resources: ExitStack) -> None:
        self._index, self._names, self._resources = index, names, resources
        self._catalogue = device_catalogue(index)
        self._configuration = self._catalogue.configuration(names)
        self._context = resources.enter_context(driver.context_of(index))
        self._eviction: Eviction | None = None
        self._listener = resources.enter_context(listen(serial=True))
        self._rehearsed = False
        self._marking = threading.Lock()
        self._mark = 0
        self._pass_edges_ns: list[int] = []  # when each pass of this round began and ended

    @property
    def passes(self) -> int:
        return self._configuration.passes

    def rehearse(self, workload: Callable[[], object]) -> None:
        seen = rehearse(workload, self._listener, self._index)
        if self._rehearsed:
            if difference := self._first.difference(seen):
                raise different_work(difference)
            return
        refuse_collectives(seen.names)
        self._first, self._rehearsed = seen, True
        mode, ranges = (AUTO_RANGE, len(seen.names)) if seen.by_kernel else (USER_RANGE, 2 * seen.scopes + 1)
        # CUPTI drops ranges beyond its room without a word. One to spare shows that there were more.
        self._session = self._resources.enter_context(
            session(self._context, self._configuration, mode, ranges + 1)
        )

    def begin(self, pass_index: int) -> tuple[()]:
        if pass_index == 0:
            self._pass_edges_ns.clear()
            self._session.begin_round()
        return ()

    def clear_cache(self) -> None:
        self._eviction = self._eviction or Eviction(self._index, self._context, self._resources)
        driver.synchronise_all()
        self._eviction.run()

    def start(self) -> None:
        driver.synchronise_all()
        self._session.start_pass()
        self._mark = 0
        self._pass_edges_ns.append(perf_counter_ns())

    def mark(self, commands: object = None) -> int:
        with self._marking:
            self._mark += 1
            self._session.mark(self._mark)
            return self._mark

    def stop(self) -> None:
        self._pass_edges_ns.append(perf_counter_ns())
        if self._session.stop_pass() != (len(self._pass_edges_ns) == 2 * self.passes):
            raise DeviceError(f"CUPTI planned {self.passes} passes, and then ran another number of them.")

    def read(self) -> Readings:
        launched = launch_times(self._listener.take(wait=True).calls)
        launches = np.diff(np.searchsorted(launched, self._pass_edges_ns))[::2]
        if launches.min() != launches.max():
            raise different_work(f"they made from {launches.min()} to {launches.max()} launches")
        values = self._configuration.evaluate(self._session.end_round())
        count = len(next(iter(values.values())))
        expected = len(self._first.names) if self._first.by_kernel else self._mark + 1
        if count != expected:
            raise different_work(
                f"counters came for {count} kernels or scopes where {expected} were expected"
            )
        return readings_of(self._catalogue, self._names, values, self._first)
