"""The parallel map on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import Any

from gpugauge.model.errors import GaugeError, InputError, UnavailableError
from gpugauge.model.version import VERSION

CONNECT_TIMEOUT_S = 10.0
# An adaptive cluster may have no worker until it has work, and a nanny restarts one that died.
NO_WORKER_TIMEOUT_S = 120.0
_LOOK_EVERY_S = 1.0
# Enough to even out the workers' loads. A task for each item would cost the scheduler more than it saves.
_TASKS_PER_THREAD = 16


@contextmanager
def connect(address: str) -> Iterator[Any]:
    if not address.strip():
        raise InputError("The cluster's address is empty. Give it as tcp://HOST:8786.")
    try:
        client = _distributed().Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}: {error}\n"
            "Start one with `dask scheduler`, and workers with `dask worker ADDRESS`."
        ) from None
    with client:
        yield client


def cluster_map(client: Any, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Dask runs an item again if its worker dies, so `function` must be safe to repeat."""
    listed = list(items)
    size = max(1, len(listed) // (_TASKS_PER_THREAD * max(4, sum(client.nthreads().values()))))
    chunks = [listed[at : at + size] for at in range(0, len(listed), size)]
    futures = deque(client.map(_run_chunk, chunks, function=function, version=VERSION, pure=False))
    try:
        while futures:
            yield from _next_results(client, futures)
    except _distributed().KilledWorker:
        raise GaugeError(
            "One task killed several workers, most likely for lack of memory. Allow 1 GB for each thread."
        ) from None
    except CancelledError as error:
        raise GaugeError(f"The Dask scheduler went away or dropped the work: {error}") from None
    except GaugeError:
        raise
    except (ImportError, RuntimeError) as error:
        # The scheduler unpickles tasks too, and reports its failure to as a RuntimeError.
        raise UnavailableError(
            f"The cluster could not run the work: {error}\n"
            f"Its scheduler and every worker need gpugauge {VERSION}, on the same Python."
        ) from None
    finally:
        for future in futures:
            future.release()


def _next_results(client: Any, futures: deque[Any]) -> list[Any]:
    """Those of the first task. Raises as soon as any is seen to have failed."""
    alone_s = 0.0
    while not futures[0].done():
        # Not `result(timeout)`, whose TimeoutError could as well be the task's own.
        with client.as_current(), suppress(TimeoutError):
            _distributed().wait(futures[0], timeout=_LOOK_EVERY_S)
            break
        for future in futures:
            if future.status in ("error", "cancelled"):
                future.result()
        alone_s = 0.0 if client.nthreads() else alone_s + _LOOK_EVERY_S
        if alone_s >= NO_WORKER_TIMEOUT_S:
            raise UnavailableError(
                f"The cluster has had no worker for {alone_s:.0f} s. "
                f"Start some with: dask worker {client.scheduler.address}"
            )
    results: list[Any] = futures.popleft().result()
    return results


def _distributed() -> Any:
    try:
        import distributed
    except ImportError:
        raise UnavailableError(
            "--cluster needs Dask, which is not installed. Add it with: pip install 'dask[distributed]'"
        ) from None
    return distributed


def _run_chunk(items: list[Any], function: Callable[[Any], Any], version: str) -> list[Any]:
    if version != VERSION:
        raise UnavailableError(f"A worker has gpugauge {VERSION}, and this is {version}. Install the same.")
    return [function(item) for item in items]
