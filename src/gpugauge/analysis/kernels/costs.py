"""One launch of a kernel with all that is known of it, and what removing some of its work would save."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpugauge.analysis.kernels.bounds import SATURATED
from gpugauge.analysis.kernels.occupancy import Occupancy
from gpugauge.analysis.kernels.verdicts import busy_shares, counter_value
from gpugauge.columns.arrays import Bools, Floats
from gpugauge.model.counters import UNITS
from gpugauge.model.instructions import Counts, KernelProfile, Op, SmLimits
from gpugauge.model.measurement import Dispatch

# Well-made kernels keep their busiest unit at about this share of its peak.
ATTAINABLE = 0.85
SECTOR_BYTES = 32
_SECTORS_IN_LINE = 4
# DRAM is read two sectors at a time.
_DRAM_BYTES_FOR_SECTOR = 64

# For some units, the share of its work that would be left.
Left = Mapping[str, float]


@dataclass(frozen=True)
class Launch:
    dispatch: Dispatch
    profile: KernelProfile
    occupancy: Occupancy
    sm: SmLimits
    part: float  # of the time of all the launches that the profile covers

    @cached_property
    def busy(self) -> dict[str, float]:
        """Without counters, only what the samples tell."""
        return busy_shares(self.dispatch) or {"instruction issue": self.profile.issuing}

    @property
    def has_counters(self) -> bool:
        return "DRAM" in self.busy or "L2" in self.busy

    @cached_property
    def busiest(self) -> float:
        return max(self.busy.values(), default=0.0)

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
        counts = self.profile.counts
        runs = counts.executed if counts else self._of_reasons(self.profile.sampled, "selected")
        return runs / max(runs.sum(), 1)

    def stalled(self, *reasons: str) -> Floats:
        """The part of `shares` that has these reasons."""
        return self._of_reasons(self.profile.blamed, *reasons) / max(self.profile.blamed.sum(), 1)

    def having(self, *ops: Op) -> Bools:
        return np.isin(self.profile.ops, ops)

    def near(self, chosen: Bools, reach: int) -> Bools:
        """These instructions, and those up to `reach` before or after one."""
        return np.convolve(chosen, np.ones(2 * reach + 1))[reach:-reach] > 0

    def saving(self, left: Left, waited: float) -> float:
        """The share of the time that goes, if units are `left` with less work.

        A saturated unit gives back what it is relieved of. Otherwise the saving is `waited`, the share of
        their time that warps spend on the work. Either way, the busiest unit afterwards sets a floor.
        """
        after = max((share * left.get(unit, 1.0) for unit, share in self.busy.items()), default=0.0)
        relief = 1 - after / self.busiest if self.busiest >= SATURATED else 0.0
        return max(0.0, min(1 - after / ATTAINABLE, max(relief, waited)))

    def left_on(self, side: str, share: float) -> Left:
        """The same share for every unit of the side "memory" or "compute"."""
        return {name: share for name, unit in UNITS.items() if unit.side == side}

    def left_without(self, counts: Counts, sectors: float = 0.0, l1_cycles: float = 0.0) -> Left:
        """What the memory units are left with, without that many sectors and cycles of L1."""
        all_sectors = counts.sectors.sum() + counts.local_sectors.sum()
        all_cycles = counts.cache_lines.sum() + counts.wavefronts.sum() + lines_of(counts.local_sectors).sum()
        dram_bytes = max((counter_value(self.dispatch, "dram_bytes") or 0) / self.part, 1)
        needed = (all_sectors - sectors) * SECTOR_BYTES / dram_bytes
        return {
            "L1": 1 - l1_cycles / max(all_cycles, 1),
            "L2": 1 - sectors / max(all_sectors, 1),
            "DRAM": min(1, max(needed, 1 - sectors * _DRAM_BYTES_FOR_SECTOR / dram_bytes)),
        }

    def _of_reasons(self, samples: Floats, *reasons: str) -> Floats:
        totals: Floats = samples[:, np.isin(self.profile.reasons, reasons)].sum(axis=1)
        return totals


def lines_of(sectors: Floats) -> Floats:
    """The cache lines that contiguous sectors fill."""
    return sectors / _SECTORS_IN_LINE
