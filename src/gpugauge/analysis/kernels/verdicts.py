"""What limits each kernel, judged from its counters."""

import math
from dataclasses import dataclass
from typing import Literal

from gpugauge.model.causes import Cause
from gpugauge.model.measurement import Dispatch, Figures

Bound = Literal["memory", "compute", "latency", "too small"]

_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_COMPUTE = "sm__throughput" + _OF_PEAK
_MEMORY = "gpu__compute_memory_throughput" + _OF_PEAK  # the busiest part of L1, L2 and DRAM
_DRAM = "gpu__dram_throughput" + _OF_PEAK
_OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
_WAITING = "smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct"

# A unit that is busy for this share of its peak sets the pace. Below it, no unit is the limit.
_SATURATED_PERCENT = 60.0
# Starting, filling and draining the GPU take a few microseconds, which is much of a shorter kernel.
_SHORT_NS = 10_000.0
# Warps that wait on memory for this share of their lives are doing little else.
_MOSTLY_WAITING_PERCENT = 80.0
_WARP_THREADS = 32
# Tiled kernels often leave a few SMs over, as with 128 blocks on 132. That is not what limits them.
_ENOUGH_SMS = 0.9


@dataclass(frozen=True)
class KernelVerdict:
    """The limit of one dispatch and the figures behind it. A figure is None if it was not collected."""

    index: int  # in the measurement's dispatches
    name: str
    path: str | None
    time_ns: float
    bound: Bound
    evidence: str  # one sentence
    percent_of_peak: float | None = None  # of the busiest unit, 0 to 100
    compute_percent: float | None = None
    memory_percent: float | None = None
    occupancy_percent: float | None = None
    # A point on a roofline, and the two roofs over it.
    intensity: float | None = None  # arithmetic operations for each byte to or from DRAM
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    peak_flops_per_s: float | None = None  # for this kernel's mix of precisions and tensor operations
    peak_bytes_per_s: float | None = None
    unit: str | None = None  # the busiest, such as "DRAM", "L2", "L1" or "tensor cores"
    causes: tuple[Cause, ...] = ()  # from `explain`, the largest cost first


def verdicts(figures: Figures) -> tuple[KernelVerdict, ...]:
    """One for each dispatch whose counters settle the question. The preset "overview" always does."""
    if _COMPUTE not in figures.counters:
        return ()
    # What the user declared for the workload is a kernel's own only if there is no other.
    declared_flops = figures.flops if len(figures.dispatches) == 1 else None
    judged = (_verdict(dispatch, declared_flops) for dispatch in figures.dispatches)
    return tuple(verdict for verdict in judged if verdict is not None)


def _verdict(dispatch: Dispatch, declared_flops: float | None) -> KernelVerdict | None:
    limit = _limit(dispatch)
    if limit is None:
        return None
    compute, memory = _value(dispatch, _COMPUTE), _value(dispatch, _MEMORY, _DRAM)
    peak_bytes_per_s = _value(dispatch, "peak_dram_bytes_per_s")
    flops, moved = _value(dispatch, "flops"), _value(dispatch, "dram_bytes")
    flops = declared_flops if flops is None else flops
    seconds = dispatch.time.value / 1e9
    if memory is None and moved is not None:  # a copy, which has counts but no throughputs
        memory = _ratio(100 * moved, seconds * (peak_bytes_per_s or 0))
    return KernelVerdict(
        dispatch.index,
        dispatch.name,
        dispatch.path,
        dispatch.time.value,
        *limit,
        percent_of_peak=max((share for share in (compute, memory) if share is not None), default=None),
        compute_percent=compute,
        memory_percent=memory,
        occupancy_percent=_value(dispatch, _OCCUPANCY),
        intensity=_ratio(flops, moved),
        flops_per_s=_ratio(flops, seconds),
        bytes_per_s=_ratio(moved, seconds),
        peak_flops_per_s=_value(dispatch, "peak_flops_per_s"),
        peak_bytes_per_s=peak_bytes_per_s,
        causes=dispatch.causes,
    )


def _limit(dispatch: Dispatch) -> tuple[Bound, str] | None:
    if dispatch.kind in ("copy", "memset"):
        if dispatch.time.value < _SHORT_NS:
            return "too small", f"A {dispatch.kind} so short that starting it takes most of its time."
        return "memory", f"A {dispatch.kind} does nothing but move bytes."
    compute, memory = _value(dispatch, _COMPUTE), _value(dispatch, _MEMORY, _DRAM)
    if compute is None or memory is None:
        return None
    if max(compute, memory) < _SATURATED_PERCENT:
        return _unsaturated(dispatch, f"compute is at {compute:.0f}% of peak and memory at {memory:.0f}%")
    if compute > memory:
        return "compute", f"The SMs run at {compute:.0f}% of peak, memory at {memory:.0f}%."
    dram = _value(dispatch, _DRAM)
    # One point allows for the two having been read in different passes.
    level = "Memory" if dram is None else "DRAM" if dram >= memory - 1 else "The L1 or L2 cache"
    return "memory", f"{level} runs at {memory:.0f}% of peak, the SMs at {compute:.0f}%."


def _unsaturated(dispatch: Dispatch, shares: str) -> tuple[Bound, str] | None:
    """No unit is near its peak: either there is too little work, or the work spends its time waiting."""
    if dispatch.time.value < _SHORT_NS:
        return "too small", f"It is over before the GPU has filled; {shares}."
    sms, waiting = _value(dispatch, "sm_count"), _value(dispatch, _WAITING)
    if sms is None or waiting is None or dispatch.grid is None or dispatch.block is None:
        return None
    blocks, threads = math.prod(dispatch.grid), math.prod(dispatch.block)
    # A lone warp that only waits is following a chain of loads, which more SMs would not shorten.
    chain = blocks * threads <= _WARP_THREADS and waiting >= _MOSTLY_WAITING_PERCENT
    if blocks < _ENOUGH_SMS * sms and not chain:
        return "too small", f"Its grid gives work to {blocks} of {sms:.0f} SMs; {shares}."
    occupancy = _value(dispatch, _OCCUPANCY)
    at = "" if occupancy is None else f", at {occupancy:.0f}% occupancy"
    return "latency", f"Warps wait on memory for {waiting:.0f}% of their time{at}; {shares}."


def _value(dispatch: Dispatch, *names: str) -> float | None:
    """The first of these counters that has a value."""
    found = (dispatch.counters[name].value for name in names if name in dispatch.counters)
    return next((value for value in found if value is not None), None)


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above is not None and below else None
