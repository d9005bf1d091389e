"""Times one workload, or several in turns, until the figures converge, and compares them."""

import random
import time
from collections.abc import Callable, Sequence

import numpy as np

from gpugauge.backends.protocols import Backend, ClockReading, ReadsClock
from gpugauge.measuring.history import History
from gpugauge.measuring.options import Options, Workload
from gpugauge.measuring.rounds import Round
from gpugauge.measuring.sampler import Sampler
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.model.measurement import Compared, Contrast, Figures
from gpugauge.model.names import COMMUNICATION, short_name
from gpugauge.stats.paired import ratio, verdict
from gpugauge.stats.stopping import FIRST_LOOK_IF_SHORT, MOST_SAMPLES, SHORT_COUNT, Stopping, reaches

# An H100 holds its clock through about 30 ms of its heaviest work.
_ROUND_S = {"burst": 0.01, "sustained": 0.1}
# Its power controller then overshoots, and takes about a second to settle.
_SETTLING_S = 1.0
_LONGEST_ROUND_S = 0.1
# Clearing the cache is work too, and so a round of tiny kernels is bounded.
_LEAST_BLOCK_S = 1e-5
_QUIET_BLOCK_S = 2e-5
_MOST_WARM_UP_CALLS = 8
_NAMES_SHOWN = 8

# Tells whether the samples so far reach a precision.
Judge = Callable[[History, float], bool]
# Is called after each round.
Progress = Callable[[History], None]

# NVML's readings lag by about a tenth of a second, and a power cap lets go within a few of those.
_LONGEST_REST_S = 0.4
_REST_STEP_S = 0.01
# A device that idles for more of the time than this does not reach its power limit.
_HEAVY_DUTY = 0.5

# An interval as wide as the margin can never lie within it. So an undecided comparison goes on, but only
# to this share of the precision, or a true difference of just the margin would run until the timeout.
_FINEST = 0.25


def time_workloads(
    on: Backend, workloads: Sequence[Workload], options: Options, judge: Judge, progress: Progress
) -> History:
    with on.timer(back_to_back=options.regime == "sustained") as timer:
        sampler = Sampler(on, timer, workloads, options)
        first = sampler.run([range(len(workloads))])
        _check_first_calls(first, options)
        sampler.reader.forget()
        loop = _Loop(on, sampler, options, first)
        if options.iterations is None:
            loop.until_converged(judge, progress)
        else:
            loop.exactly(options.iterations, progress)
        return loop.history


def time_converged(history: History, precision: float) -> bool:
    return reaches(history.times(0), precision)


def ratios_converged(history: History, precision: float) -> bool:
    ratios = (ratio(history.times(0), history.times(i), precision) for i in range(1, history.workloads))
    return all(
        found.converged and (verdict(found) != "undecided" or found.half_width <= _FINEST * precision)
        for found in ratios
    )


def contrast(history: History, figures: Sequence[Figures], precision: float) -> Compared:
    """Each workload against the first."""
    contrasts = []
    for index, candidate in enumerate(figures[1:], 1):
        time = ratio(history.times(0), history.times(index), precision)
        span = ratio(history.spans(0), history.spans(index), precision)
        contrasts.append(Contrast(candidate, time, verdict(time), span, verdict(span)))
    return Compared(figures[0], tuple(contrasts))


def _check_first_calls(first: Round, options: Options) -> None:
    if first.seen is None:
        return
    if not first.dispatch_calls.any(axis=1).all():
        if first.seen and (options.kernels is not None or not options.copies):
            names = list(dict.fromkeys(map(short_name, first.seen)))
            raise NoWorkError(
                f"kernels={options.kernels!r} and copies={options.copies} leave none of a workload's "
                f"dispatches. These ran: {', '.join(names[:_NAMES_SHOWN])}."
            )
        raise NoWorkError(
            "The workload launched nothing on the GPU. Check that its data is on the GPU, that it does not "
            "return a cached result, and that on= names the device that it uses."
        )
    collective = next(filter(COMMUNICATION.search, first.seen), None)
    if collective and options.iterations is None:
        raise InputError(
            f"The workload runs a collective ({short_name(collective)}). Ranks that stopped at different "
            "counts would hang in it: pass the same iterations=N on every rank."
        )


class _Loop:
    """Takes rounds of blocks. A block is one sample of every workload, in random order, so drift cancels."""

    def __init__(self, on: Backend, sampler: Sampler, options: Options, first: Round) -> None:
        workloads = len(first.workload)
        self.history = History(on, options, sampler.reader, workloads)
        self._on = on
        self._sampler = sampler
        self._options = options
        self._sustained = options.regime == "sustained"
        self._pacer = Pacer(on, options.precision, options.timeout)
        # Without a cleared cache as a fixed reset, a candidate would find the cache as another left it.
        self._calls_each = 2 if workloads > 1 and options.cache_on(on) == "warm" else 1
        # Seeded, so that every rank of a collective takes the same order.
        self._random = random.Random(0)
        self._block_s = self._calls_each * self._device_s(first)

    def until_converged(self, judge: Judge, progress: Progress) -> None:
        timeout = self._options.timeout
        settling_s = min(_SETTLING_S, timeout / 3) if self._sustained else 0.0
        settled_at = time.perf_counter() + settling_s
        while time.perf_counter() < settled_at:
            self._round(MOST_SAMPLES, keep=False)
        stopping = Stopping(self._options.precision, timeout - settling_s)

        def reached(precision: float) -> bool:
            return (not self._sustained or self.history.clock_is_steady()) and judge(self.history, precision)

        # Longer work is mostly quiet enough for the earliest look. Tiny kernels never are.
        first_count = FIRST_LOOK_IF_SHORT if self._block_s >= _QUIET_BLOCK_S else SHORT_COUNT
        while True:
            count = self.history.count
            self._round(MOST_SAMPLES if self._sustained else stopping.wanted() if count else first_count)
            progress(self.history)
            if stopping.elapsed_s >= settling_s and stopping.done(self.history.count, reached):
                break
        self.history.timed_out = not stopping.converged or 0 < settling_s < _SETTLING_S

    def exactly(self, iterations: int, progress: Progress) -> None:
        """The count of calls depends on nothing but `iterations`, so that ranks stay in step."""
        warm_up = iterations if self._sustained else min(iterations // 4, _MOST_WARM_UP_CALLS)
        while warm_up:
            warm_up -= self._round(warm_up, keep=False)
        while self.history.count < iterations:
            self._round(iterations - self.history.count)
            progress(self.history)

    def _round(self, most_blocks: int, keep: bool = True) -> int:
        if not self._sustained:
            self._pacer.rest()
        work_s = _ROUND_S[self._options.regime]
        blocks = max(1, min(most_blocks, int(work_s / max(self._block_s, _LEAST_BLOCK_S))))
        # Light work can go on for longer without heating the device, and each round has a cost.
        most_s = min(_LONGEST_ROUND_S, self._options.timeout / 10) if self.history.count else work_s
        began = time.perf_counter()
        done = self._sampler.run((self._block() for _ in range(blocks)), most_s)
        blocks = len(done.workload) // self.history.workloads // self._calls_each
        self._block_s = self._device_s(done) / blocks
        self._pacer.note_round(done.time.mean(), self._device_s(done), time.perf_counter() - began)
        if keep:
            scored = np.arange(len(done.workload)) % self._calls_each == self._calls_each - 1
            self.history.add(done, np.where(scored, done.workload, -1), read_clock(self._on))
        return blocks

    def _block(self) -> list[int]:
        order = list(range(self.history.workloads))
        self._random.shuffle(order)
        return [index for index in order for _ in range(self._calls_each)]

    def _device_s(self, done: Round) -> float:
        return float(done.time.sum()) * self._options.repeats / 1e9


def read_clock(on: Backend) -> ClockReading | None:
    return on.read_clock() if isinstance(on, ReadsClock) else None


class Pacer:
    """Rests between rounds where the device would otherwise lower its clock."""

    def __init__(self, on: Backend, precision: float, timeout: float) -> None:
        self._on = on
        self._precision = precision
        self._longest_rest_s = min(_LONGEST_REST_S, timeout / 10)
        self._quickest_ns = np.inf
        self._rest_s = 0.0
        self._heats = False

    def note_round(self, mean_ns: float, busy_s: float, wall_s: float) -> None:
        """Plan a rest if the round was heavy and slower than before. The driver reports throttling late."""
        if busy_s > _HEAVY_DUTY * wall_s and mean_ns > self._quickest_ns * (1 + self._precision):
            self._heats = isinstance(self._on, ReadsClock)
        self._quickest_ns = min(self._quickest_ns, mean_ns)
        self._rest_s = min(busy_s, self._longest_rest_s) if self._heats else 0.0

    def rest(self) -> None:
        deadline = time.perf_counter() + self._longest_rest_s
        if self._rest_s:
            time.sleep(self._rest_s)
        while (clock := read_clock(self._on)) and clock.throttle and time.perf_counter() < deadline:
            time.sleep(_REST_STEP_S)
