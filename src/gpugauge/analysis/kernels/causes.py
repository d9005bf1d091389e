"""The rules that find why a kernel is slow: one for each kind of cause.

Each weighs what its fault wastes against how busy the GPU's units are, so a fault that hides behind another
limit, such as DRAM's bandwidth, is no cause.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.kernels.costs import ATTAINABLE, Launch, lines_of
from gpugauge.analysis.kernels.verdicts import SATURATED, counter_value
from gpugauge.columns.arrays import Floats
from gpugauge.model.counters import ACHIEVED_OCCUPANCY, ACTIVE_SMS, ATOMIC_UNIT, BUSIEST_SM
from gpugauge.model.instructions import WARP_THREADS, Op

# A cause saves at least this share of its kernel's time, and at least this long.
LEAST_SHARE, LEAST_NS = 0.12, 1_500
# Even the SMs of a balanced kernel do not all start and end together.
_RAMP_NS, _LEAST_IDLE = 1_000, 0.2
# Tensor cores that are this busy are fed by few warps, which wait for one another by design.
_TENSOR_PIPELINE = 0.3
# The share of a product's time that goes on tensor cores. They are 8 to 16 times as fast, but need feeding.
_TENSOR_SAVING = 0.8
# A matrix product uses each byte from DRAM in several operations, and they are much of what it executes.
_LEAST_PRODUCTS_FOR_BYTE, _LEAST_PRODUCT_SHARE = 2.0, 0.08
# L2 does a floating-point atomic on one address at a third of the rate that its counter takes for the peak.
_ATOMIC_PEAK = 1 / 3
# Without counters, the warps that still work may be keeping DRAM busy, so it takes more.
_MOSTLY_AT_BARRIERS, _NEARLY_ALWAYS_AT_BARRIERS = 0.4, 0.75
# The instructions around one that belong with it, as do those of a compare-and-swap loop.
_REACH = 4
_LATENCIES = ("long_scoreboard", "short_scoreboard", "wait", "drain")


class Fault(NamedTuple):
    saving: float  # as a share of the kernel's time
    evidence: str
    blame: Floats | None = None  # by instruction, to find its line; None for a fault of the whole launch
    variant: str | None = None  # picks the next step, where a kind has several


def faults(launch: Launch) -> dict[str, Fault]:
    """By kind, the largest saving first."""
    found = {kind: fault for kind, rule in _RULES.items() if (fault := rule(launch))}
    if product := found.pop("no_tensor_cores", None):
        # Rewriting the product would end its other faults too. They are quicker to mend, so they keep theirs.
        others = max((fault.saving for fault in found.values()), default=0.0)
        found["no_tensor_cores"] = product._replace(saving=product.saving * (1 - others))
    least = max(LEAST_SHARE, LEAST_NS / max(launch.dispatch.time.value, 1))
    ranked = sorted(found.items(), key=lambda item: -item[1].saving)
    return {kind: fault for kind, fault in ranked if fault.saving >= least}


def _uncoalesced(launch: Launch) -> Fault | None:
    if (counts := launch.profile.counts) is None:
        return None
    accesses = launch.having(Op.GLOBAL_LOAD, Op.GLOBAL_STORE)
    excess = np.maximum(counts.sectors - counts.ideal_sectors, 0) * accesses
    if not excess.any():
        return None
    wasted = excess / np.maximum(counts.sectors, 1)
    ideal_lines = np.maximum(lines_of(counts.ideal_sectors), counts.executed)
    cycles = np.maximum(counts.cache_lines - ideal_lines, 0)[excess > 0].sum()
    saving = launch.saving(launch.left_without(counts, excess.sum(), cycles), launch.shares @ wasted)
    at = int(excess.argmax())
    access = "store" if launch.profile.ops[at] == Op.GLOBAL_STORE else "access"
    return Fault(
        saving,
        f"A warp's {access} touches {counts.sectors[at] / counts.executed[at]:.3g} sectors of 32 bytes, "
        f"where {counts.ideal_sectors[at] / counts.executed[at]:.3g} would hold its data. "
        f"Of all the kernel's sectors, {excess.sum() / counts.sectors.sum():.0%} are excess.",
        excess,
    )


def _bank_conflicts(launch: Launch) -> Fault | None:
    if (counts := launch.profile.counts) is None:
        return None
    excess = np.maximum(counts.wavefronts - counts.ideal_wavefronts, 0) * ~launch.having(Op.SHARED_ATOMIC)
    if not excess.any():
        return None
    waited = launch.shares @ (excess / np.maximum(counts.wavefronts, 1))
    at = int(excess.argmax())
    access = "store to" if launch.profile.ops[at] == Op.SHARED_STORE else "access to"
    return Fault(
        launch.saving(launch.left_without(counts, l1_cycles=excess.sum()), waited),
        f"A warp's {access} shared memory takes {counts.wavefronts[at] / counts.executed[at]:.3g} cycles, "
        f"where {counts.ideal_wavefronts[at] / counts.executed[at]:.3g} would do. "
        f"Conflicts are {excess.sum() / counts.wavefronts.sum():.0%} of shared memory's work.",
        excess,
    )


def _spills(launch: Launch) -> Fault | None:
    local, counts = launch.having(Op.LOCAL), launch.profile.counts
    if not (executed := launch.executed[local].sum()):
        return None
    left = dict(launch.left_on("compute", 1 - executed))
    if counts:
        left |= launch.left_without(counts, counts.local_sectors.sum(), lines_of(counts.local_sectors).sum())
    else:
        left |= launch.left_on("memory", 1 - executed / launch.executed[launch.having(*_THROUGH_L1)].sum())
    kernel, waited = launch.dispatch, launch.shares[local].sum()
    size = f"{kernel.local_bytes:,} bytes of " if kernel.local_bytes else ""
    return Fault(
        launch.saving(left, waited),
        f"Each thread has {size}local memory beside its {kernel.registers} registers. Using it is "
        f"{executed:.0%} of the instructions and {waited:.0%} of the warps' time.",
        launch.shares * local,
    )


def _divergence(launch: Launch) -> Fault | None:
    counts = launch.profile.counts
    if counts is None or not counts.divergent.any():
        return None
    # A block that is no multiple of a warp leaves lanes empty from the first instruction on.
    lanes = counts.threads[0] / counts.executed[0] if counts.executed[0] else WARP_THREADS
    idle = np.maximum(1 - counts.threads / np.maximum(lanes * counts.executed, 1), 0) * (counts.executed > 0)
    idle *= ~launch.near(launch.having(Op.SHARED_ATOMIC, Op.GLOBAL_ATOMIC), _REACH)
    wasted = launch.executed * idle
    if not wasted.any():
        return None
    branches = np.flatnonzero(counts.divergent)
    blame = np.zeros(len(idle))
    # The branch before the work that it splits, or else the loop's own, at its end.
    blame[branches[max(np.searchsorted(branches, wasted.argmax()) - 1, 0)]] = 1
    return Fault(
        launch.saving(launch.left_on("compute", 1 - wasted.sum()), launch.working @ idle),
        f"On average {lanes * (1 - wasted.sum()):.1f} of a warp's {lanes:.0f} threads are active, since they "
        "take different branches or loop for different counts.",
        blame,
    )


def _atomics(launch: Launch) -> Fault | None:
    found = (fault for fault in (_global_atomics(launch), _shared_atomics(launch)) if fault)
    return max(found, key=lambda fault: fault.saving, default=None)


def _global_atomics(launch: Launch) -> Fault | None:
    executed = launch.executed * launch.having(Op.GLOBAL_ATOMIC)
    if not executed.any():
        return None
    waited = launch.shares[executed > 0].sum()
    evidence = f"Warps wait on atomics in global memory for {waited:.0%} of their time."
    # Everything else queues behind a saturated slice of L2, so the wait shows on other instructions too.
    if (unit := launch.busy.get(ATOMIC_UNIT, 0.0)) >= max(SATURATED * _ATOMIC_PEAK, launch.busiest):
        waited, evidence = 1.0, f"{evidence} They keep one of L2's atomic units at {unit:.0%} of its peak."
    return Fault(launch.saving({ATOMIC_UNIT: 0.0, "L2": 0.5}, waited), evidence, executed)


def _shared_atomics(launch: Launch) -> Fault | None:
    atomics = launch.having(Op.SHARED_ATOMIC)
    if not launch.executed[atomics].any():
        return None
    loops = launch.near(atomics, _REACH)
    waited = launch.working[loops].sum()
    left = dict(launch.left_on("compute", 1 - launch.executed[loops].sum()))
    if counts := launch.profile.counts:
        left |= launch.left_without(counts, l1_cycles=counts.wavefronts[loops].sum())
    return Fault(
        launch.saving(left, waited),
        f"Atomics in shared memory, with their retries, take {waited:.0%} of the warps' time.",
        launch.executed * atomics,
    )


def _double_precision(launch: Launch) -> Fault | None:
    double = launch.having(Op.DOUBLE)
    if not (executed := launch.executed[double].sum()):
        return None
    # Single precision also needs half the registers and moves, and far shorter series for its functions.
    saved = 1 - 1 / (2 * launch.sm.double_slowdown)
    around = launch.near(double, _REACH)
    working = launch.working
    left = {**launch.left_on("compute", 1 - saved * launch.executed[around].sum()), "FP64 pipe": 0.0}
    return Fault(
        launch.saving(left, saved * working[around].sum()),
        f"{executed:.0%} of the instructions are in double precision, which this GPU runs at 1/"
        f"{launch.sm.double_slowdown} of the rate of single. They take {working[around].sum():.0%} of the "
        "warps' time.",
        launch.executed * double,
    )


def _no_tensor_cores(launch: Launch) -> Fault | None:
    products, counts = launch.having(Op.PRODUCT), launch.profile.counts
    share = launch.executed[products].sum()
    if share < _LEAST_PRODUCT_SHARE or launch.executed[launch.having(Op.TENSOR)].any():
        return None
    if counts and (dram_bytes := counter_value(launch.dispatch, "dram_bytes")):
        is_reused = counts.threads[products].sum() * launch.part >= _LEAST_PRODUCTS_FOR_BYTE * dram_bytes
    else:
        is_reused = launch.profile.issuing >= SATURATED
    if not is_reused:
        return None
    left = dict.fromkeys(launch.busy.keys() - {"DRAM"}, 1 - _TENSOR_SAVING)
    return Fault(
        launch.saving(left, _TENSOR_SAVING),
        f"{share:.0%} of the instructions multiply values that were loaded and are used many times, as a "
        "matrix product does. None runs on the tensor cores.",
        launch.executed * products,
    )


def _occupancy(launch: Launch) -> Fault | None:
    allowed, achieved = launch.occupancy, counter_value(launch.dispatch, ACHIEVED_OCCUPANCY)
    if not achieved or not 0 < launch.busiest < SATURATED or _feeds_tensor_cores(launch) or allowed.waves < 1:
        return None
    achieved = min(achieved / 100, allowed.share)
    # Tiny blocks end faster than an SM is given new ones.
    starved = allowed.warps_per_block <= 2 and achieved < allowed.share / 2
    if (limit := "block size" if starved else allowed.limit) is None:
        return None
    waiting = launch.stalled(*_LATENCIES).sum()
    # With more warps, as many more are in flight, until a unit is full.
    saving = waiting * min(1 - (achieved if starved else allowed.share), 1 - launch.busiest / ATTAINABLE)
    kernel = launch.dispatch
    uses = {
        "registers": f"{kernel.registers} registers for each thread",
        "shared memory": f"{kernel.shared_bytes:,} bytes of shared memory for each block",
        "block size": f"blocks of {math.prod(kernel.block or ())} threads",
    }
    return Fault(
        saving,
        f"The limit is {limit}: {uses[limit]} allow {allowed.share:.0%} of an SM's warps, and it holds "
        f"{achieved:.0%}. They wait for {waiting:.0%} of their time, with no unit above "
        f"{launch.busiest:.0%} of peak.",
        variant=limit,
    )


def _tail(launch: Launch) -> Fault | None:
    kernel, sms = launch.dispatch, launch.sm.count
    blocks = math.prod(kernel.grid or ())
    mean, most = counter_value(kernel, ACTIVE_SMS), counter_value(kernel, BUSIEST_SM)
    idle = 1 - mean / most if mean and most else 1 - blocks / sms
    if idle - _RAMP_NS / kernel.time.value < _LEAST_IDLE:
        return None
    # The SMs' own units are idle with them. Those that they share are not.
    shared = max((launch.busy.get(unit, 0.0) for unit in ("DRAM", "L2", ATOMIC_UNIT)), default=0.0)
    # Equal blocks leave SMs idle if their last round is not full, be it one for each SM or all that fit.
    unfilled = max(
        1 - rounds / math.ceil(rounds) for rounds in (blocks / sms, max(launch.occupancy.waves, 1))
    )
    why = f"its {blocks:,} blocks take very different times"
    if unfilled > idle / 2:
        why = f"its {blocks:,} blocks do not fill {sms} SMs" + (
            " in their last round" if blocks > sms else ""
        )
    return Fault(
        min(idle, 1 - shared / ATTAINABLE),
        f"An SM is idle for {idle:.0%} of the time, as {why}.",
        variant="few" if unfilled > idle / 2 else "uneven",
    )


def _barrier(launch: Launch) -> Fault | None:
    waits = launch.stalled("barrier")
    least = _MOSTLY_AT_BARRIERS if launch.has_counters else _NEARLY_ALWAYS_AT_BARRIERS
    if waits.sum() < least or _feeds_tensor_cores(launch):
        return None
    return Fault(
        launch.saving({}, waits.sum()),
        f"Warps spend {waits.sum():.0%} of their time at a barrier, while a few of their block still work.",
        waits,
    )


def _feeds_tensor_cores(launch: Launch) -> bool:
    return launch.busy.get("tensor cores", float(launch.having(Op.TENSOR).any())) >= _TENSOR_PIPELINE


_THROUGH_L1 = (Op.GLOBAL_LOAD, Op.GLOBAL_STORE, Op.LOCAL, Op.SHARED_LOAD, Op.SHARED_STORE, Op.SHARED_ATOMIC)
_RULES: dict[str, Callable[[Launch], Fault | None]] = {
    "uncoalesced": _uncoalesced,
    "bank_conflicts": _bank_conflicts,
    "spills": _spills,
    "divergence": _divergence,
    "atomics": _atomics,
    "double_precision": _double_precision,
    "no_tensor_cores": _no_tensor_cores,
    "occupancy": _occupancy,
    "tail": _tail,
    "barrier": _barrier,
}
