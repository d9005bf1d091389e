"""Estimates of the counters from their rounds, and whether more rounds would help."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpugauge.columns.arrays import Floats
from gpugauge.measuring.counters.merging import Round, why_missing, with_derived
from gpugauge.measuring.counters.request import Request
from gpugauge.model.counters import Counter
from gpugauge.model.derived import TIME
from gpugauge.model.measurement import Estimate, Missing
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
    """100 for a percentage. Larger ranges tell only the width of the register."""
    if counter and counter.combine == "ratio" and counter.range and counter.range[1] <= 100:
        return counter.range[1]
    return None


def _noting_near_zero(found: Estimate, precision: float, counter: Counter | None) -> Estimate:
    is_large_share = (scale := _scale_of_share(counter)) and found.value > _NEAR_ZERO * scale
    if found.converged and found.half_width > precision * abs(found.value) and not is_large_share:
        return replace(found, note=_NEAR_ZERO_NOTE)
    return found


def _judged_by_inputs(derived: Estimate | Missing, *inputs: Estimate | Missing) -> Estimate | Missing:
    """What is worked out from a counter near zero cannot be known better than that counter is."""
    if isinstance(derived, Missing) or derived.converged or not all(used.converged for used in inputs):
        return derived
    if any(isinstance(used, Estimate) and used.note == _NEAR_ZERO_NOTE for used in inputs):
        return replace(derived, converged=True, note=_NEAR_ZERO_NOTE)
    return derived


def _with_error_of_time(request: Request, done: Round, found: Estimates) -> Estimates:
    """Every round uses the same time in its formulas, so the time's own interval has to be added."""
    places = done.places
    longer = with_derived(request, done.values, places.time_ns + places.time_half_width_ns)
    for name in found.keys() & request.derived.keys():
        shifts = np.nan_to_num(np.abs(longer[name] - done.values[name]))
        for place in np.flatnonzero(shifts[: len(found[name])]):
            if isinstance(old := found[name][place], Estimate):
                half = math.hypot(old.half_width, shifts[place])
                found[name][place] = replace(old, low=old.value - half, high=old.value + half)
    return found
