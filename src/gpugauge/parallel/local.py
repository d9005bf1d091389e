"""One parallel map for importing and summarising: on local cores, or on a Dask cluster."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from gpugauge.model.errors import GaugeError, InputError

T = TypeVar("T")
R = TypeVar("R")
# Like the built-in `map`: results come in the order of the items. Both must pickle.
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

# A worker takes about half a second to start, so less work than this is quicker without one.
_WORTH_A_POOL_S = 1.5
_LOOK_EVERY_S = 0.4
_CHUNK_S = 0.1  # of work in each message to a worker
# Each may need 1 GB, and beyond this the disk is the limit.
_MAX_DEFAULT_WORKERS = 16


@contextmanager
def mapper(cluster: str | None = None, jobs: int | None = None) -> Iterator[Map]:
    """The map for a command's --cluster and --jobs."""
    if jobs is not None and jobs < 1:
        raise InputError(f"The number of jobs must be at least 1, not {jobs}.")
    if cluster is None:
        yield partial(local_map, jobs=jobs)
        return
    from gpugauge.parallel.cluster import cluster_map, connect

    with connect(cluster) as client:
        yield partial(cluster_map, client)


def local_map(function: Callable[[Any], Any], items: Iterable[Any], jobs: int | None = None) -> Iterator[Any]:
    """Work through the items here, and hand the rest to other processes once that looks worthwhile."""
    waiting = deque(items)
    if len(waiting) < 2 or jobs == 1:
        yield from map(function, waiting)
        return
    starter = _PoolStarter(function, waiting, jobs)
    starter.start()
    try:
        yield from map(function, _take_all(waiting, starter.lock))
        yield from starter.results()
    finally:
        starter.stop()


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int = 1) -> Iterator[R]:
    """Like `map`, but threads work on the next items while the caller uses a result.

    It gains only where `function` lets go of the interpreter's lock, as numpy and Arrow do.
    """
    pending: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _take_all(waiting: deque[Any], lock: threading.Lock) -> Iterator[Any]:
    while True:
        with lock:
            if not waiting:
                return
            item = waiting.popleft()
        yield item


class _PoolStarter(threading.Thread):
    """Watches the caller's pace, even in the middle of one large item, and gives what is left to a pool."""

    def __init__(self, function: Callable[[Any], Any], waiting: deque[Any], jobs: int | None) -> None:
        super().__init__(daemon=True)
        self.lock = threading.Lock()
        self._function, self._waiting, self._jobs = function, waiting, jobs
        self._count = len(waiting)
        self._over = threading.Event()
        self._pool: Any = None
        self._results: Iterable[Any] = ()
        self._broken: BrokenExecutor | None = None

    def run(self) -> None:
        began = time.perf_counter()
        while not self._over.wait(_LOOK_EVERY_S):
            left = len(self._waiting)
            each_s = (time.perf_counter() - began) / max(1, self._count - left)
            if left * each_s > _WORTH_A_POOL_S:
                self._hand_over(each_s)
                return

    def _hand_over(self, each_s: float) -> None:
        # Unlike multiprocessing, loky neither forks a process that has threads and a GPU context
        # nor runs the user's script again in each worker.
        import loky

        workers = self._jobs or min(loky.cpu_count(), _MAX_DEFAULT_WORKERS)
        if (workers := min(workers, len(self._waiting) + 1)) < 2:
            return
        # Where no process can be made, as in a daemon or a sandbox, the caller just goes on.
        with suppress(OSError, AssertionError, NotImplementedError, BrokenExecutor):
            # OpenBLAS would start a spinning thread for each core in each worker.
            self._pool = loky.ProcessPoolExecutor(workers, env={"OPENBLAS_NUM_THREADS": "1"})
            # The caller also goes on while the workers start, which import the function's module.
            started = [self._pool.submit(callable, self._function) for _ in range(workers)]
            while not started[0].done():
                if self._over.wait(0.01):
                    return
            started[0].result()
            with self.lock:
                chunk = max(1, min(int(_CHUNK_S / each_s), len(self._waiting) // (4 * workers)))
                try:
                    self._results = self._pool.map(self._function, list(self._waiting), chunksize=chunk)
                except BrokenExecutor as error:  # an item has killed a worker, and might kill the caller too
                    self._broken = error
                self._waiting.clear()

    def results(self) -> Iterator[Any]:
        try:
            if self._broken:
                raise self._broken
            yield from self._results
        except BrokenExecutor:
            raise GaugeError(
                "A worker process died, most likely for lack of memory. Use fewer with --jobs (jobs=)."
            ) from None

    def stop(self) -> None:
        self._over.set()
        self.join()
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)
