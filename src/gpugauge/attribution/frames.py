"""Which frame or step a piece of work belongs to."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import HeldRanges, innermost_of, only
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, integers_of, same_label, with_columns


class Frames:
    """Frames that are told by their ends, as `gg.frame` tells them.

    Frame n lasts from the end of frame n - 1, and the first from `start_ns`.
    """

    def __init__(self, start_ns: int, stream: str, first_id: int = 0) -> None:
        self._stream, self._next_id = stream, first_id
        self.start_ns = start_ns
        self._ends: Ints = np.empty(0, np.int64)

    def end_at(self, times_ns: Ints | Sequence[int]) -> None:
        if len(times_ns):
            self._ends = np.union1d(self._ends, np.maximum(times_ns, self.start_ns + 1))

    def of(self, launched_ns: Ints, final: bool) -> pa.Array:
        """The `frame` column. Until the end, work after the last frame counts on there being another."""
        place = np.searchsorted(self._ends, launched_ns, side="right")
        return column(place + self._next_id, final & (place == len(self._ends)))

    def retire(self, horizon_ns: int) -> pa.Table:
        """Rows of the `frames` table for those that ended before the horizon, which are then forgotten."""
        count = int(np.searchsorted(self._ends, horizon_ns))
        edges = np.append(self.start_ns, self._ends[:count])
        rows = {
            "id": column(np.arange(count) + self._next_id),
            "stream": same_label(self._stream, count),
            "start_ns": column(edges[:-1]),
            "end_ns": column(edges[1:]),
        }
        self._next_id, self.start_ns, self._ends = self._next_id + count, int(edges[-1]), self._ends[count:]
        return pa.table(rows)


class Steps:
    """Frames that are told as ranges of a process, as PyTorch's ProfilerStep#N are. They number by start."""

    def __init__(self, stream: str) -> None:
        self._stream, self.next_id = stream, 0
        self.ranges = HeldRanges()
        self._ids: dict[tuple[int, int], int] = {}  # by start and process

    def numbered(self) -> pa.Table:
        """The steps that are held, each with its `id`."""
        steps = self.ranges.rows()
        keys = list(
            zip(integers(steps["start_ns"]).tolist(), integers_of(steps, "pid").tolist(), strict=True)
        )
        for key in sorted(set(keys) - self._ids.keys()):
            self._ids[key], self.next_id = self.next_id, self.next_id + 1
        self._ids = {key: self._ids[key] for key in keys}
        return with_columns(steps, id=column(np.array([self._ids[key] for key in keys], np.int64)))

    def of(self, launched_ns: Ints, pid: Ints) -> pa.Array:
        """The `frame` column, which is null for work outside every step."""
        steps = self.numbered()
        found = innermost_of(launched_ns, pid, steps, integers_of(steps, "pid"))
        return steps["id"].take(column(found, found < 0))

    def retire(self, horizon_ns: int) -> pa.Table:
        """Rows of the `frames` table for those that ended before the horizon, which are then forgotten."""
        ended = only(self.numbered(), self.ranges.forget(horizon_ns))
        ended = ended.select(
            [name for name in ("id", "pid", "start_ns", "end_ns") if name in ended.column_names]
        )
        ended = ended.take(column(np.argsort(integers(ended["id"]))))
        return with_columns(ended, stream=same_label(self._stream, len(ended)))
