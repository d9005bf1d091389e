"""Which of a round's ranges make up the whole workload, each scope and each dispatch."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpugauge.backends.counting import Readings, different_work
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Figures
from gpugauge.model.names import short_name

# A scope's path, and the marks at which it was entered and left.
MarkedScope = tuple[str, int, int]
Members = Sequence[Sequence[int]]  # for each place, its ranges


@dataclass(frozen=True)
class Places:
    """The places are numbered: the whole, then the scopes, then the dispatches, as in the timed figures."""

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
    _check_same_dispatches(timed, Counter(names))
    ranges: list[list[int]] = [[] for _ in names]
    for index, owner in enumerate(range(len(names)) if owners is None else owners.tolist()):
        ranges[owner].append(index)
    by_name = defaultdict(list)
    for name, own in zip(reversed(names), reversed(ranges), strict=True):
        by_name[name].append(own)
    return [by_name[d.name].pop() if by_name[d.name] else [] for d in timed.dispatches]


def _check_same_dispatches(timed: Figures, counted: Counter[str]) -> None:
    expected = Counter(d.name for d in timed.dispatches if d.kind not in ("copy", "memset"))
    # What a `kernels` pattern left out of the times is left out of the counters too.
    for name in expected if timed.conditions.kernels is not None else expected | counted:
        if counted[name] != expected[name]:
            raise different_work(
                f"{short_name(name)} ran {expected[name]} times when timed and {counted[name]} under counters"
            )


def _scopes_by_dispatch(timed: Figures, dispatches: Members) -> Members:
    """Each dispatch goes where the timing put it, which knows the thread that launched it."""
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
