"""What differs between two measurements of a workload, apart from time: its counters and its causes."""

import math
from dataclasses import dataclass

from gpugauge.analysis.kernels.groups import NOT_JUDGED, kernel_groups, time_by_bound
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Estimate, Figures

# A counter or a cost has moved once it differs by this share of the larger value.
_LEAST_CHANGE = 0.1
# And a percentage of peak by this many points too, or every idle unit would be listed.
_LEAST_POINTS = 2.0


@dataclass(frozen=True)
class CounterChange:
    name: str
    old: float
    new: float


@dataclass(frozen=True)
class CauseChange:
    """The cost of one kind of cause in all kernels: 0 where it is absent, and None where it is unknown."""

    kind: str
    old_ns: int | None
    new_ns: int | None
    location: Location | None  # of the costliest, in the new measurement if it is still there


@dataclass(frozen=True)
class Changes:
    old_bound: str | None  # that with the most time
    new_bound: str | None
    causes: tuple[CauseChange, ...]  # the largest change first
    counters: tuple[CounterChange, ...]

    @property
    def bound_moved(self) -> bool:
        return bool(self.old_bound and self.new_bound and self.old_bound != self.new_bound)

    def __bool__(self) -> bool:
        return bool(self.bound_moved or self.causes or self.counters)


def changes(old: Figures, new: Figures) -> Changes:
    """Kernels are not paired by name, since a mended kernel often has another."""
    return Changes(_bound(old), _bound(new), _causes(old, new), _counters(old, new))


def _bound(figures: Figures) -> str | None:
    return next((bound for bound in time_by_bound(figures) if bound != NOT_JUDGED), None)


def _counters(old: Figures, new: Figures) -> tuple[CounterChange, ...]:
    moved = []
    for name, before in old.counters.items():
        after = new.counters.get(name)
        if isinstance(before, Estimate) and isinstance(after, Estimate):
            # A counter that was read once has no interval.
            noise = math.hypot(*(e.half_width for e in (before, after) if math.isfinite(e.half_width)))
            least = _LEAST_POINTS if ".pct" in name else 0.0
            if _moved(before.value, after.value) and abs(after.value - before.value) > max(noise, least):
                moved.append(CounterChange(name, before.value, after.value))
    return tuple(sorted(moved, key=lambda each: -_distance(each.old, each.new)))


def _causes(old: Figures, new: Figures) -> tuple[CauseChange, ...]:
    # A measurement that was not explained has no causes, which does not make them gone.
    if not (old.explained and new.explained):
        return ()
    before, after = _by_kind(old), _by_kind(new)
    moved = []
    for kind, (_, location) in (before | after).items():
        old_ns, new_ns = (side.get(kind, (0, None))[0] for side in (before, after))
        if old_ns != new_ns and (old_ns is None or new_ns is None or _moved(old_ns, new_ns)):
            moved.append(CauseChange(kind, old_ns, new_ns, location))
    return tuple(sorted(moved, key=lambda each: -abs((each.new_ns or 0) - (each.old_ns or 0))))


def _by_kind(figures: Figures) -> dict[str, tuple[int | None, Location | None]]:
    found: dict[str, tuple[int | None, Location | None]] = {}
    causes = (cause for group in kernel_groups(figures) for cause in group.causes)
    for cause in sorted(causes, key=lambda cause: -(cause.at_stake_ns or 0)):
        total, location = found.get(cause.kind, (None, cause.location))
        found[cause.kind] = (
            total if cause.at_stake_ns is None else (total or 0) + cause.at_stake_ns,
            location,
        )
    return found


def _moved(old: float, new: float) -> bool:
    return _distance(old, new) >= _LEAST_CHANGE


def _distance(old: float, new: float) -> float:
    return abs(new - old) / (max(abs(old), abs(new)) or 1)
