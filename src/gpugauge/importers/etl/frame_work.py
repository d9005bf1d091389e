"""Which frame each packet belongs to, and how long each frame kept the GPU busy."""

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.packets import CARRIED_ROWS
from gpugauge.importers.etl.rows import Events, concatenate, first_known, group_starts, pick
from gpugauge.timeline.intervals import busy_by_group


class FrameWork:
    """A packet belongs to the first frame of its process that it was submitted before the end of."""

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
        # Packets on two engines may overlap across slices, so recent ones join the union and are taken off.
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
        order = np.argsort(packets.pid, kind="stable")
        for own in np.split(order, np.flatnonzero(group_starts(packets.pid[order])))[1:]:
            pid = packets.pid[own[0]]
            low, high = np.searchsorted(self._pids, pid), np.searchsorted(self._pids, pid, "right")
            place = low + np.searchsorted(self._cuts[low:high], submitted[own])
            frame[own] = pick(self._by_process, np.where(place < high, place, -1), -1)
        return frame

    def _add_busy(self, packets: Events, sign: int) -> None:
        frames, group = np.unique(packets.frame, return_inverse=True)
        self._busy_ns[frames] += sign * busy_by_group(group, packets.start, packets.end, len(frames))
