"""From the counters' rounds to their estimates and their rows in the `samples` table."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools, Floats
from gpugauge.columns.arrow import column, labels, labels_from, same_label
from gpugauge.measuring.counters.request import Request
from gpugauge.measuring.counters.rounds import Round, why_missing, with_derived
from gpugauge.model.counters import Counter
from gpugauge.model.derived import TIME
from gpugauge.model.measurement import Estimate, Figures, Missing
from gpugauge.model.tables import SCHEMAS, conform
from gpugauge.stats.estimates import estimate_columns

# A counter below this share of its peak is near zero. It is judged as if it stood at this share, since
# noise that is large beside the counter itself is nothing beside what the hardware can do.
_NEAR_ZERO = 0.05
_HALF_A_COUNT = 0.5
_NEAR_ZERO_NOTE = "near zero"
# Fewer rounds say too little about a counter's noise to give up on it.
_FEWEST_TO_GIVE_UP = 16

Estimates = dict[str, list[Estimate | Missing]]  # for each counter, at each place


def estimate_places(request: Request, rounds: Sequence[Round], precision: float, count: int) -> Estimates:
    """Estimates at the first `count` places of the shown counters."""
    found: Estimates = {}

    def estimated(name: str) -> list[Estimate | Missing]:
        if name not in found:
            found[name] = _estimate(request, rounds, name, precision, count)
            if name in request.derived and not all(e.converged for e in found[name]):
                inputs = [estimated(used) for used in request.derived[name].inputs if used != TIME]
                found[name] = [_judged_by_inputs(*place) for place in zip(found[name], *inputs, strict=True)]
        return found[name]

    return _with_error_of_time(request, rounds[-1], {name: estimated(name) for name in request.shown})


def worth_more_rounds(
    request: Request, rounds: Sequence[Round], precision: float, most_rounds: float
) -> bool:
    """False once each counter has converged, or is so noisy that all the rounds allowed would not do."""
    for name, (whole,) in estimate_places(request, rounds, precision, 1).items():
        if isinstance(whole, Missing) or whole.converged:
            continue
        goal = max(precision * abs(whole.value), _floors(request, rounds[-1], name, precision)[0])
        # An interval narrows with the root of the count.
        narrowest = whole.half_width * math.sqrt(whole.count / most_rounds)
        if whole.count < _FEWEST_TO_GIVE_UP or narrowest <= 2 * goal:
            return True
    return False


def _estimate(
    request: Request, rounds: Sequence[Round], name: str, precision: float, count: int
) -> list[Estimate | Missing]:
    samples = np.array([done.values[name][:count] for done in rounds])
    delivered = ~np.isnan(samples).all(axis=0)
    floors = _floors(request, rounds[-1], name, precision)[:count][delivered]
    estimates = iter(estimate_columns(samples[:, delivered], precision, floors) if delivered.any() else ())
    return [
        _noting_near_zero(next(estimates), precision, request.native.get(name))
        if has_value
        else Missing(why_missing(request, rounds[-1], name, place))
        for place, has_value in enumerate(delivered)
    ]


def _floors(request: Request, done: Round, name: str, precision: float) -> Floats:
    """For each place, a half-width that is narrow enough whatever the counter's value."""
    peaks = np.zeros(len(done.places.sizes))
    counter = request.native.get(name)
    if counter is None:
        return peaks
    if name in done.readings.capacities:
        peaks = np.nan_to_num(done.places.reduce(np.add, done.readings.capacities[name]))
    elif scale := _scale_of_share(counter):
        return peaks + precision * scale
    return np.maximum(precision * _NEAR_ZERO * peaks, _HALF_A_COUNT if name in done.exact else 0.0)


def _scale_of_share(counter: Counter | None) -> float | None:
    """100 for a percentage, 1 for a share, and None for any other counter."""
    if counter and counter.combine == "ratio" and counter.range and counter.range[1] <= 100:
        return counter.range[1]
    return None


def _noting_near_zero(found: Estimate, precision: float, counter: Counter | None) -> Estimate:
    is_large_share = (scale := _scale_of_share(counter)) and found.value > _NEAR_ZERO * scale
    if found.converged and found.half_width > precision * abs(found.value) and not is_large_share:
        return replace(found, note=_NEAR_ZERO_NOTE)
    return found


def _judged_by_inputs(derived: Estimate | Missing, *inputs: Estimate | Missing) -> Estimate | Missing:
    """Count a derived counter as converged if all its inputs are, and one of them is near zero."""
    if isinstance(derived, Missing) or derived.converged or not all(used.converged for used in inputs):
        return derived
    if any(isinstance(used, Estimate) and used.note == _NEAR_ZERO_NOTE for used in inputs):
        return replace(derived, converged=True, note=_NEAR_ZERO_NOTE)
    return derived


def _with_error_of_time(request: Request, done: Round, found: Estimates) -> Estimates:
    """Widen the intervals of formulas that use `time` by its own, since every round uses the same value."""
    places = done.places
    longer = with_derived(request, done.values, places.time_ns + places.time_half_width_ns)
    for name in found.keys() & request.derived.keys():
        shifts = np.nan_to_num(np.abs(longer[name] - done.values[name]))
        for place in np.flatnonzero(shifts[: len(found[name])]):
            if isinstance(old := found[name][place], Estimate):
                half = math.hypot(old.half_width, shifts[place])
                found[name][place] = replace(old, low=old.value - half, high=old.value + half)
    return found


Columns = dict[str, pa.Array]


def samples_table(request: Request, rounds: Sequence[Round], timed: Figures) -> pa.Table:
    """A round is an iteration. A value that was not delivered is null."""
    seen = np.array([done.places.sizes for done in rounds]) > 0
    places = _places(timed, seen)
    parts = []
    for name, counter in request.shown.items():
        columns = (
            _reports(rounds, name) if counter.value_type == "bytes" else places | _numbers(rounds, name, seen)
        )
        count = len(columns["iteration"])
        columns |= {"counter": same_label(name, count), "scored": column(np.ones(count, bool))}
        parts.append(conform(pa.table(columns), SCHEMAS["samples"]))
    return pa.concat_tables(parts)


def _places(timed: Figures, seen: Bools) -> Columns:
    iterations, places = np.nonzero(seen)
    paths = [None, *timed.scopes, *(dispatch.path for dispatch in timed.dispatches)]
    levels = np.repeat([0, 1, 2], [1, len(timed.scopes), len(timed.dispatches)])
    indexes = np.array([*[-1] * (1 + len(timed.scopes)), *(d.index for d in timed.dispatches)], np.int32)[
        places
    ]
    return {
        "iteration": column(iterations.astype(np.int32)),
        "level": labels(levels[places], ("workload", "scope", "dispatch")),
        "path": labels_from(places, paths),
        "dispatch": column(indexes, indexes < 0),
    }


def _numbers(rounds: Sequence[Round], name: str, seen: Bools) -> Columns:
    values = np.array([done.values[name] for done in rounds])[seen]
    columns = {"value": column(values, np.isnan(values))}
    if all(name in done.exact for done in rounds):
        columns["exact"] = column(np.array([done.exact[name] for done in rounds])[seen])
    return columns


def _reports(rounds: Sequence[Round], name: str) -> Columns:
    """Opaque reports cannot be combined, so each range has a row, with its number as `dispatch`."""
    reports = [done.readings.values.get(name, ()) for done in rounds]
    counts = [len(each) for each in reports]
    return {
        "iteration": column(np.repeat(np.arange(len(rounds)), counts)),
        "level": same_label("range", sum(counts)),
        "dispatch": column(np.concatenate([np.arange(count) for count in counts])),
        "report": pa.array([report for each in reports for report in each], pa.binary()),
    }
