"""Runs workloads on a timer, a round at a time."""

import math
import sys
from collections.abc import Iterable, Sequence
from time import perf_counter, perf_counter_ns

import numpy as np

from gpugauge.backends.protocols import Backend, SeparatesCalls, Timer
from gpugauge.measuring.options import Options, Workload
from gpugauge.measuring.rounds import Round, RoundReader
from gpugauge.model.errors import DeviceError
from gpugauge.model.scopes import ScopeLog

_MOST_RETAKES = 5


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

    def run(self, blocks: Iterable[Sequence[int]], most_s: float = math.inf) -> Round:
        """Take a sample of each workload that each block names, starting no block after `most_s`."""
        deadline = perf_counter() + most_s
        for _ in range(_MOST_RETAKES):
            taken, ranges = [], []
            for block in blocks:
                taken.append(block)
                for index in block:
                    workload = self._workloads[index]
                    ranges += [self._run_range(workload) for _ in range(self._ranges_in_sample)]
                if perf_counter() > deadline:
                    break
            timings = self._timer.poll(wait=True)
            scopes = self._log.take_closed()
            if timings.lost:
                raise DeviceError(
                    f"The driver dropped {timings.lost:,} records, so any time would be too low. "
                    "Measure a smaller piece of work, and let no other thread launch work meanwhile."
                )
            if not timings.disjoint:
                return self.reader.read(np.ravel(taken), np.array(ranges), scopes, timings)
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
            settle(self._setup(*arguments))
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
            settle(result)
            last = timer.mark()
        finally:
            self._log.stop()
        timer.submit()
        return first, last, host_ns


def settle(result: object) -> None:
    """JAX can launch from a thread of its own after the call has returned."""
    if result is not None and (wait := getattr(sys.modules.get("jax"), "block_until_ready", None)):
        wait(result)
