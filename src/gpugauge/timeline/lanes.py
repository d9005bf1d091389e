"""Lanes that keep overlapping slices of one track apart. Slices come a batch at a time, sorted by start."""

from typing import NamedTuple

import numpy as np

from gpugauge.columns.arrays import Bools, Ints


class Lanes:
    """Gives each slice a lane on which it overlaps no other. Nested slices get their depth.

    A batch that starts before an earlier one has ended costs more lanes, and is still placed rightly.
    """

    def __init__(self) -> None:
        self._free_at = np.zeros(0, np.int64)

    def place(self, start: Ints, end: Ints) -> Ints:
        if not len(start):
            return start
        # What earlier batches left on each lane stands in as a slice that began just before this batch.
        held = len(self._free_at)
        end = np.r_[np.maximum(self._free_at, start[0]), _with_length(start, end)]
        lane = _lanes(np.r_[np.full(held, start[0] - 1), start], end)
        self._free_at = np.full(lane.max() + 1, start[0])
        np.maximum.at(self._free_at, lane, end)
        return lane[held:]


class Nesting:
    """Picks the slices that a viewer can draw as a stack: any two of them nest, or do not overlap."""

    def __init__(self) -> None:
        self._open_ends = np.zeros(0, np.int64)
        self._last_start = int(np.iinfo(np.int64).min)

    def accept(self, start: Ints, end: Ints) -> Bools:
        """Whether each slice fits into the stack. Of slices that start together, give the longer first."""
        if not len(start):
            return np.zeros(0, np.bool_)
        end = _with_length(start, end)
        sweep = _sweep(start, end)
        fits = np.empty(len(start), np.bool_)
        fits[sweep.opens] = end[sweep.opens] == end[sweep.closes]
        fits &= start >= self._last_start
        fits &= np.searchsorted(self._open_ends, start, "right") == np.searchsorted(self._open_ends, end)
        self._last_start = max(self._last_start, int(start[-1]))
        ends = np.r_[self._open_ends, end[fits]]
        self._open_ends = np.sort(ends[ends > self._last_start])
        return fits


class _Sweep(NamedTuple):
    """On a stack, the start of slice `opens[k]` is undone by the end of slice `closes[k]`."""

    depth: Ints  # how many slices are open as each begins
    opens: Ints  # in order of depth, then of time
    closes: Ints


def _sweep(start: Ints, end: Ints) -> _Sweep:
    rank = np.arange(len(start))
    # Of slices that end together, the latest to start ends first.
    by_end = rank[-1] - np.argsort(end[::-1], kind="stable")
    depth = rank - np.searchsorted(end[by_end], start, "right")
    depth_after_end = np.searchsorted(start, end[by_end]) - rank - 1
    return _Sweep(depth, np.argsort(depth, kind="stable"), by_end[np.argsort(depth_after_end, kind="stable")])


def _lanes(start: Ints, end: Ints) -> Ints:
    """The lane of each slice: the one that was freed last, or lane 0 if no other slice is open."""
    if (start[1:] >= end[:-1]).all():
        return np.zeros(len(start), np.int64)
    depth, opens, closes = _sweep(start, end)
    burst = np.cumsum(depth == 0)
    taker, giver = opens[1:], closes[:-1]
    reuses = (depth[taker] == depth[opens[:-1]]) & (burst[taker] == burst[giver])
    first_user = np.arange(len(start))
    first_user[taker[reuses]] = giver[reuses]
    while ((earlier := first_user[first_user]) != first_user).any():
        first_user = earlier
    return depth[first_user]


def _with_length(start: Ints, end: Ints) -> Ints:
    # An instant needs room too, or it would close before it opens.
    return np.maximum(end, start + 1)
