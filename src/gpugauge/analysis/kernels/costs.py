"""One launch of a kernel: how many of its warps fit, and what removing some of its work would save."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.kernels.verdicts import SATURATED, busy_shares, counter_value
from gpugauge.columns.arrays import Bools, Floats
from gpugauge.model.counters import ATOMIC_UNIT, UNITS
from gpugauge.model.instructions import WARP_THREADS, Counts, KernelProfile, Op, SmLimits
from gpugauge.model.measurement import Dispatch

# Well-made kernels keep their busiest unit at about this share of its peak.
ATTAINABLE = 0.85
# A fault that is less of the saturated unit's work than this has nothing to do with that unit.
_LEAST_RELIEF = 0.02
# Neighbours that run up to this many times as often count as alike, since samples tell only roughly.
_AS_OFTEN = 4
SLIGHT = 1e-9  # a share that decides only where all else is zero, as for an instruction never seen running
SECTOR_BYTES = 32
_WORDS_IN_SECTOR = SECTOR_BYTES // 4
_SECTORS_IN_LINE = 4
# DRAM is read two sectors at a time.
_DRAM_BYTES_FOR_SECTOR = 64
# L2 does a floating-point atomic on one address at a third of the rate that its counter takes for the peak.
_ATOMIC_PEAK = 1 / 3

# For some units, the share of its work that would be left.
Left = Mapping[str, float]


# Registers are handed to a warp in lots, from one of an SM's four parts. Shared memory comes in lots too.
_REGISTER_LOT, _PARTS, _SHARED_LOT = 256, 4, 128


@dataclass(frozen=True)
class Occupancy:
    share: float  # of the most warps that an SM can hold
    limit: str | None  # "registers", "shared memory" or "block size"; None if all fit
    blocks_per_sm: int
    warps_per_block: int
    waves: float  # the grid's blocks over those that the GPU holds at once


def theoretical_occupancy(kernel: Dispatch, sm: SmLimits) -> Occupancy | None:
    """None for what is not a kernel with a known launch."""
    if kernel.grid is None or kernel.block is None or kernel.registers is None or kernel.shared_bytes is None:
        return None
    warps, most_warps = math.ceil(math.prod(kernel.block) / WARP_THREADS), sm.threads // WARP_THREADS
    registers = _rounded_up(max(kernel.registers, 1) * WARP_THREADS, _REGISTER_LOT)
    shared_bytes = _rounded_up(max(kernel.shared_bytes + sm.reserved_shared_bytes, 1), _SHARED_LOT)
    fitting = {
        "block size": min(sm.blocks, most_warps // warps),
        "registers": sm.registers // _PARTS // registers * _PARTS // warps,
        "shared memory": sm.shared_bytes // shared_bytes,
    }
    limit = min(fitting, key=fitting.__getitem__)
    blocks = max(fitting[limit], 1)
    share = min(blocks * warps / most_warps, 1.0)
    waves = math.prod(kernel.grid) / (blocks * sm.count)
    return Occupancy(share, None if share == 1 else limit, blocks, warps, waves)


def _rounded_up(value: int, lot: int) -> int:
    return math.ceil(value / lot) * lot


class Fault(NamedTuple):
    """What a rule has found. It becomes a `Cause` if it saves enough."""

    saving: float  # as a share of the kernel's time
    evidence: str
    blame: Floats | None = None  # by instruction, to find its line; None for a fault of the whole launch
    variant: str | None = None  # picks the next step, where a kind has several
    left: Left | None = None  # for a fault that wastes the units' work


@dataclass(frozen=True)
class Launch:
    """What the rules for causes know of one launch."""

    dispatch: Dispatch
    profile: KernelProfile  # of all the kernel's launches
    occupancy: Occupancy
    sm: SmLimits
    counts: Counts | None  # this launch's part of the profile's
    busy: Mapping[str, float]  # each unit's share of its peak

    @property
    def has_counters(self) -> bool:
        return "DRAM" in self.busy or "L2" in self.busy

    @cached_property
    def busiest(self) -> float:
        return max(self.busy.values(), default=0.0)

    @cached_property
    def queues_for_atomics(self) -> bool:
        """Whether one of L2's atomic units sets the kernel's pace."""
        unit, atomics, counts = self.busy.get(ATOMIC_UNIT, 0.0), self.having(Op.GLOBAL_ATOMIC), self.counts
        collide = counts and counts.threads[atomics].sum() > _WORDS_IN_SECTOR * counts.sectors[atomics].sum()
        return unit / _ATOMIC_PEAK >= SATURATED and unit / (_ATOMIC_PEAK if collide else 1) >= self.busiest

    @cached_property
    def shares(self) -> Floats:
        """Each instruction's share of the warps' time, with waits counted on what they wait for."""
        shares: Floats = self.profile.blamed.sum(axis=1) / max(self.profile.blamed.sum(), 1)
        return shares

    @cached_property
    def working(self) -> Floats:
        """`shares` without the waits for global memory and for other warps."""
        return self.shares - self.stalled("long_scoreboard", "lg_throttle", "drain", "barrier")

    @cached_property
    def executed(self) -> Floats:
        """Each instruction's share of those executed. Without counts, the samples of running warps tell."""
        runs = self.counts.executed if self.counts else self._of_reasons(self.profile.sampled, "selected")
        return runs / max(runs.sum(), 1)

    def stalled(self, *reasons: str) -> Floats:
        """The part of `shares` that has these reasons."""
        return self._of_reasons(self.profile.blamed, *reasons) / max(self.profile.blamed.sum(), 1)

    def standing(self, reason: str) -> Floats:
        """Like `stalled`, but with each wait left where the warp stood."""
        return self._of_reasons(self.profile.sampled, reason) / max(self.profile.sampled.sum(), 1)

    def having(self, *ops: Op) -> Bools:
        return np.isin(self.profile.ops, ops)

    def near(self, chosen: Bools, reach: int) -> Floats:
        """How much of each instruction goes with these, from 0 to 1.

        All of it does if it is up to `reach` before or after one, unless it runs far more often, as in a
        loop that follows.
        """
        beside = np.convolve((self.executed + SLIGHT) * chosen, np.ones(2 * reach + 1))[reach:-reach]
        return np.minimum(_AS_OFTEN * beside / (self.executed + SLIGHT), 1)

    @cached_property
    def idle_lanes(self) -> Floats:
        """For each instruction, the share of a warp's threads that a branch has sent elsewhere."""
        if (counts := self.counts) is None:
            return np.zeros(len(self.executed))
        # A block that is no multiple of a warp leaves lanes empty from the first instruction on.
        active = counts.threads / np.maximum(self.lanes * counts.executed, 1)
        return np.maximum(1 - active, 0) * (counts.executed > 0)

    @property
    def lanes(self) -> float:
        """The threads of the average warp."""
        return math.prod(self.dispatch.block or ()) / self.occupancy.warps_per_block

    def fault(self, left: Left, waited: float, evidence: str, blame: Floats | None = None) -> Fault:
        """A fault whose repair leaves the units with the shares `left` of their work.

        A saturated unit gives back what it is relieved of. Otherwise the saving is `waited`, the share of
        their time that warps spend on the work. Either way, the busiest unit afterwards sets a floor.
        """
        after = max((share * left.get(unit, 1.0) for unit, share in self.busy.items()), default=0.0)
        relief = 1 - after / self.busiest if self.busiest >= SATURATED else 0.0
        saving = min(1 - after / ATTAINABLE, relief if relief > _LEAST_RELIEF else waited)
        return Fault(max(saving, 0.0), evidence, blame, left=left)

    def after(self, left: Left, saving: float) -> "Launch":
        """The launch once a fault is mended: the units do the work that is left in less time."""
        time_left = max(1 - saving, 1e-3)
        return replace(self, busy={u: busy * left.get(u, 1.0) / time_left for u, busy in self.busy.items()})

    def left_on(self, side: str, share: float) -> Left:
        """The same share for every unit of the side "memory" or "compute"."""
        return {name: share for name, unit in UNITS.items() if unit.side == side}

    def left_without(self, counts: Counts, sectors: float = 0.0, l1_cycles: float = 0.0) -> Left:
        """What the memory units are left with, without that many sectors and cycles of L1."""
        all_sectors = counts.sectors.sum() + counts.local_sectors.sum()
        dram_bytes = counter_value(self.dispatch, "dram_bytes") or 1
        needed = (all_sectors - sectors) * SECTOR_BYTES / dram_bytes
        return {
            "L1": 1 - l1_cycles / max(l1_cycles_of(counts), 1),
            "L2": 1 - sectors / max(all_sectors, 1),
            "DRAM": min(1, max(needed, 1 - sectors * _DRAM_BYTES_FOR_SECTOR / dram_bytes)),
        }

    def left_with_full_warps(self, idle: Floats) -> Left:
        """What the SMs are left with, if this share of each instruction's lanes did useful work too."""
        left = dict(self.left_on("compute", 1 - float(self.executed @ idle)))
        if counts := self.counts:
            left["L1"] = self.left_without(counts, l1_cycles=float(counts.ideal_wavefronts @ idle))["L1"]
        return left

    def _of_reasons(self, samples: Floats, *reasons: str) -> Floats:
        totals: Floats = samples[:, np.isin(self.profile.reasons, reasons)].sum(axis=1)
        return totals


def counts_by_launch(counts: Counts, launches: Sequence[Dispatch]) -> Callable[[int], Counts]:
    """Splits a kernel's counts among its launches. Gives a function of a launch's position in `launches`.

    Each gets counts in step with the instructions that it issued. Where some take far more cycles of L1 for
    an instruction than the others, the excess sectors and bank conflicts are theirs.
    """
    busy = [(busy_shares(each), max(each.time.value, 1)) for each in launches]
    issued, l1 = (
        np.array([max(shares.get(unit, 1.0), 1e-6) * time_ns for shares, time_ns in busy])
        for unit in ("instruction issue", "L1")
    )
    surplus = l1 - issued * (l1 / issued).min()
    ideal_sectors = np.minimum(counts.ideal_sectors, counts.sectors)
    ideal_wavefronts = np.minimum(counts.ideal_wavefronts, counts.wavefronts)
    wasted = 1 - (ideal_sectors + ideal_wavefronts).sum() / ((counts.sectors + counts.wavefronts).sum() or 1)
    excess = surplus if surplus.sum() > wasted / 2 * l1.sum() else issued

    def part(at: int) -> Counts:
        share, of_excess = issued[at] / issued.sum(), excess[at] / excess.sum()
        own = Counts(**{name: share * values for name, values in vars(counts).items()})
        # No thread adds more than one sector, or one cycle.
        sectors, wavefronts = (
            np.minimum(share * ideal + of_excess * (every - ideal), np.maximum(own.threads, share * every))
            for ideal, every in ((ideal_sectors, counts.sectors), (ideal_wavefronts, counts.wavefronts))
        )
        cache_lines = counts.cache_lines * sectors / np.maximum(counts.sectors, 1)
        return replace(own, sectors=sectors, cache_lines=cache_lines, wavefronts=wavefronts)

    return part


def l1_cycles_of(counts: Counts) -> float:
    """The cycles of L1 that a kernel's global, shared and local memory take."""
    return float((counts.cache_lines + counts.wavefronts + lines_of(counts.local_sectors)).sum())


def lines_of(sectors: Floats) -> Floats:
    """The cache lines that contiguous sectors fill."""
    return sectors / _SECTORS_IN_LINE
