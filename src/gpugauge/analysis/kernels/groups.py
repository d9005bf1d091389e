"""A workload's dispatches by name, its time by bound, and what differs between two measurements of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpugauge.analysis.kernels.verdicts import KernelVerdict, verdicts
from gpugauge.model.causes import Cause, Line
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Dispatch, Estimate, Figures

NOT_JUDGED = "not judged"


@dataclass(frozen=True)
class KernelGroup:
    """The dispatches of one name. Times and costs are their totals in one call of the workload."""

    name: str
    count: float
    time_ns: float
    longest: int  # the index of the longest dispatch, whose stalls and lines these are
    verdict: KernelVerdict | None  # of the longest that has the bound with the most time
    causes: tuple[Cause, ...]
    stalls: Mapping[str, float]
    lines: tuple[Line, ...]


def kernel_groups(figures: Figures, by_name: bool = True) -> list[KernelGroup]:
    """The longest first. Without `by_name`, each dispatch is a group of its own."""
    judged = {verdict.index: verdict for verdict in verdicts(figures)}
    members = defaultdict(list)
    for dispatch in sorted(figures.dispatches, key=_time_ns, reverse=True):
        members[dispatch.name, -1 if by_name else dispatch.index].append(dispatch)
    return sorted((_group(own, judged) for own in members.values()), key=lambda group: -group.time_ns)


def _group(dispatches: Sequence[Dispatch], judged: Mapping[int, KernelVerdict]) -> KernelGroup:
    with_verdicts = [each for each in dispatches if each.index in judged]
    bound = next(iter(_time_by_bound(with_verdicts, judged)), None)
    longest = dispatches[0]
    return KernelGroup(
        longest.name,
        count=sum(each.calls for each in dispatches),
        time_ns=sum(map(_time_ns, dispatches)),
        longest=longest.index,
        verdict=next(
            (judged[each.index] for each in with_verdicts if judged[each.index].bound == bound), None
        ),
        causes=_causes(dispatches),
        stalls=longest.stalls,
        lines=longest.lines,
    )


def time_by_bound(figures: Figures) -> dict[str, float]:
    """The dispatches' nanoseconds for each bound, the most first. Empty if none has a verdict."""
    judged = {verdict.index: verdict for verdict in verdicts(figures)}
    return _time_by_bound(figures.dispatches, judged) if judged else {}


def _time_by_bound(dispatches: Sequence[Dispatch], judged: Mapping[int, KernelVerdict]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for each in dispatches:
        totals[judged[each.index].bound if each.index in judged else NOT_JUDGED] += _time_ns(each)
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _causes(dispatches: Sequence[Dispatch]) -> tuple[Cause, ...]:
    """One of each kind, in the words of the longest dispatch that has it."""
    by_kind: dict[str, Cause] = {}
    for dispatch in dispatches:
        for cause in dispatch.causes:
            first = by_kind.setdefault(cause.kind, replace(cause, at_stake_ns=None))
            if cause.at_stake_ns is not None:
                total = (first.at_stake_ns or 0) + round(cause.at_stake_ns * dispatch.calls)
                by_kind[cause.kind] = replace(first, at_stake_ns=total)
    return tuple(sorted(by_kind.values(), key=lambda cause: -(cause.at_stake_ns or 0)))


def _time_ns(dispatch: Dispatch) -> float:
    return dispatch.time.value * dispatch.calls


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
    """What moved in the workload as a whole. Kernels are not paired, since a mended one is often renamed."""
    return Changes(_bound(old), _bound(new), _moved_causes(old, new), _moved_counters(old, new))


def _bound(figures: Figures) -> str | None:
    return next((bound for bound in time_by_bound(figures) if bound != NOT_JUDGED), None)


def _moved_counters(old: Figures, new: Figures) -> tuple[CounterChange, ...]:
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


def _moved_causes(old: Figures, new: Figures) -> tuple[CauseChange, ...]:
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
