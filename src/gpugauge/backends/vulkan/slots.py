"""Lends timestamp slots to marks, and takes them back once their command buffers cannot run again."""

import numpy as np

from gpugauge.columns.arrays import Bools, Ints

_NOBODY = -2
_EARLIER = -1  # a mark of an earlier recording
_STALE_FRAMES = 16  # more than programs keep in flight


class Slots:
    """A mark keeps its slot for as long as its command buffer may run again.

    Vulkan does not tell when that ends. But the marks of one recording run together, so when a command
    buffer runs newer marks without its older ones, it has been recorded anew and the older slots are free.

    To take a slot, any thread pops it from `free` and fills in `buffers`, then `marks`.
    """

    def __init__(self, count: int) -> None:
        self.free = list(range(count - 1, -1, -1))  # lowest first, so that few are ever in use
        self.buffers = np.zeros(count, np.uint64)
        self.marks = np.full(count, _NOBODY, np.int64)
        self._idle_frames = np.zeros(count, np.int64)

    def count_used(self) -> int:
        """How many slots, counted from the first, include all that were ever used."""
        used = np.flatnonzero(self.buffers != 0)  # a slot keeps its last command buffer when it is freed
        return int(used[-1]) + 1 if len(used) else 0

    def forget_marks(self) -> None:
        """Keep the slots taken, but do not report their marks any more."""
        self.marks[self.marks != _NOBODY] = _EARLIER

    def note_written(self, written: Bools) -> tuple[Ints, Ints]:
        """Takes a flag for each slot: whether it was written in one frame. Frees those that are finished.

        Gives the written slots and their marks, in the order of the marks.
        """
        marks = self.marks[: len(written)].copy()
        ran, idle = (np.flatnonzero(which & (marks != _NOBODY)) for which in (written, ~written))
        ran = ran[np.argsort(marks[ran])]
        self._idle_frames[ran] = 0
        self._idle_frames[idle] += 1
        if len(ran):
            self._free_superseded(ran[::-1], idle)
        if len(self.free) < len(self.marks) // 4:
            self._free_stalest()
        reported = ran[marks[ran] != _EARLIER]
        return reported, marks[reported]

    def _free_superseded(self, newest_first: Ints, idle: Ints) -> None:
        buffers, first = np.unique(self.buffers[newest_first], return_index=True)
        newest_marks = self.marks[newest_first[first]]
        at = np.searchsorted(buffers, self.buffers[idle]).clip(max=len(buffers) - 1)
        self._free(idle[(buffers[at] == self.buffers[idle]) & (self.marks[idle] < newest_marks[at])])

    def _free_stalest(self) -> None:
        """Frees the slots that have not run for longest, for programs that never use a handle twice."""
        stale = np.flatnonzero(self._idle_frames > _STALE_FRAMES)
        self._free(stale[np.argsort(-self._idle_frames[stale])[: len(self.marks) // 4]])

    def _free(self, slots: Ints) -> None:
        self.marks[slots], self._idle_frames[slots] = _NOBODY, 0
        self.free.extend(slots.tolist())
