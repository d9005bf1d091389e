"""From one round's readings to each counter's value at each place.

A back end reads a value for each range. A place is the whole workload, a scope or a dispatch, and is made
of ranges.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.counting import Readings, different_work
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.measuring.counters.request import Request
from gpugauge.model.counters import CYCLES, Counter
from gpugauge.model.derived import TIME
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Figures
from gpugauge.model.names import short_name

# A scope's path, and the marks at which it was entered and left.
MarkedScope = tuple[str, int, int]
Members = Sequence[Sequence[int]]  # for each place, its ranges


@dataclass(frozen=True)
class Places:
    """The ranges of each place. The whole comes first, then the timed scopes, then the timed dispatches."""

    sizes: Ints  # how many ranges each place has
    ranges: Ints  # those of each place in turn
    time_ns: Floats  # of each place, from the run without counters
    time_half_width_ns: Floats
    range_time_ns: Floats | None  # known only if each range is a whole dispatch

    def reduce(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Combine each place's ranges. A place without any gets 0, which is no value: see `sizes`."""
        result = np.zeros(len(self.sizes), values.dtype)
        filled = self.sizes > 0
        if filled.any():
            starts = np.cumsum(self.sizes) - self.sizes
            result[filled] = operation.reduceat(values[self.ranges], starts[filled])
        return result


def find_places(timed: Figures, readings: Readings, entered: Sequence[MarkedScope]) -> Places:
    if readings.dispatches is None:
        whole = _all_ranges(timed, readings)
        dispatches: Members = [whole] if len(timed.dispatches) == 1 else [()] * len(timed.dispatches)
    else:
        dispatches = _match_dispatches(timed, readings.dispatches, readings.owners)
        whole = [index for ranges in dispatches for index in ranges]
    range_time_ns = None
    if readings.ranges_are_dispatches:
        scopes = _scopes_by_dispatch(timed, dispatches)
        range_time_ns = np.zeros(len(readings.marks))
        range_time_ns[whole] = [
            d.time.value for d, own in zip(timed.dispatches, dispatches, strict=True) if own
        ]
    else:
        scopes = _scopes_by_marks(timed, np.array(whole, np.int64), readings.marks, entered)
    members = [whole, *scopes, *dispatches]
    times = [timed.time, *(s.time for s in timed.scopes.values()), *(d.time for d in timed.dispatches)]
    return Places(
        sizes=np.array([len(ranges) for ranges in members], np.int64),
        ranges=np.array([index for ranges in members for index in ranges], np.int64),
        time_ns=np.array([time.value for time in times]),
        time_half_width_ns=np.array([time.half_width for time in times]),
        range_time_ns=range_time_ns,
    )


def _all_ranges(timed: Figures, readings: Readings) -> list[int]:
    if timed.conditions.kernels is not None:
        raise InputError(
            "These counters cover whole scopes, as they do for a CUDA graph, so kernels= cannot pick from "
            "them. Leave it out, and put the work that you want in a gg.scope."
        )
    return list(range(len(readings.marks)))


def _match_dispatches(timed: Figures, names: Sequence[str], owners: Ints | None) -> Members:
    """The n-th counted dispatch of a name is the n-th timed one of that name."""
    ranges: list[list[int]] = [[] for _ in names]
    for index, owner in enumerate(range(len(names)) if owners is None else owners.tolist()):
        ranges[owner].append(index)
    by_name = collections.defaultdict(list)
    for name, own in zip(reversed(names), reversed(ranges), strict=True):
        by_name[name].append(own)
    expected = collections.Counter(d.name for d in timed.dispatches if d.kind not in ("copy", "memset"))
    # What a `kernels` pattern left out of the times is left out of the counters too.
    for name in expected if timed.conditions.kernels is not None else [*expected, *by_name]:
        if (counted := len(by_name[name])) != expected[name]:
            raise different_work(
                f"{short_name(name)} ran {expected[name]} times when timed and {counted} under counters"
            )
    return [by_name[d.name].pop() if by_name[d.name] else [] for d in timed.dispatches]


def _scopes_by_dispatch(timed: Figures, dispatches: Members) -> Members:
    """The ranges of each scope, from the scopes in which the timing found each dispatch."""
    scopes: dict[str, list[int]] = {path: [] for path in timed.scopes}
    for dispatch, own in zip(timed.dispatches, dispatches, strict=True):
        path = dispatch.path
        while path in scopes:
            scopes[path].extend(own)
            path = timed.scopes[path].parent
    return list(scopes.values())


def _scopes_by_marks(timed: Figures, whole: Ints, marks: Ints, entered: Sequence[MarkedScope]) -> Members:
    marks = marks[whole]
    inside = {path: np.zeros(len(whole), bool) for path in timed.scopes}
    for path, begin, end in entered:
        if path in inside:
            inside[path] |= (begin <= marks) & (marks < end)
    return [whole[mask].tolist() for mask in inside.values()]


_OPERATIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Round:
    readings: Readings
    places: Places
    values: Mapping[str, Floats]  # of native and derived counters; NaN where there is none
    exact: Mapping[str, NDArray[np.uint64]]  # the same for counts, which a float may round


def merge(request: Request, readings: Readings, places: Places) -> Round:
    """Combine the values of each place's ranges, and work out the derived counters."""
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
