"""What a measurement found, as plain data. Times are in nanoseconds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from gpugauge.model.causes import Cause, Line

Basis = Literal["busy", "timestamps"]
Cache = Literal["cold", "warm"]
Regime = Literal["burst", "sustained"]
Verdict = Literal["faster", "slower", "same", "undecided"]


@dataclass(frozen=True)
class Estimate:
    """A mean with its 95% interval. `note` tells of drift or a second mode.

    `count` samples were taken. The first `warm_up` of them are left out of every figure here.
    """

    value: float
    low: float
    high: float
    count: int
    converged: bool
    minimum: float | None = None
    median: float | None = None
    p95: float | None = None
    maximum: float | None = None
    note: str | None = None
    warm_up: int = 0

    @property
    def half_width(self) -> float:
        return (self.high - self.low) / 2

    def __float__(self) -> float:
        return self.value


@dataclass(frozen=True)
class Missing:
    """Stands where a counter has no value, and says why."""

    reason: str
    value: None = None
    low: None = None
    high: None = None
    count: int = 0
    converged: bool = False


Counters = Mapping[str, Estimate | Missing]


@dataclass(frozen=True)
class Conditions:
    """What has to be equal for two measurements to be comparable."""

    backend: str
    basis: Basis  # "busy": the union of the dispatches. "timestamps": the span between two timestamps.
    cache: Cache
    regime: Regime
    repeats: int = 1
    copies: bool = True
    kernels: str | None = None
    precision: float = 0.01
    clock_mhz: float | None = None
    throttle: str | None = None  # the reasons seen, with commas between; None if there were none


@dataclass(frozen=True)
class ScopeFigures:
    """All scopes of one path together, nested ones included, for one call of the workload."""

    path: str
    time: Estimate
    span: Estimate
    calls: float  # how often a call of the workload enters it
    counters: Counters = field(default_factory=dict)
    # The path of the scope around it, by which counters add up. A capture does not store it.
    parent: str | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Dispatch:
    """One kernel, copy, memset or pass of the workload."""

    index: int
    name: str
    kind: str
    time: Estimate
    path: str | None = None
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    calls: float = 1.0  # the share of the workload's calls that ran it
    counters: Counters = field(default_factory=dict)
    graph: int | None = None  # the CUDA graph that it is a node of
    # The rest is filled in by `explain`.
    local_bytes: int | None = None  # of each thread: spilled registers, and arrays that are not in registers
    occupancy: float | None = None  # the share of an SM's warps that its launch allows, from 0 to 1
    occupancy_limit: str | None = None  # "registers", "shared memory" or "block size"; None at 1
    stalls: Mapping[str, float] = field(default_factory=dict)  # its samples' shares by reason, largest first
    lines: tuple[Line, ...] = ()  # the largest share first
    causes: tuple[Cause, ...] = ()  # the largest cost first


@dataclass(frozen=True)
class Figures:
    """Everything that one measurement estimated."""

    name: str
    params: Mapping[str, Any]
    conditions: Conditions
    time: Estimate
    span: Estimate
    host: Estimate
    scopes: Mapping[str, ScopeFigures] = field(default_factory=dict)
    dispatches: tuple[Dispatch, ...] = ()
    counters: Counters = field(default_factory=dict)
    passes: int | None = None  # that the counters took
    flops: float | None = None  # of one call, as the user declared
    bytes: float | None = None
    notes: tuple[str, ...] = ()
    checksums: Mapping[str, str] = field(default_factory=dict)  # of the files that lines and causes name

    @property
    def explained(self) -> bool:
        return any(dispatch.occupancy is not None for dispatch in self.dispatches)

    @property
    def converged(self) -> bool:
        """Whether the time reached the precision, and the whole's counters unless `explain` read them."""
        counters = (c for c in self.counters.values() if isinstance(c, Estimate))
        return self.time.converged and (self.explained or all(c.converged for c in counters))

    def rate(self, amount: float | None) -> Estimate | None:
        """How much of something that one call does is done in a second of `time`."""
        time = self.time
        if amount is None or time.value <= 0:
            return None
        value, low, high = (
            1e9 * amount / ns if ns > 0 else math.inf for ns in (time.value, time.high, time.low)
        )
        return Estimate(value, low, high, time.count, time.converged, warm_up=time.warm_up)


@dataclass(frozen=True)
class Contrast:
    """One candidate against the baseline. Ratios are its time over the baseline's."""

    figures: Figures
    ratio: Estimate
    verdict: Verdict
    span_ratio: Estimate
    span_verdict: Verdict

    @property
    def span_differs(self) -> bool:
        """Busy time hides launch gaps, so the span can tell another story."""
        return self.span_verdict not in (self.verdict, "undecided")


@dataclass(frozen=True)
class Compared:
    baseline: Figures
    contrasts: tuple[Contrast, ...]


def listed_params(params: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in params.items())


def title_text(figures: Figures) -> str:
    params = listed_params(figures.params)
    return f"{figures.name} [{params}]" if params else figures.name
