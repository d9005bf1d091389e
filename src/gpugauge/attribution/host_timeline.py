"""The host's scopes and frames, kept for as long as work that was launched in them can still arrive."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, labels, same_label
from gpugauge.timeline import nesting
from gpugauge.timeline.assign import assign_scopes

# Name, thread, start and end.
Ranges = Sequence[tuple[str, int, int, int]]
STILL_OPEN = 2**62


class Scopes:
    """Ranges from every origin (`gg.scope`, NVTX) nest into one another by their times on each thread."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._rows = np.empty((0, 4), np.int64)  # name, thread, start, end
        self._path: Ints = np.empty(0, np.int64)
        self._paths: list[str] = []

    def update(self, closed: Ranges, still_open: Ranges) -> None:
        """`still_open` takes the place of those given before."""
        ended = self._rows[:, 3] != STILL_OPEN
        kept = self._rows[ended]
        used, kept[:, 0] = np.unique(kept[:, 0], return_inverse=True)
        code_of = {self._names[code]: place for place, code in enumerate(used.tolist())}
        added = [_as_rows(ranges, code_of) for ranges in (closed, still_open)]
        self._rows, self._names = np.concatenate([kept, *added]), list(code_of)

        name, thread, start, end = self._rows.T
        parent = nesting.enclosing(start, end, thread)
        self._path, self._paths = nesting.paths(parent, name, self._names) if len(name) else (name, [])

    def of(self, launched_ns: Ints, thread: Ints) -> tuple[Ints, list[str]]:
        """The path of the scope that each launch belongs to, as an index into the list that comes with it."""
        _, owner, start, end = self._rows.T
        return np.append(self._path, -1)[assign_scopes(launched_ns, thread, start, end, owner)], self._paths

    def retire(self, horizon_ns: int) -> pa.Table:
        """Rows of the `scopes` table for those that ended before the horizon, which are then forgotten."""
        done = self._rows[:, 3] < horizon_ns
        _, thread, start, end = self._rows[done].T
        used, path = np.unique(self._path[done], return_inverse=True)
        self._rows, self._path = self._rows[~done], self._path[~done]
        paths = labels(path, [self._paths[code] for code in used.tolist()])
        return pa.table(
            {"thread": column(thread), "path": paths, "start_ns": column(start), "end_ns": column(end)}
        )


def _as_rows(ranges: Ranges, code_of: dict[str, int]) -> Ints:
    if not ranges:
        return np.empty((0, 4), np.int64)
    names, *numbers = zip(*ranges, strict=True)
    for name in dict.fromkeys(names):
        code_of.setdefault(name, len(code_of))
    return np.array([list(map(code_of.__getitem__, names)), *numbers], np.int64).T


class Frames:
    """Frame n lasts from the end of frame n - 1, and the first from the start of the recording."""

    def __init__(self, start_ns: int, stream: str, ended_by: re.Pattern[str] | None = None) -> None:
        self._stream = stream
        self._ended_by = ended_by
        self._retired = 0
        self.start_ns = start_ns
        self._ends: Ints = np.empty(0, np.int64)

    def end_at(self, times_ns: Ints | Sequence[int]) -> None:
        if len(times_ns):
            self._ends = np.union1d(self._ends, np.maximum(times_ns, self.start_ns + 1))

    def end_after_matches(self, closed: Ranges, name: Ints, names: list[str], launched_ns: Ints) -> None:
        """End a frame at each range and each launch whose name fits the pattern."""
        if (pattern := self._ended_by) is not None:
            self.end_at([end for range_name, _, _, end in closed if pattern.search(range_name)])
            self.end_at(
                launched_ns[np.array([bool(pattern.search(each)) for each in names], np.bool_)[name]] + 1
            )

    def of(self, launched_ns: Ints, final: bool) -> pa.Array:
        """The `frame` column. Until the end, work after the last frame counts on there being another."""
        place = np.searchsorted(self._ends, launched_ns, side="right")
        return column(place + self._retired, final & (place == len(self._ends)))

    def retire(self, horizon_ns: int) -> pa.Table:
        """Rows of the `frames` table for those that ended before the horizon."""
        count = int(np.searchsorted(self._ends, horizon_ns))
        edges = np.append(self.start_ns, self._ends[:count])
        rows = {
            "id": column(np.arange(count) + self._retired),
            "stream": same_label(self._stream, count),
            "start_ns": column(edges[:-1]),
            "end_ns": column(edges[1:]),
        }
        self._retired, self.start_ns, self._ends = self._retired + count, int(edges[-1]), self._ends[count:]
        return pa.table(rows)
