"""From one round's readings to each counter's value at each place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.counting import Readings
from gpugauge.columns.arrays import Floats
from gpugauge.measuring.counters.places import Places
from gpugauge.measuring.counters.request import Request
from gpugauge.model.counters import CYCLES, Counter
from gpugauge.model.derived import TIME

_OPERATIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Round:
    readings: Readings
    places: Places
    values: Mapping[str, Floats]  # of native and derived counters; NaN where there is none
    exact: Mapping[str, NDArray[np.uint64]]  # the same for counts, which a float may round


def merge(request: Request, readings: Readings, places: Places) -> Round:
    values, exact = {}, {}
    for name, counter in request.native.items():
        read = _read(readings, counter)
        if counter.combine in _OPERATIONS:
            combined = places.reduce(_OPERATIONS[counter.combine], read)
            if combined.dtype == np.uint64:
                exact[name] = combined
        else:
            combined = _ratios(read.astype(np.float64), _weights(request, readings, places, counter), places)
            if name in readings.weights:
                combined[places.reduce(np.add, readings.weights[name]) == 0] = np.nan
        values[name] = np.where((places.sizes > 0) & np.isfinite(combined), combined, np.nan)
    return Round(readings, places, with_derived(request, values, places.time_ns), exact)


def with_derived(request: Request, native: Mapping[str, Floats], time_ns: Floats) -> dict[str, Floats]:
    values = {**native, TIME: time_ns}
    for name, derived in request.derived.items():
        values[name] = derived.evaluate(values)
    return values


def why_missing(request: Request, done: Round, name: str, place: int) -> str:
    """The reason for a NaN in a round."""
    size = done.places.sizes[place]
    if not size:
        return "nothing that the counters see ran here"
    if name in request.derived:
        lacking = (used for used in request.derived[name].inputs if np.isnan(done.values[used][place]))
        if used := next(lacking, None):
            return f"{used} has no value: {why_missing(request, done, used, place)}"
        return "its formula has no finite value here, as when it divides by zero"
    counter, readings = request.native[name], done.readings
    if counter.value_type == "bytes":
        return "it is an opaque report, whose bytes are in the samples"
    if name in readings.missing:
        return readings.missing[name]
    if name in readings.weights and done.places.reduce(np.add, readings.weights[name])[place] == 0:
        return "it is a ratio, and what it is divided by is zero"
    weights = _weights(request, readings, done.places, counter)
    if size > 1 and counter.combine not in _OPERATIONS and weights is None:
        return f"it does not add up over the {size} parts of this work, and their weights are not known"
    return "the driver gave no value for it"


def _read(readings: Readings, counter: Counter) -> NDArray[Any]:
    read = readings.values.get(counter.name)
    if read is None or counter.value_type == "bytes":
        return np.full(len(readings.marks), np.nan)
    return read if read.dtype == np.uint64 else read.astype(np.float64)


def _weights(request: Request, readings: Readings, places: Places, counter: Counter) -> Floats | None:
    if counter.combine != "ratio":
        return None
    if counter.name in readings.weights:
        return readings.weights[counter.name]
    if CYCLES in request.derived:
        return _read(readings, request.native[request.derived[CYCLES].inputs[0]]).astype(np.float64)
    return places.range_time_ns


def _ratios(read: Floats, weights: Floats | None, places: Places) -> Floats:
    """The sum of the numerators over the sum of the denominators. A lone range keeps its own value."""
    alone = places.reduce(np.add, read)
    if weights is None:
        return np.where(places.sizes == 1, alone, np.nan)
    with np.errstate(all="ignore"):
        # A range in which nothing happened has no ratio, and does not spoil that of the others.
        numerators = np.where(weights == 0, 0.0, read * weights)
        mean = places.reduce(np.add, numerators) / places.reduce(np.add, weights)
    return np.where(places.sizes == 1, alone, mean)
