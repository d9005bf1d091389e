"""The rules for kernels that leave the GPU idle: too few warps, too few blocks, or warps at barriers."""

import math

import numpy as np

from gpugauge.analysis.kernels.costs import ATTAINABLE, Fault, Launch, l1_cycles_of
from gpugauge.analysis.kernels.verdicts import SATURATED, SHORT_NS, counter_value
from gpugauge.model.counters import ACHIEVED_OCCUPANCY, ACTIVE_SMS, ATOMIC_UNIT, BUSIEST_SM
from gpugauge.model.instructions import WARP_THREADS, Counts, Op
from gpugauge.model.units import counted

# Even the SMs of a balanced kernel do not all start and end together.
_RAMP_NS, _LEAST_IDLE = 1_000, 0.2
# With more of an SM's warps than this, the rest would gain little and cost registers.
_ENOUGH_WARPS = 0.5
_THIN_GRID = 0.4  # of a wave
# Tensor cores that are this busy are fed by few warps, which wait for one another by design.
_TENSOR_PIPELINE = 0.15
# Without counters, the warps that still work may be keeping DRAM busy, so it takes more.
_MOSTLY_AT_BARRIERS, _NEARLY_ALWAYS_AT_BARRIERS = 0.4, 0.75
# A reduction in a loop also keeps the next turn's loads from starting, so it takes less.
_OFTEN_REDUCING = 0.3
_MANY_MEETINGS = 32  # more than a tree or a scan over a block needs
# A reduction over a block has its shuffles within this many instructions of its barrier.
_REDUCTION_REACH = 16
_LATENCIES = ("long_scoreboard", "short_scoreboard", "wait", "drain")


def occupancy(launch: Launch) -> Fault | None:
    allowed, achieved = launch.occupancy, counter_value(launch.dispatch, ACHIEVED_OCCUPANCY)
    if not achieved or not _is_unsaturated(launch) or allowed.waves < 1:
        return None
    achieved = min(achieved / 100, allowed.share)
    # Tiny blocks end faster than an SM is given new ones.
    starved = allowed.warps_per_block <= 2 and achieved < allowed.share / 2
    limit = "block size" if starved else allowed.limit
    if limit is None or (allowed.share > _ENOUGH_WARPS and not starved):
        return None
    waiting = launch.stalled(*_LATENCIES).sum()
    saving = _gain_from_more_warps(launch, achieved if starved else allowed.share)
    kernel = launch.dispatch
    uses = {
        "registers": f"{kernel.registers} registers for each thread",
        "shared memory": f"{kernel.shared_bytes:,} bytes of shared memory for each block",
        "block size": f"blocks of {math.prod(kernel.block or ())} threads",
    }
    why = ", as they end faster than new ones start" if starved else ""
    return Fault(
        saving,
        f"The limit is {limit}: {uses[limit]} allow {allowed.share:.0%} of an SM's warps, and it holds "
        f"{achieved:.0%}{why}. They wait for {waiting:.0%} of their time, with no unit above "
        f"{launch.busiest:.0%} of peak.",
        variant=limit,
    )


def partial_warps(launch: Launch) -> Fault:
    """A block that is no multiple of a warp. Its empty lanes cost only where the SMs are busy."""
    used = launch.lanes / WARP_THREADS
    evidence = (
        f"The limit is block size: blocks of {math.prod(launch.dispatch.block or ())} threads fill "
        f"{used:.0%} of their warps' lanes, and an instruction takes as long for those as for a full warp."
    )
    return launch.fault(launch.left_on("compute", used), 0.0, evidence)._replace(variant="block size")


def thin_grid(launch: Launch) -> Fault | None:
    """A grid that may give every SM a block, but far fewer warps than it needs to hide their waits."""
    waves, blocks = launch.occupancy.waves, math.prod(launch.dispatch.grid or ())
    if waves > _THIN_GRID or launch.dispatch.time.value < SHORT_NS or not _is_unsaturated(launch):
        return None
    return Fault(
        _gain_from_more_warps(launch, waves),
        f"Its {blocks:,} blocks are {waves:.0%} of those that the GPU holds at once. Their warps wait for "
        f"{launch.stalled(*_LATENCIES).sum():.0%} of their time, with no unit above "
        f"{launch.busiest:.0%} of peak.",
        variant="few",
    )


def _is_unsaturated(launch: Launch) -> bool:
    return launch.has_counters and launch.busiest < SATURATED and not _feeds_tensor_cores(launch)


def _gain_from_more_warps(launch: Launch, filled: float) -> float:
    """The share of the time that a full SM would save: more warps hide more waits, until a unit is full."""
    waiting = launch.stalled(*_LATENCIES).sum() / max(1 - launch.stalled("selected").sum(), 1e-9)
    return float(waiting * min(1 - filled, 1 - launch.busiest / ATTAINABLE))


def idle_sms(launch: Launch) -> Fault | None:
    kernel, sms = launch.dispatch, launch.sm.count
    blocks = math.prod(kernel.grid or ())
    mean, most = counter_value(kernel, ACTIVE_SMS), counter_value(kernel, BUSIEST_SM)
    idle = 1 - mean / most if mean and most else 1 - blocks / sms
    if (avoidable := idle - _RAMP_NS / kernel.time.value) < _LEAST_IDLE:
        return None
    # The SMs' own units are idle with them. Those that they share are not.
    shared = max((launch.busy.get(unit, 0.0) for unit in ("DRAM", "L2", ATOMIC_UNIT)), default=0.0)
    if launch.queues_for_atomics or launch.busy.get(ATOMIC_UNIT) == launch.busiest:
        return None  # they have ended, and their atomics are still queued
    # Equal blocks leave SMs idle if their last round is not full, be it one for each SM or all that fit.
    unfilled = max(
        1 - rounds / math.ceil(rounds) for rounds in (blocks / sms, max(launch.occupancy.waves, 1))
    )
    why = f"its {blocks:,} blocks take very different times"
    if unfilled > idle / 2:
        why = f"its grid of {counted(blocks, 'block')} does not fill the {sms} SMs" + (
            " in its last round" if blocks > sms else ""
        )
    return Fault(
        min(avoidable, 1 - shared / ATTAINABLE),
        f"The average SM is idle for {idle:.0%} of the time, as {why}.",
        variant="few" if unfilled > idle / 2 else "uneven",
    )


def barrier(launch: Launch) -> Fault | None:
    """Warps that wait for a few of their block, or meet it again and again, as for a sum in a loop."""
    if _feeds_tensor_cores(launch):
        return None
    if counts := launch.counts:
        meetings = counts.executed[launch.having(Op.BARRIER)].sum() / (counts.executed[0] or math.inf)
        if meetings >= _MANY_MEETINGS:
            return _many_meetings(launch, counts, meetings)
    waited = launch.stalled("barrier").sum()
    if waited < (_MOSTLY_AT_BARRIERS if launch.has_counters else _NEARLY_ALWAYS_AT_BARRIERS):
        return None
    # A lone thread that works for its block can keep a unit busy, with one lane of each instruction.
    left = launch.left_with_full_warps(launch.idle_lanes)
    evidence = f"Warps spend {waited:.0%} of their time waiting for the rest of their block."
    return launch.fault(left, waited, evidence, launch.stalled("barrier"))


def _many_meetings(launch: Launch, counts: Counts, meetings: float) -> Fault | None:
    """Barriers in a loop, with the shuffles and the idle levels of a tree that go with them."""
    barriers = launch.having(Op.BARRIER)
    is_between = launch.near(barriers, _REDUCTION_REACH) == 1
    shuffles = launch.having(Op.SHUFFLE) & is_between
    # Most warps have no part in a level of a tree. Its loads and stores still take them a cycle of L1.
    empty = np.maximum(counts.executed - counts.wavefronts, 0)
    empty *= launch.having(Op.SHARED_LOAD, Op.SHARED_STORE) & is_between
    wasted = np.maximum(launch.near(barriers | shuffles, 1), empty / np.maximum(counts.executed, 1))
    waited = (launch.stalled("barrier") + launch.working * wasted).sum()
    least = _OFTEN_REDUCING if shuffles.any() else _MOSTLY_AT_BARRIERS
    if waited < (least if launch.has_counters else _NEARLY_ALWAYS_AT_BARRIERS):
        return None
    left = dict(launch.left_with_full_warps(launch.idle_lanes))
    left["L1"] *= 1 - empty.sum() / max(empty.sum() + l1_cycles_of(counts), 1)
    evidence = (
        f"Each warp meets the rest of its block {meetings:,.0f} times. That takes {waited:.0%} of "
        "the warps' time" + (", with the shuffles around it." if shuffles.any() else ".")
    )
    return launch.fault(left, waited, evidence, launch.stalled("barrier"))


def _feeds_tensor_cores(launch: Launch) -> bool:
    return launch.busy.get("tensor cores", float(launch.having(Op.TENSOR).any())) >= _TENSOR_PIPELINE
