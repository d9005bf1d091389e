"""From a round's marks and dispatches to its samples: of the whole, each scope and each dispatch.

A round is a batch of samples that are read from the device together. A mark is a numbered point in the
submitted work, and a range is the work between the two marks around a call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.backends.protocols import Backend, Timings
from gpugauge.columns.arrays import Bools, Floats, Ints
from gpugauge.columns.arrow import column, integers, label_codes
from gpugauge.columns.codes import Numbering
from gpugauge.measuring.options import Options
from gpugauge.model.errors import DeviceError, InputError
from gpugauge.model.names import name_pattern
from gpugauge.timeline.intervals import busy_by_group, extent_by_group
from gpugauge.timeline.nesting import assign_scopes

ClosedScope = tuple[str, int, int, int, int | None]  # a row of a ScopeLog


@dataclass(frozen=True)
class Round:
    """Each array has a row for each sample, in nanoseconds for one call.

    Columns are numbered by the `RoundReader`, so a later round can have more of them.
    """

    workload: Ints  # the index of the workload that was sampled
    time: Floats
    span: Floats
    host: Floats
    clock_mhz: Floats  # NaN where the device's cycles were not counted
    scope_time: Floats
    scope_span: Floats
    scope_calls: Floats
    dispatch_time: Floats  # NaN where the sample lacks it
    dispatch_calls: Floats
    seen: Sequence[str] | None  # the names of all dispatches, even those that do not count


@dataclass(frozen=True)
class _Scopes:
    """A row for each time that a scope was open in a round. `first` and `last` are marks."""

    sample: Ints
    path: Ints
    thread: Ints
    first: Ints
    last: Ints
    calls: Ints  # 0 for a stretch that ended because its task paused

    def parents(self) -> Ints:
        around = assign_scopes(self.first - 1, self.thread, self.first, self.last, self.thread)
        return np.where(self.thread[around] == self.thread, around, -1)


class RoundReader:
    """Makes a `Round` of a timer's results. Scopes and dispatches keep their numbers from round to round."""

    def __init__(self, on: Backend, options: Options, calls_in_range: int) -> None:
        self.paths: Numbering[str] = Numbering()
        self.parents: dict[str, str] = {}  # the path around each one, or ""
        self.dispatches = DispatchNumbering()
        self._api = on.api()[0]
        self._repeats = options.repeats
        self._calls_in_range = calls_in_range
        self._pattern = None if options.kernels is None else name_pattern(options.kernels)
        self._copies = options.copies
        # Two timestamps cannot leave anything out, so a filter makes the time a union of dispatches.
        self.by_dispatch = on.basis == "busy" or self._pattern is not None or not options.copies

    def forget(self) -> None:
        """Drop the scopes and dispatches seen so far. A first call has its own, as when it tunes a kernel."""
        self.paths, self.dispatches = Numbering(), DispatchNumbering()

    def read(self, workload: Ints, ranges: Ints, closed: Sequence[ClosedScope], timings: Timings) -> Round:
        """`ranges` has a row for each pair of marks: the first, the last, and the host's time."""
        if self.by_dispatch and timings.work is None:
            raise InputError(
                f"{self._api} does not show single dispatches, so kernels= and copies= cannot choose among "
                "them. Put gg.scope(...) around the part that you want."
            )
        first, last, host_ns = ranges.T
        count = len(workload)
        sample_of = np.arange(len(ranges)) * count // len(ranges)
        work, in_range, seen = self._counted_work(timings.work, first, last)
        start, end = _numbers(work, "start_ns"), _numbers(work, "end_ns")
        if self.by_dispatch:
            busy = busy_by_group(in_range, start, end, len(ranges))
            began, ended = extent_by_group(in_range, start, end, len(ranges))
            span = ended - began
        else:
            busy = span = _times(timings, last) - _times(timings, first)

        path = np.full(len(start), -1)
        scope_time = scope_span = scope_calls = np.zeros((count, 0))
        if closed:
            scopes = self._scopes(closed, first, sample_of)
            marks, thread = _numbers(work, "mark"), _numbers(work, "thread")
            scope = assign_scopes(
                marks, thread, scopes.first, scopes.last, scopes.thread, scopes.thread[scopes.calls == 0]
            )
            path = np.append(scopes.path, -1)[scope]
            scope_calls = (
                _totals(scopes.sample, scopes.path, count, len(self.paths), scopes.calls) / self._repeats
            )
            if self.by_dispatch:
                scope_time, scope_span = self._scopes_by_dispatch(scopes, count, scope, start, end)
            else:
                times = _times(timings, scopes.first), _times(timings, scopes.last)
                scope_time = scope_span = self._by_path(scopes, count, np.arange(len(scopes.path)), *times)

        sample = sample_of[in_range]
        dispatch = self.dispatches.identify(work, workload[sample], path, in_range, self._calls_in_range)
        runs = _totals(sample, dispatch, count, len(self.dispatches))
        durations = _totals(sample, dispatch, count, len(self.dispatches), end - start)
        clocks = timings.clock_mhz
        return Round(
            workload=workload,
            time=np.bincount(sample_of, busy) / self._repeats,
            span=np.bincount(sample_of, span) / self._repeats,
            host=np.bincount(sample_of, host_ns) / self._repeats,
            clock_mhz=np.full(count, np.nan) if clocks is None else clocks[:: len(ranges) // count],
            scope_time=scope_time,
            scope_span=scope_span,
            scope_calls=scope_calls,
            dispatch_time=durations / np.where(runs, runs, np.nan),
            dispatch_calls=runs / self._repeats,
            seen=seen,
        )

    def _scopes_by_dispatch(
        self, scopes: _Scopes, count: int, scope: Ints, start: Ints, end: Ints
    ) -> tuple[Floats, Floats]:
        held, holder = _with_ancestors(scope, scopes)
        began, ended = extent_by_group(holder, start[held], end[held], len(scopes.path))
        used = np.unique(holder)
        return (
            self._by_path(scopes, count, holder, start[held], end[held]),
            self._by_path(scopes, count, used, began[used], ended[used]),
        )

    def _scopes(self, closed: Sequence[ClosedScope], first: Ints, sample_of: Ints) -> _Scopes:
        # A timer gives -1 to a scope that has nothing to do with its device. One that was left open in an
        # earlier round belongs to no sample.
        kept = sorted((row for row in closed if min(row[2:4]) >= first[0]), key=lambda row: row[2])
        rows = [(self.paths.number(path), *rest, entered is not None) for path, *rest, entered in kept]
        path, thread, begin, end, calls = np.array(rows, np.int64).reshape(-1, 5).T
        return _Scopes(
            sample_of[np.searchsorted(first, begin, side="right") - 1], path, thread, begin, end, calls
        )

    def _counted_work(
        self, work: pa.Table | None, first: Ints, last: Ints
    ) -> tuple[pa.Table | None, Ints, list[str] | None]:
        if work is None:
            return None, np.empty(0, np.int64), None
        marks = integers(work["mark"])
        in_range = np.searchsorted(first, marks, side="right") - 1
        name, names = label_codes(work["name"])
        counts: Bools = (in_range >= 0) & (marks < last[in_range])
        seen = [names[code] for code in np.flatnonzero(np.bincount(name[counts]))]
        if self._pattern is not None:
            counts &= np.array([bool(self._pattern.search(each)) for each in names], np.bool_)[name]
        if not self._copies:
            kind, kinds = label_codes(work["kind"])
            counts &= np.array([each not in ("copy", "memset") for each in kinds], np.bool_)[kind]
        return work if counts.all() else work.filter(column(counts)), in_range[counts], seen

    def _by_path(self, scopes: _Scopes, count: int, scope: Ints, start: Ints, end: Ints) -> Floats:
        paths = len(self.paths)
        cell = scopes.sample[scope] * paths + scopes.path[scope]
        return busy_by_group(cell, start, end, count * paths).reshape(count, paths) / self._repeats


def _numbers(work: pa.Table | None, name: str) -> Ints:
    if work is None:
        return np.empty(0, np.int64)
    return integers(work[name]) if name in work.column_names else np.full(len(work), -1)


def _with_ancestors(scope: Ints, scopes: _Scopes) -> tuple[Ints, Ints]:
    """Pairs of a piece of work and a scope that holds it, at any depth."""
    held = [np.flatnonzero(scope >= 0)]
    holders = [scope[held[0]]]
    parents = scopes.parents() if len(held[0]) else scope
    while len(holders[-1]):
        above = parents[holders[-1]]
        held.append(held[-1][above >= 0])
        holders.append(above[above >= 0])
    return np.concatenate(held), np.concatenate(holders)


def _times(timings: Timings, marks: Ints) -> Ints:
    """The device's time at each mark."""
    if not np.isin(marks, timings.marks).all():
        raise DeviceError("A timestamp never arrived. Was a scope given commands that were not submitted?")
    order = np.argsort(timings.marks)
    return timings.times_ns[order[np.searchsorted(timings.marks, marks, sorter=order)]]


def _totals(row: Ints, place: Ints, rows: int, columns: int, weights: Ints | None = None) -> Floats:
    return np.bincount(row * columns + place, weights, rows * columns).reshape(rows, columns).astype(float)


_DESCRIBED = ("name", "kind", "grid", "block", "registers", "shared_bytes", "graph")


class DispatchNumbering:
    """Numbers dispatches. The n-th of one name in one scope is the same in every call."""

    def __init__(self) -> None:
        # The path's number and the description of each, as first seen.
        self.described: list[tuple[int, dict[str, Any]]] = []
        self._numbers: Numbering[tuple[int, int, str, int]] = Numbering()

    def __len__(self) -> int:
        return len(self.described)

    def identify(
        self, work: pa.Table | None, workload: Ints, path: Ints, in_range: Ints, calls_in_range: int
    ) -> Ints:
        """The dispatch's number for each row of `work`, which is in launch order."""
        if work is None or not len(work):
            return np.empty(0, np.int64)
        name, names = label_codes(work["name"])
        same_name = _pair_key(_pair_key(workload, path + 1), name)
        nth = _occurrences(_pair_key(in_range, same_name), calls_in_range)
        _, first_rows, distinct = np.unique(_pair_key(same_name, nth), return_index=True, return_inverse=True)
        keys = {
            row: (int(workload[row]), int(path[row]), names[name[row]], int(nth[row]))
            for row in sorted(first_rows.tolist())
        }
        numbers = {row: self._numbers.number(key) for row, key in keys.items()}
        if new := [row for row, number in numbers.items() if number >= len(self)]:
            present = [name for name in _DESCRIBED if name in work.column_names]
            self.described += zip(path[new].tolist(), _rows(work.select(present), new), strict=True)
        return np.array([numbers[row] for row in first_rows.tolist()])[distinct]


def _pair_key(major: Ints, minor: Ints) -> Ints:
    """One integer for each distinct pair."""
    return major * (int(minor.max()) + 1) + minor


def _occurrences(group: Ints, calls: int) -> Ints:
    """0, 1, 2 ... within each group, beginning again for each of the calls that share it."""
    order = np.argsort(group, kind="stable")
    _, begins, sizes = np.unique(group[order], return_index=True, return_counts=True)
    counts = np.empty_like(group)
    counts[order] = (np.arange(len(group)) - np.repeat(begins, sizes)) % np.repeat(-(-sizes // calls), sizes)
    return counts


def _rows(table: pa.Table, rows: list[int]) -> list[dict[str, Any]]:
    # A slice needs no compute kernels, whose import would delay the first measurement.
    head = table.slice(0, len(rows)) if rows[-1] == len(rows) - 1 else table.take(column(np.array(rows)))
    return [{k: tuple(v) if isinstance(v, list) else v for k, v in row.items()} for row in head.to_pylist()]
