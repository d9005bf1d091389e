"""Unions, gaps and intersections of half-open intervals. Busy time is a union, never a sum."""

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Codes, in_order, sums


def merge(start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The union, as sorted intervals that neither overlap nor touch."""
    if len(start) == 0:
        return start, end
    if (start[1:] < start[:-1]).any():
        order = np.argsort(start, kind="stable")
        start, end = start[order], end[order]
    reach = np.maximum.accumulate(end)
    breaks = start[1:] > reach[:-1]
    return start[np.concatenate(([True], breaks))], reach[np.concatenate((breaks, [True]))]


def busy(start: Ints, end: Ints) -> int:
    """The length of the union."""
    if (start[1:] < end[:-1]).any():
        start, end = merge(start, end)
    return int((end - start).sum())


def extent_by_group(group: Ints, start: Ints, end: Ints, groups: int) -> tuple[Ints, Ints]:
    """First start and last end for each group from 0 to `groups`; both 0 for an empty one."""
    first = np.full(groups, np.iinfo(np.int64).max)
    last = np.full(groups, np.iinfo(np.int64).min)
    np.minimum.at(first, group, start)
    np.maximum.at(last, group, end)
    empty = first > last
    first[empty] = last[empty] = 0
    return first, last


def busy_by_group(group: Ints, start: Ints, end: Ints, groups: int) -> Ints:
    """The length of the union for each group from 0 to `groups`."""
    first, last = extent_by_group(group, start, end, groups)
    # Laying the groups end to end on one axis lets one merge serve them all.
    room = last - first + 1
    base = np.cumsum(room) - room
    shift = (base - first)[group]
    start, end = merge(start + shift, end + shift)
    total = np.zeros(groups, np.int64)
    np.add.at(total, np.searchsorted(base, start, side="right") - 1, end - start)
    return total


def unions(codes: Codes, start: Ints, end: Ints) -> Ints:
    """The busy time of each code. It is quickest for rows that are sorted by start."""
    if len(codes) and not codes.any():
        return np.array([busy(start, end)])
    if (start[1:] >= end[:-1]).all():
        return sums(codes, end - start)
    order = in_order(codes)
    return busy_by_group(codes[order].astype(np.int64), start[order], end[order], int(codes.max()) + 1)


class IntervalSet:
    """The union of some intervals, with running totals so that overlaps with it are quick to find."""

    def __init__(self, start: Ints, end: Ints) -> None:
        self.start, self.end = merge(start, end)
        self._before = np.append(0, np.cumsum(self.end - self.start))

    @property
    def length(self) -> int:
        return int(self._before[-1])

    def until(self, at: Ints) -> Ints:
        """How much of the set lies before each moment."""
        if not len(self.start):
            return np.zeros_like(at)
        last = np.searchsorted(self.start[1:], at, side="right")
        start = self.start[last]
        covered: Ints = self._before[last] + np.clip(at, start, self.end[last]) - start
        return covered

    def within(self, start: Ints, end: Ints) -> Ints:
        """How much of the set lies in each of these intervals."""
        return self.until(end) - self.until(start)

    def between(self, start: int, end: int) -> int:
        return int(self.within(np.array([start]), np.array([end]))[0])

    def cut(self, start: int, end: int) -> "IntervalSet":
        """The part between two moments."""
        return IntervalSet(np.clip(self.start, start, end), np.clip(self.end, start, end))

    def without(self, other: "IntervalSet") -> "IntervalSet":
        """The part that `other` does not cover."""
        edges = np.unique(np.concatenate([self.start, self.end, other.start, other.end]))
        start, end = edges[:-1], edges[1:]
        kept = (self.within(start, end) > 0) & (other.within(start, end) == 0)
        return IntervalSet(start[kept], end[kept])


def running_starts(queue: Ints, queued_ns: Ints, end_ns: Ints) -> Ints:
    """When each job began to run, given that a queue runs one at a time, in the order that they end.

    Schedulers log when a job is handed over, often while its predecessor still runs. It starts at the
    later of that time and the previous end on its queue.
    """
    order = np.lexsort((queued_ns, end_ns, queue))
    start, end = queued_ns[order], end_ns[order]
    follows = queue[order][1:] == queue[order][:-1]
    start[1:] = np.where(follows, np.maximum(start[1:], end[:-1]), start[1:])
    result = np.empty_like(start)
    result[order] = np.minimum(start, end)
    return result
