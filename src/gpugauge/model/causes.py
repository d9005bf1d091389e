"""Why a kernel is slow, and where in its source: what `gg.explain` adds to a dispatch."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpugauge.model.locations import Location

# Each kind of cause, and its title.
CAUSES = {
    "uncoalesced": "Uncoalesced global memory access",
    "bank_conflicts": "Bank conflicts in shared memory",
    "spills": "Registers spilled to local memory",
    "divergence": "Divergent branches",
    "atomics": "Contended atomics",
    "double_precision": "Double-precision arithmetic",
    "no_tensor_cores": "A matrix product without tensor cores",
    "occupancy": "Low occupancy",
    "tail": "Too few or uneven blocks",
    "barrier": "Waiting at a barrier",
}


@dataclass(frozen=True)
class Cause:
    kind: str  # a key of CAUSES
    evidence: str
    next_step: str
    at_stake_ns: int | None  # what mending it would save; None without the counters to tell
    location: Location | None = None

    @property
    def title(self) -> str:
        return CAUSES.get(self.kind, self.kind)


@dataclass(frozen=True)
class Line:
    """One line of a kernel's source. Shares are of all the kernel's samples, from 0 to 1."""

    file: str
    line: int
    share: float  # with each wait for a result counted on the line that it waits for
    sampled_share: float  # with each wait counted on the line that waits, as Nsight Compute shows it
    stalls: Mapping[str, float]  # `share` by reason, the largest first

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)
