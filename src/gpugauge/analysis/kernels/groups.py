"""A workload's dispatches by name, and its time by bound."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from gpugauge.analysis.kernels.verdicts import KernelVerdict, verdicts
from gpugauge.model.causes import Cause, Line
from gpugauge.model.measurement import Dispatch, Figures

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
