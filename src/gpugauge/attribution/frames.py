"""Which frame or step a piece of work belongs to."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import STILL_OPEN, HeldRanges, innermost_of, joined, only
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, integers_of, same_label, with_columns
from gpugauge.model.tables import STEPS

NO_FRAME = -1
# What a present tells of the frame that it ends.
_PACE = ("cpu_busy_ns", "cpu_wait_ns", "cpu_run_ns", "sync_interval", "slowed")


class MarkedFrames:
    """Frames that are marked by their ends, as by `gg.frame`.

    Frame n lasts from the end of frame n - 1, and the first from `start_ns`. Work can still be placed in the
    latest `remembered` frames that have been retired.
    """

    def __init__(self, start_ns: int, first_id: int = 0, remembered: int = 0) -> None:
        self._edges: Ints = np.array([start_ns])
        self._first_id, self._retired, self._remembered = first_id, 0, remembered

    def end_at(self, times_ns: Ints | Sequence[int]) -> None:
        if len(times_ns):
            self._edges = np.union1d(self._edges, np.maximum(times_ns, self._edges[self._retired] + 1))

    def of(self, launched_ns: Ints, final: bool) -> Ints:
        """Each launch's frame. One after the last mark gets the next frame's id, unless this is `final`."""
        place = np.searchsorted(self._edges, launched_ns, side="right")
        outside = (place == 0) | (final & (place == len(self._edges)))
        return np.where(outside, NO_FRAME, place - 1 + self._first_id)

    def retire(self, horizon_ns: int) -> pa.Table:
        """Rows of the `frames` table for those that ended before the horizon, each given once."""
        place = np.arange(self._retired, np.searchsorted(self._edges, horizon_ns) - 1)
        rows = {
            "id": column(place + self._first_id),
            "stream": same_label(STEPS, len(place)),
            "start_ns": column(self._edges[place]),
            "end_ns": column(self._edges[place + 1]),
        }
        forgotten = max(self._retired + len(place) - self._remembered, 0)
        self._retired += len(place) - forgotten
        self._edges, self._first_id = self._edges[forgotten:], self._first_id + forgotten
        return pa.table(rows)


class Frames:
    """The one series of frames of a source.

    Frames come from `ranges`: PyTorch's ProfilerStep#N, numbered by their starts, or the time from one
    present to the next. Once the program marks a frame itself, as with `gg.frame`, only its marks count.
    """

    def __init__(self, live_since_ns: int | None, marked: bool) -> None:
        self.ranges = HeldRanges()
        self.marked_from_id = 0 if marked else STILL_OPEN  # ranges with this id or a later one are no frames
        self._retired_ns = live_since_ns or 0  # the end of the ranges that have been retired
        self._marks = MarkedFrames(self._retired_ns)
        self._live = live_since_ns is not None
        self._has_guessed = False  # whether work has been given the id 0 before any frame was known
        self._next_id = 0
        self._step_ids: dict[tuple[int, int], int] = {}  # by start and process
        self._last_present: list[pa.Table] = []  # it may lie in a marked frame that has yet to end

    def new_id(self) -> int:
        """The id for a present, whose row is then added to `ranges`."""
        self._next_id = max(self._next_id, self._has_guessed) + 1
        return self._next_id - 1

    def end_at(self, times_ns: Ints | Sequence[int]) -> None:
        """Take marks, each of which ends a frame."""
        if len(times_ns) and self.marked_from_id == STILL_OPEN:
            ranges = self._numbered()
            ids, end_ns = integers(ranges["id"]), integers(ranges["end_ns"])
            first_id = self.marked_from_id = int(ids[end_ns > min(times_ns)].min(initial=self._next_id))
            start_ns = int(end_ns[ids < first_id].max(initial=self._retired_ns))
            self._marks = MarkedFrames(start_ns, first_id)
        self._marks.end_at(times_ns)

    def of(self, launched_ns: Ints, pid: Ints, final: bool) -> pa.Array:
        """The `frame` column, which is null for work outside every frame."""
        ranges = self._numbered()
        found = innermost_of(launched_ns, pid, ranges, integers_of(ranges, "pid"))
        ids = np.append(integers(ranges["id"]), NO_FRAME)[found]
        # Work is stored as it comes, so a live recording without any frames counts on a mark to come.
        if self.marked_from_id != STILL_OPEN or (self._live and not self._next_id):
            in_range = (ids != NO_FRAME) & (ids < self.marked_from_id)
            ids = np.where(in_range, ids, self._marks.of(launched_ns, final))
            self._has_guessed = self.marked_from_id == STILL_OPEN
        return column(ids, ids == NO_FRAME)

    def retire(self, horizon_ns: int) -> pa.Table:
        """Rows of the `frames` table for those that ended before the horizon, which are then forgotten."""
        ranges = self._numbered()
        ended = only(ranges, self.ranges.forget(horizon_ns)).drop_columns(["name", "thread"])
        ended = ended.take(column(np.argsort(integers(ended["id"]))))
        if self.marked_from_id == STILL_OPEN:
            self._retired_ns = int(integers(ended["end_ns"]).max(initial=self._retired_ns))
            return ended
        counts = integers(ended["id"]) < self.marked_from_id
        presents = joined([*self._last_present, only(ended, ~counts)])
        self._last_present = [presents.take(column(np.arange(len(presents))[-1:]))]
        return joined([only(ended, counts), _with_pace(self._marks.retire(horizon_ns), presents)])

    def _numbered(self) -> pa.Table:
        """The ranges that are held, each with its `id`."""
        ranges = self.ranges.rows()
        ids = integers_of(ranges, "id").copy()
        steps = np.flatnonzero(ids < 0)
        start_ns, pid = integers(ranges["start_ns"])[steps], integers_of(ranges, "pid")[steps]
        keys = list(zip(start_ns.tolist(), pid.tolist(), strict=True))
        for key in sorted(set(keys) - self._step_ids.keys()):
            self._step_ids[key], self._next_id = self._next_id, self._next_id + 1
        self._step_ids = {key: self._step_ids[key] for key in keys}
        ids[steps] = [self._step_ids[key] for key in keys]
        return with_columns(ranges, id=column(ids))


def _with_pace(marked: pa.Table, presents: pa.Table) -> pa.Table:
    """The marked frames, with the waits and the sync interval of their present if they hold exactly one."""
    if not len(presents):
        return marked
    order = np.argsort(integers(presents["end_ns"]))
    start_ns, end_ns = (integers(presents[name])[order] for name in ("start_ns", "end_ns"))
    last = np.searchsorted(end_ns, integers(marked["end_ns"]), side="right") - 1
    began_ns = integers(marked["start_ns"])
    alone = (last >= 0) & (start_ns[last] <= began_ns) & (began_ns < end_ns[last])
    chosen, known = column(order[last], ~alone), [name for name in _PACE if name in presents.column_names]
    return with_columns(marked, **{name: presents[name].take(chosen) for name in known})
