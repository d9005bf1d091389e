"""Calls workloads on a timer, a round at a time, and collects the scopes and ranges that they open."""

import math
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import perf_counter, perf_counter_ns
from typing import Any

import numpy as np

from gpugauge.backends.protocols import Backend, Holds, NamedRange, SeparatesCalls, Timer
from gpugauge.measuring.options import Options, Workload
from gpugauge.measuring.rounds import ClosedScope, Round, RoundReader
from gpugauge.model.errors import DeviceError
from gpugauge.model.names import COMMUNICATION
from gpugauge.model.scopes import Scope, ScopeLog, path_in, scope

_MOST_RETAKES = 5
# A workload that waits for the device waits for the hold too, so each hold has a limit.
_SPARE_HOLD_NS = 200_000
_LONGEST_HOLD_NS = 50_000_000


class Sampler:
    """A sample is `repeats` calls of one workload, each of them: setup, clear the cache, run."""

    def __init__(self, on: Backend, timer: Timer, workloads: Sequence[Workload], options: Options) -> None:
        self._timer = timer
        self._workloads = workloads
        self._setup = options.bound_setup()
        self._cold = options.cache_on(on) == "cold"
        # Calls share a submission and a pair of marks only if nothing has to come between them.
        self._calls_in_range = 1 if self._cold or self._setup else options.repeats
        self._ranges_in_sample = options.repeats // self._calls_in_range
        self._between_calls = timer.between_calls if isinstance(timer, SeparatesCalls) else None
        self._log = ScopeLog(timer.mark)
        self.reader = RoundReader(on, options, self._calls_in_range)
        self._log.parents = self.reader.parents

    def run(self, blocks: Iterable[Sequence[int]], most_s: float = math.inf) -> Round:
        """Take a sample of each workload that each block names, starting no block after `most_s`.

        Where the host's pace could change the busy time, each sample is taken twice: as it comes for the
        span and the host's time, and with the device held until the call is queued for all else.
        """
        paced, needs_hold = self._take(blocks, most_s)
        # The ranks of a collective must make the same calls, whichever streams each of them uses.
        needs_hold |= any(map(COMMUNICATION.search, paced.seen or ()))
        if not (needs_hold and isinstance(self._timer, Holds)):
            return paced
        hold_ns = min(int(2 * self._calls_in_range * paced.host.max()) + _SPARE_HOLD_NS, _LONGEST_HOLD_NS)
        held, _ = self._take([paced.workload.tolist()], hold_ns=hold_ns)
        scope_span = held.scope_span.copy()
        known = paced.scope_span.shape[1]
        scope_span[:, :known] = np.maximum(scope_span[:, :known], paced.scope_span)
        return replace(held, span=np.maximum(paced.span, held.span), host=paced.host, scope_span=scope_span)

    def _take(
        self, blocks: Iterable[Sequence[int]], most_s: float = math.inf, hold_ns: int = 0
    ) -> tuple[Round, bool]:
        """Take each sample once. Also tells whether the timer asks for a hold."""
        deadline = perf_counter() + most_s
        for _ in range(_MOST_RETAKES):
            if hold_ns and isinstance(self._timer, Holds):
                self._timer.hold(hold_ns)
            taken, ranges = [], []
            for block in blocks:
                taken.append(block)
                for index in block:
                    workload = self._workloads[index]
                    ranges += [self._run_range(workload) for _ in range(self._ranges_in_sample)]
                if perf_counter() > deadline:
                    break
            timings = self._timer.poll(wait=True)
            scopes = with_ranges(self._log.take_closed(), self._log.parents, timings.ranges)
            if timings.lost:
                raise DeviceError(
                    f"The driver dropped {timings.lost:,} records, so any time would be too low. "
                    "Measure a smaller piece of work, and let no other thread launch work meanwhile."
                )
            if not timings.disjoint:
                return self.reader.read(
                    np.ravel(taken), np.array(ranges), scopes, timings
                ), timings.needs_hold
            blocks, deadline = taken, math.inf
        raise DeviceError(
            f"The device's clock jumped in {_MOST_RETAKES} rounds in a row, so it gave no usable time. "
            "Power management can do that: try again with the machine idle and plugged in."
        )

    def _run_range(self, workload: Workload) -> tuple[int, int, int]:
        """Gives the first mark, the last, and the host's time between them."""
        timer = self._timer
        arguments = timer.begin()
        if self._setup is not None:
            wait_for_jax(self._setup(*arguments))
        if self._cold:
            timer.clear_cache()
        self._log.start()
        try:
            first = timer.mark()
            began = perf_counter_ns()
            result = workload(*arguments)
            for _ in range(self._calls_in_range - 1):
                if self._between_calls is not None:
                    self._between_calls()
                result = workload(*arguments)
            host_ns = perf_counter_ns() - began
            wait_for_jax(result)
            last = timer.mark()
        finally:
            self._log.stop()
        timer.submit()
        return first, last, host_ns


def wait_for_jax(result: object) -> None:
    """Wait for a result of JAX, which can launch from a thread of its own after the call has returned."""
    if result is not None and (wait := getattr(sys.modules.get("jax"), "block_until_ready", None)):
        wait(result)


_replaced = threading.Lock()


@contextmanager
def torch_ranges_as_scopes() -> Iterator[None]:
    """Inside, `record_function` and `torch.cuda.nvtx.range` open scopes.

    Neither would reach CUPTI: the first emits nothing without a profiler, and NVTX stays off for good in a
    library that has used it before a tool was there.
    """
    profiler = sys.modules.get("torch.autograd.profiler")
    if profiler is None or not _replaced.acquire(blocking=False):
        yield
        return
    open_scopes: dict[int, list[Scope]] = defaultdict(list)

    def push(name: str) -> int:
        stack = open_scopes[threading.get_ident()]
        stack.append(scope(name or "unnamed"))
        stack[-1].__enter__()
        return len(stack) - 1

    def pop() -> int:
        if stack := open_scopes[threading.get_ident()]:
            stack.pop().__exit__(None, None, None)
        return len(stack)

    def enter(function: Any) -> Any:
        scope(function.name or "unnamed").__enter__()
        return own_enter(function)

    def leave(function: Any, *error: Any) -> Any:
        scope(function.name or "unnamed").__exit__(*error)
        return own_exit(function, *error)

    own_enter, own_exit = profiler.record_function.__enter__, profiler.record_function.__exit__
    replacements: list[tuple[Any, dict[str, Any]]] = [
        (profiler.record_function, {"__enter__": enter, "__exit__": leave})
    ]
    if nvtx := getattr(sys.modules["torch"]._C, "_nvtx", None):
        replacements.append((nvtx, {"rangePushA": push, "rangePop": pop}))
    with ExitStack() as undo:
        undo.callback(_replaced.release)
        for owner, functions in replacements:
            for name, function in functions.items():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, function)
        yield


def with_ranges(
    scopes: Sequence[ClosedScope], parents: dict[str, str], ranges: Sequence[NamedRange]
) -> Sequence[ClosedScope]:
    """Scopes and ranges together, each with its path through both. It adds to the log's `parents`."""
    if not ranges:
        return scopes
    rows = [(row[0][len(parents[row[0]]) + 1 :], *row[1:]) if parents[row[0]] else row for row in scopes]
    rows += [(name, thread, first, last, first) for name, thread, first, last in ranges]
    nested: list[ClosedScope] = []
    around: list[ClosedScope] = []
    for name, thread, first, last, entered in sorted(rows, key=lambda row: (row[1], row[2], -row[3])):
        while around and (around[-1][1] != thread or around[-1][3] < last):
            around.pop()
        path = path_in(around[-1][0] if around else "", name, parents)
        around.append((path, thread, first, last, entered))
        nested.append(around[-1])
    return nested
