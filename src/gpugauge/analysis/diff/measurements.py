"""Matches measurements by name and params, and compares each pair with its scopes and kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpugauge.analysis.diff.conditions import DEFINING, clock_differences, differences, measurement_facts
from gpugauge.analysis.diff.ratios import (
    BETWEEN_PROCESSES,
    change_of,
    pooled,
    ratio_of,
    scaled,
    summed,
)
from gpugauge.analysis.diff.results import Change, Changes, SpanChange, batch_of
from gpugauge.analysis.kernels.groups import changes
from gpugauge.capture.measurements import Stored, params_text
from gpugauge.model.measurement import Estimate, Figures, title_text
from gpugauge.model.names import distinct_short_names
from gpugauge.stats.paired import verdict

Identity = tuple[str, str]
Runs = Sequence[Stored]

# Gaps between launches come from the host, which on a shared machine can take this much longer by chance.
_HOST_BETWEEN_PROCESSES = 1.0


def identity(figures: Figures) -> Identity:
    return figures.name, params_text(figures.params)


def by_identity(stored: Runs) -> dict[Identity, list[Stored]]:
    found = defaultdict(list)
    for each in stored:
        found[identity(each.figures)].append(each)
    return dict(found)


def measurement_changes(old: Runs, new: Runs) -> list[Change]:
    before, after = by_identity(old), by_identity(new)
    return [
        _measurement(variant, *runs)
        for key in after | before
        for variant, runs in _variants(before.get(key, []), after.get(key, [])).items()
    ]


def _variants(old: Runs, new: Runs) -> dict[str, tuple[list[Stored], list[Stored]]]:
    """Where one side holds a name under several conditions, such as cold and warm, those match too."""
    facts = [[measurement_facts(each) for each in side] for side in (old, new)]
    varying = [what for what in DEFINING if any(len({each[what] for each in side}) > 1 for side in facts)]
    found: defaultdict[str, tuple[list[Stored], list[Stored]]] = defaultdict(lambda: ([], []))
    for side, runs in enumerate((old, new)):
        for run, own in zip(runs, facts[side], strict=True):
            found[", ".join(f"{what} {own[what]}" for what in varying)][side].append(run)
    return found


def _measurement(variant: str, old: Runs, new: Runs) -> Change:
    before, after = [each.figures for each in old], [each.figures for each in new]
    named = (after or before)[0]
    times = (pooled([each.time for each in side]) if side else None for side in (before, after))
    label = title_text(named) + (f" ({variant})" if variant else "")
    change = replace(change_of("measurement", named.name, label, *times), params=dict(named.params))
    if not (old and new):
        return change
    facts = ([measurement_facts(each) for each in side] for side in (old, new))
    clocks = ([mhz for each in side if (mhz := each.conditions.clock_mhz)] for side in (before, after))
    return replace(
        change,
        span=_span(before, after),
        moved=changes(before[-1], after[-1]) or None,
        differences=[*differences(*facts), *clock_differences(*clocks)],
        notes=[*_notes("old", before), *_notes("new", after)],
        parts=list(Changes.ranked(batch_of(list(_parts(before, after))))),
    )


def _span(old: Sequence[Figures], new: Sequence[Figures]) -> SpanChange | None:
    before, after = (pooled([each.span for each in side]) for side in (old, new))
    ratio = ratio_of(before, after)
    if all(each.span.value == each.time.value for each in (*old, *new)):
        return None
    quicker = old if before.value <= after.value else new
    host_ns = max(max(each.host.value, each.span.value - each.time.value) for each in quicker)
    found = verdict(ratio, BETWEEN_PROCESSES)
    if found != "same" and abs(after.value - before.value) <= _HOST_BETWEEN_PROCESSES * host_ns:
        found = "undecided"
    return SpanChange(old=before, new=after, ratio=ratio, verdict=found)


def _notes(side: str, runs: Sequence[Figures]) -> Iterator[str]:
    if not all(run.time.converged for run in runs):
        yield f"the {side} time did not converge"
    if len(runs) > 1:
        yield f"the {side} time is the mean of {len(runs)} measurements that share this name and params"


def _parts(old: Sequence[Figures], new: Sequence[Figures]) -> Iterator[Change]:
    before, after = _gathered(old, _scope_times), _gathered(new, _scope_times)
    for path in after | before:
        yield change_of("scope", path, path, before.get(path), after.get(path))
    before, after = _gathered(old, _kernel_times), _gathered(new, _kernel_times)
    for name, label in distinct_short_names(after | before).items():
        yield change_of("kernel", name, label, before.get(name), after.get(name))


def _gathered(
    runs: Sequence[Figures], times_of: Callable[[Figures], Mapping[str, Estimate]]
) -> dict[str, Estimate]:
    found = defaultdict(list)
    for run in runs:
        for name, time in times_of(run).items():
            found[name].append(time)
    return {name: pooled(times) for name, times in found.items()}


def _scope_times(figures: Figures) -> Mapping[str, Estimate]:
    return {path: scope.time for path, scope in figures.scopes.items()}


def _kernel_times(figures: Figures) -> Mapping[str, Estimate]:
    """All dispatches of one name together, for one call of the workload."""
    found = defaultdict(list)
    for dispatch in figures.dispatches:
        found[dispatch.name or f"({dispatch.kind})"].append(scaled(dispatch.time, dispatch.calls))
    return {name: summed(times) for name, times in found.items()}
