"""Frames, which each run from one present of a stream to the next, and the packets that belong to them."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, column, labels, nullable
from gpugauge.columns.codes import rows_by_key
from gpugauge.importers.etl.packets import CARRIED_ROWS
from gpugauge.importers.etl.presents import STREAM, stream_name
from gpugauge.importers.etl.rows import (
    Events,
    concatenate,
    distinct,
    first_known,
    pick,
    previous_in_group,
)
from gpugauge.importers.etl.scan import EventSpool
from gpugauge.timeline.intervals import busy_by_group

# DXGI's intervals are 0 to 4. The kernel's 5 means at once, with tearing allowed.
_TEARING_INTERVAL = 5


class FrameWork:
    """Each frame's GPU time. A packet is in the first frame of its process to end after it was queued."""

    def __init__(self, cuts: Events) -> None:
        self._by_process = np.lexsort((cuts.cut, cuts.pid))
        self._pids, self._cuts = cuts.pid[self._by_process], cuts.cut[self._by_process]
        self._busy_ns = np.zeros(len(cuts), np.int64)
        self._is_timed = np.ones(len(cuts), np.bool_)
        self._has_work = False
        self._recent = Events.empty("frame", "start", "end")

    def add(self, ran: Events) -> Ints:
        """Count packets towards their frames, and give the frame of each, or -1."""
        self._has_work = True
        frame = self._frames_of(ran)
        both = concatenate([self._recent, ran.only("start", "end").having(frame=frame)[frame >= 0]])
        # New packets may overlap those of the last slice. So add the union of both, less that of the old.
        self._add_busy(both, 1)
        self._add_busy(self._recent, -1)
        self._recent = both[np.argsort(both.end, kind="stable")[-CARRIED_ROWS:]]
        return frame

    def add_untimed(self, packets: Events) -> None:
        frame = self._frames_of(packets)
        self._is_timed[frame[frame >= 0]] = False

    def busy_ns(self, frames: Ints) -> Ints:
        """UNKNOWN for a frame with a packet that could not be timed, and for a trace without packets."""
        return np.where(self._is_timed[frames] & self._has_work, self._busy_ns[frames], UNKNOWN)

    def _frames_of(self, packets: Events) -> Ints:
        frame = np.full(len(packets), -1)
        submitted = first_known(packets.submitted, packets.time)
        for pid, own in rows_by_key(packets.pid).items():
            low, high = np.searchsorted(self._pids, pid), np.searchsorted(self._pids, pid, "right")
            place = low + np.searchsorted(self._cuts[low:high], submitted[own])
            frame[own] = pick(self._by_process, np.where(place < high, place, -1), -1)
        return frame

    def _add_busy(self, packets: Events, sign: int) -> None:
        frames, group = np.unique(packets.frame, return_inverse=True)
        self._busy_ns[frames] += sign * busy_by_group(group, packets.start, packets.end, len(frames))


class Frames:
    """Turns presents into frames, which wait in the spool until their packets have been timed."""

    def __init__(self, spool: EventSpool, covered_ns: tuple[int, int]) -> None:
        self.count = 0
        self._spool, self._covered_ns = spool, covered_ns
        self._last_of_streams = Events.empty("time", *STREAM)
        self._cuts = [Events.empty("pid", "cut")]

    def add(self, presents: Events) -> None:
        """Take the next presents in time."""
        known = concatenate([self._last_of_streams, presents])
        lasts, stream = distinct(*(known.columns[name] for name in STREAM))
        start = pick(known.time, previous_in_group(stream))[len(self._last_of_streams) :]
        self._last_of_streams = known[lasts]
        # Where events may be missing, a missing present would look like a stutter.
        is_whole = (start >= self._covered_ns[0]) & (presents.time <= self._covered_ns[1])
        ids = self.count + np.arange(len(presents))
        self._spool.add_events("frames", presents.having(id=ids, start=np.where(is_whole, start, UNKNOWN)))
        self._cuts.append(presents.only("pid", "cut"))
        self.count += len(presents)

    def take_cuts(self) -> Events:
        """For each frame in turn, its `pid` and the `cut` up to which submissions belong to it."""
        cuts, self._cuts = self._cuts, []
        return concatenate(cuts)

    def tables(self, work: FrameWork) -> Iterator[pa.Table]:
        for piece in self._spool.slices(["frames"]) if self.count else ():
            frames = piece.events["frames"]
            yield _table(
                frames.having(busy=np.where(frames.start != UNKNOWN, work.busy_ns(frames.id), UNKNOWN))
            )


def _streams(frames: Events) -> pa.DictionaryArray:
    examples, codes = distinct(frames.stream_kind, frames.stream)
    pairs = zip(frames.stream_kind[examples].tolist(), frames.stream[examples].tolist(), strict=True)
    return labels(codes, [stream_name(kind, value) for kind, value in pairs])


def _table(frames: Events) -> pa.Table:
    was_called = frames.called != UNKNOWN
    # Two threads can present to one swap chain at once; then neither has a time of its own on the CPU.
    is_in_turn = was_called & (frames.start != UNKNOWN) & (frames.called >= frames.start)
    has_interval = (frames.interval >= 0) & (frames.interval <= _TEARING_INTERVAL)
    return pa.table(
        {
            "id": frames.id,
            "pid": frames.pid,
            "stream": _streams(frames),
            "start_ns": nullable(frames.start),
            "end_ns": frames.time,
            "gpu_busy_ns": nullable(frames.busy),
            "cpu_busy_ns": column(frames.called - frames.start, ~is_in_turn),
            "cpu_wait_ns": column(frames.time - frames.called, ~was_called),
            "display_ns": nullable(frames.shown),
            "displayed_for_ns": nullable(frames.shown_for),
            "dropped": column(frames.dropped == 1, frames.dropped == UNKNOWN),
            "sync_interval": column(frames.interval % _TEARING_INTERVAL, ~has_interval),
        }
    )
