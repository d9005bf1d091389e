"""Finds why a kernel is slow. The rules for wasted work are here, and those for an idle GPU in `idling`.

Each weighs what its fault wastes against how busy the GPU's units are, so a fault that hides behind another
limit, such as DRAM's bandwidth, is no cause.
"""

import math
from collections.abc import Callable

import numpy as np

from gpugauge.analysis.kernels import idling
from gpugauge.analysis.kernels.costs import SECTOR_BYTES, SLIGHT, Fault, Launch, lines_of
from gpugauge.analysis.kernels.verdicts import SATURATED, counter_value
from gpugauge.model.counters import ATOMIC_UNIT
from gpugauge.model.instructions import Op

# A cause saves at least this share of its kernel's time, and at least this long.
LEAST_SHARE, LEAST_NS = 0.12, 2_000
# The share of a product's time that goes on tensor cores. They are 8 to 16 times as fast, but need feeding.
_TENSOR_SAVING = 0.8
# A matrix product uses each byte from DRAM in several operations, and they are much of what it executes.
_LEAST_PRODUCTS_FOR_BYTE, _LEAST_PRODUCT_SHARE = 2.0, 0.08
# It adds up more products for each result than a filter does: one of 7 by 7 has 12 for each byte.
_LEAST_PRODUCTS_FOR_STORED_BYTE = 14
# A contiguous access that is not aligned, as in a stencil, touches up to this many times its sectors.
_MISALIGNED = 1.5
# Warps wait this much of their time for the few atomics that end a reduction, as they would for any access.
_LEAST_ATOMIC_WAIT = 0.25
# The instructions around one that belong with it, as do those of a compare-and-swap loop.
_REACH = 4
_THROUGH_L1 = (Op.GLOBAL_LOAD, Op.GLOBAL_STORE, Op.LOCAL, Op.SHARED_LOAD, Op.SHARED_STORE, Op.SHARED_ATOMIC)

Rules = list[tuple[str, Callable[[Launch], Fault | None]]]  # each with the kind that it finds


def faults(launch: Launch) -> dict[str, Fault]:
    """A launch's faults by kind, the largest saving first.

    One fault can hide another, as strided loads hide slow arithmetic. A hidden one is given what it would
    save once the first is mended.
    """
    least = max(LEAST_SHARE, LEAST_NS / max(launch.dispatch.time.value, 1))
    found = _found(launch, _IDLENESS + _WASTE, least)
    if (spills := found.get("spills")) and (few := found.get("occupancy")) and few.variant == "registers":
        # A kernel that spills has no registers to give up. Keeping fewer values live mends both.
        found["spills"] = spills._replace(
            saving=1 - (1 - spills.saving) * (1 - found.pop("occupancy").saving),
            evidence=f"{spills.evidence} The registers allow {launch.occupancy.share:.0%} of an SM's warps.",
        )
    if (product := found.pop("no_tensor_cores", None)) is not None:
        # Rewriting the product would end its other faults too. They are quicker to mend, so they go first.
        # Triton and libraries do not let their users choose how shared memory is laid out.
        if launch.profile.language in ("triton", "library"):
            found.pop("bank_conflicts", None)
        others = max((fault.saving for fault in found.values()), default=0.0)
        found["no_tensor_cores"] = product._replace(saving=product.saving * (1 - others))
    elif (first := next(iter(found.values()), None)) and first.left and launch.has_counters:
        for kind, fault in _found(launch.after(first.left, first.saving), _WASTE, least).items():
            saving = min(fault.saving * (1 - first.saving), first.saving)
            evidence = f"{fault.evidence} It costs time once the first cause is mended."
            found.setdefault(kind, fault._replace(saving=saving, evidence=evidence))
    ranked = sorted(found.items(), key=lambda item: -item[1].saving)
    return {kind: fault for kind, fault in ranked if fault.saving >= least}


def _found(launch: Launch, rules: Rules, least: float) -> dict[str, Fault]:
    """The largest fault of each kind that saves at least this share: by saving, and then by rule."""
    every = [(kind, fault) for kind, rule in rules if (fault := rule(launch)) and fault.saving >= least]
    found: dict[str, Fault] = {}
    for kind, fault in sorted(every, key=lambda item: -item[1].saving):
        found.setdefault(kind, fault)
    return found


def _uncoalesced(launch: Launch) -> Fault | None:
    if (counts := launch.counts) is None:
        return None
    accesses = launch.having(Op.GLOBAL_LOAD, Op.GLOBAL_STORE)
    scattered = accesses & (counts.sectors > _MISALIGNED * counts.ideal_sectors)
    excess = (counts.sectors - counts.ideal_sectors) * scattered
    if not excess.any():
        return None
    wasted = excess / np.maximum(counts.sectors, 1)
    ideal_lines = np.maximum(lines_of(counts.ideal_sectors), counts.executed)
    cycles = np.maximum(counts.cache_lines - ideal_lines, 0)[excess > 0].sum()
    at = int(excess.argmax())
    access = "store" if launch.profile.ops[at] == Op.GLOBAL_STORE else "load"
    sectors, ideal = _for_one_warp(counts.sectors[at], counts.ideal_sectors[at], counts.executed[at])
    return launch.fault(
        launch.left_without(counts, excess.sum(), cycles),
        float(launch.shares @ wasted),
        f"A warp's {access} touches {sectors:.3g} sectors of 32 bytes, where {ideal:.3g} would hold its "
        f"data. Of all the kernel's sectors, {excess.sum() / counts.sectors.sum():.0%} are excess.",
        excess,
    )


def _bank_conflicts(launch: Launch) -> Fault | None:
    if (counts := launch.counts) is None:
        return None
    # An asynchronous copy writes each line of global memory in a cycle of its own, whatever the banks.
    ideal = np.maximum(counts.ideal_wavefronts, counts.cache_lines)
    excess = np.maximum(counts.wavefronts - ideal, 0) * ~launch.having(Op.SHARED_ATOMIC)
    if not excess.any():
        return None
    waited = launch.shares @ (excess / np.maximum(counts.wavefronts, 1))
    at = int(excess.argmax())
    access = "load from" if launch.profile.ops[at] == Op.SHARED_LOAD else "store to"
    cycles, least = _for_one_warp(counts.wavefronts[at], ideal[at], counts.executed[at])
    return launch.fault(
        launch.left_without(counts, l1_cycles=excess.sum()),
        waited,
        f"A warp's {access} shared memory takes {cycles:.3g} cycles, where {least:.3g} would do. "
        f"Conflicts are {excess.sum() / counts.wavefronts.sum():.0%} of shared memory's work.",
        excess,
    )


def _for_one_warp(actual: float, ideal: float, executed: float) -> tuple[float, float]:
    """An instruction's totals for each warp that takes part. `executed` counts those that skip it too."""
    warps = min(executed, ideal) or executed
    return actual / warps, ideal / warps


def _spills(launch: Launch) -> Fault | None:
    local, counts = launch.having(Op.LOCAL), launch.counts
    if not (executed := launch.executed[local].sum()):
        return None
    left = dict(launch.left_on("compute", 1 - executed))
    if counts:
        left |= launch.left_without(counts, counts.local_sectors.sum(), lines_of(counts.local_sectors).sum())
    else:
        left |= launch.left_on("memory", 1 - executed / launch.executed[launch.having(*_THROUGH_L1)].sum())
    kernel, waited = launch.dispatch, launch.shares[local].sum()
    size = f"{kernel.local_bytes:,} bytes of " if kernel.local_bytes else ""
    return launch.fault(
        left,
        waited,
        f"Each thread has {size}local memory beside its {kernel.registers} registers. Using it is "
        f"{executed:.0%} of the instructions and {waited:.0%} of the warps' time.",
        # The queue fills where values are made and stored. Reloads have whatever line the compiler left them.
        (launch.stalled("long_scoreboard") + launch.standing("lg_throttle") + SLIGHT * launch.shares) * local,
    )


def _divergence(launch: Launch) -> Fault | None:
    counts = launch.counts
    if counts is None or not counts.divergent.any():
        return None
    idle = launch.idle_lanes * (1 - launch.near(launch.having(Op.SHARED_ATOMIC, Op.GLOBAL_ATOMIC), _REACH))
    wasted = launch.executed * idle
    if not wasted.any():
        return None
    # A check of bounds splits only the last warp.
    branches = np.flatnonzero(counts.divergent > 0.01 * counts.divergent.max())
    blame = np.zeros(len(idle))
    # The branch before the work that it splits, or else the loop's own, at its end.
    blame[branches[max(int(np.searchsorted(branches, wasted.argmax())) - 1, 0)]] = 1
    return launch.fault(
        launch.left_with_full_warps(idle),
        float(launch.working @ idle),
        f"On average {launch.lanes * (1 - wasted.sum()):.1f} of a warp's {launch.lanes:.0f} threads are "
        "active, since they take different branches or loop for different counts.",
        blame,
    )


def _global_atomics(launch: Launch) -> Fault | None:
    # Without counts, one that is waited for so much that it seldom runs may never be sampled running.
    executed = (launch.executed + SLIGHT * launch.shares) * launch.having(Op.GLOBAL_ATOMIC)
    if not executed.any():
        return None
    # Triton puts a fence before an atomic, unless that is relaxed.
    waited = launch.shares[executed > 0].sum() + launch.stalled("membar")[executed == 0].sum()
    evidence = f"Warps wait on atomics in global memory for {waited:.0%} of their time."
    # Everything else queues behind a saturated slice of L2, so the wait shows on other instructions too.
    if launch.queues_for_atomics:
        unit = launch.busy[ATOMIC_UNIT]
        waited, evidence = 1.0, f"{evidence} They keep one of L2's atomic units at {unit:.0%} of its peak."
    elif launch.counts and launch.counts.threads[executed > 0].sum() <= math.prod(launch.dispatch.grid or ()):
        return None  # one for each block is how a reduction should end
    elif waited < _LEAST_ATOMIC_WAIT:
        return None
    return launch.fault({ATOMIC_UNIT: 0.0, "L2": 0.5}, waited, evidence, executed)


def _shared_atomics(launch: Launch) -> Fault | None:
    atomics = launch.having(Op.SHARED_ATOMIC)
    if not launch.executed[atomics].any():
        return None
    loops = launch.near(atomics, _REACH)
    waited = float(launch.working @ loops)
    left = dict(launch.left_on("compute", 1 - float(launch.executed @ loops)))
    if counts := launch.counts:
        left |= launch.left_without(counts, l1_cycles=float(counts.wavefronts @ loops))
    evidence = f"Atomics in shared memory, with their retries, take {waited:.0%} of the warps' time."
    return launch.fault(left, waited, evidence, launch.executed * atomics)._replace(variant="shared atomics")


def _double_precision(launch: Launch) -> Fault | None:
    double = launch.having(Op.DOUBLE, Op.PLAIN_DOUBLE)
    if not (executed := launch.executed[double].sum()):
        return None
    # Single precision also needs half the registers and moves, and far shorter series for its functions.
    saved = 1 - 1 / (2 * launch.sm.double_slowdown)
    working = float(launch.working @ launch.near(double, _REACH))
    shortened = float(launch.executed @ launch.near(launch.having(Op.DOUBLE), _REACH))
    left = {**launch.left_on("compute", 1 - saved * shortened), "FP64 pipe": 0.0}
    return launch.fault(
        left,
        saved * working,
        f"{executed:.0%} of the instructions are in double precision, which this GPU runs at 1/"
        f"{launch.sm.double_slowdown} of the rate of single. With those around them they take "
        f"{working:.0%} of the warps' time.",
        launch.executed * double,
    )


def _no_tensor_cores(launch: Launch) -> Fault | None:
    products, counts = launch.having(Op.PRODUCT), launch.counts
    share = launch.executed[products].sum()
    if share < _LEAST_PRODUCT_SHARE or launch.executed[launch.having(Op.TENSOR)].any():
        return None
    if counts and (dram_bytes := counter_value(launch.dispatch, "dram_bytes")):
        stored_bytes = SECTOR_BYTES * counts.ideal_sectors[launch.having(Op.GLOBAL_STORE)].sum()
        is_reused = counts.threads[products].sum() >= max(
            _LEAST_PRODUCTS_FOR_BYTE * dram_bytes, _LEAST_PRODUCTS_FOR_STORED_BYTE * stored_bytes
        )
    else:
        is_reused = launch.profile.issuing >= SATURATED
    if not is_reused:
        return None
    left = dict.fromkeys(launch.busy.keys() - {"DRAM"}, 1 - _TENSOR_SAVING)
    return launch.fault(
        left,
        _TENSOR_SAVING,
        f"{share:.0%} of the instructions multiply values that were loaded and are used many times, as a "
        "matrix product does. None runs on the tensor cores.",
        launch.executed * products,
    )


_WASTE: Rules = [
    ("uncoalesced", _uncoalesced),
    ("bank_conflicts", _bank_conflicts),
    ("spills", _spills),
    ("divergence", _divergence),
    ("atomics", _global_atomics),
    ("atomics", _shared_atomics),
    ("double_precision", _double_precision),
    ("no_tensor_cores", _no_tensor_cores),
]
_IDLENESS: Rules = [
    ("occupancy", idling.occupancy),
    ("occupancy", idling.partial_warps),
    ("tail", idling.idle_sms),
    ("tail", idling.thin_grid),
    ("barrier", idling.barrier),
]
