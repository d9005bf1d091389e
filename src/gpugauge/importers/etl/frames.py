"""Frames: each runs from one present of a stream to the next."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrow import UNKNOWN, labels, nullable
from gpugauge.importers.etl.frame_work import FrameWork
from gpugauge.importers.etl.presents import STREAM, stream_name
from gpugauge.importers.etl.rows import Events, concatenate, distinct, pick, previous_in_group
from gpugauge.importers.etl.spool import Spool

# DXGI's intervals are 0 to 4. The kernel's 5 means at once, with tearing allowed.
_TEARING_INTERVAL = 5


class Frames:
    """Frames wait in the spool until their packets have been timed. A frame's id is its present's number."""

    def __init__(self, spool: Spool, covered_ns: tuple[int, int]) -> None:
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
        self._spool.add("frames", presents.having(id=ids, start=np.where(is_whole, start, UNKNOWN)))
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
            "cpu_busy_ns": pa.array(frames.called - frames.start, mask=~is_in_turn),
            "cpu_wait_ns": pa.array(frames.time - frames.called, mask=~was_called),
            "display_ns": nullable(frames.shown),
            "displayed_for_ns": nullable(frames.shown_for),
            "dropped": pa.array(frames.dropped == 1, mask=frames.dropped == UNKNOWN),
            "sync_interval": pa.array(
                (frames.interval % _TEARING_INTERVAL).astype(np.int32), mask=~has_interval
            ),
        }
    )
