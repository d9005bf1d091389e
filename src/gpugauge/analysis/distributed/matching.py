"""Matches collectives between ranks, by their numbers or else by when they end, to see who came last.

The last rank to arrive at a collective waits for nobody, so its kernel is the shortest. Only durations are
compared, since the clocks of different hosts disagree.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from gpugauge.columns.arrays import Floats, Ints, Rows, join, take
from gpugauge.columns.codes import rows_of_each

# A collective ends on all ranks within this, and well within the time to the next one.
_SAME_END_NS = 1_000_000
# An all-to-all ends at different times on different ranks, so real jobs can leave many without a partner.
_LEAST_MATCHED = 0.25
_LARGEST_CHANCE = 0.001
# Offsets are tried between a few of one rank's rows and the other's rows within this many places.
_ANCHORS, _PLACES = 6, 48


class _Arrivals:
    """For each collective of a fixed list: how many ranks took part, for how long, and who was last."""

    def __init__(self) -> None:
        self.rows: Rows = {
            name: np.zeros(0, np.int64) for name in ("key", "ranks", "total", "shortest", "last")
        }

    def add(self, rank: int, keys: Ints, duration: Ints) -> None:
        """Kernels with the same key, as of a collective in several parts, count as one."""
        keys, part_of = np.unique(keys, return_inverse=True)
        duration = np.bincount(part_of, duration).astype(np.int64)
        known = np.isin(keys, self.rows["key"], assume_unique=True)
        if not known.all():
            zeros = np.zeros(np.count_nonzero(~known), np.int64)
            new = {"key": keys[~known], "ranks": zeros, "total": zeros, "last": zeros}
            rows = join([self.rows, new | {"shortest": zeros + np.iinfo(np.int64).max}])
            self.rows = take(rows, np.argsort(rows["key"], kind="stable"))
        at = np.searchsorted(self.rows["key"], keys)
        self.rows["ranks"][at] += 1
        self.rows["total"][at] += duration
        later = duration < self.rows["shortest"][at]
        self.rows["shortest"][at[later]], self.rows["last"][at[later]] = duration[later], rank


@dataclass(frozen=True)
class Lateness:
    """For each rank that could be compared: how often it was last, and how long the others waited for it."""

    matched_by: Literal["sequence", "end time"] | None = None
    collectives: int = 0
    compared: frozenset[int] = frozenset()
    arrived_last: Counter[int] = field(default_factory=Counter)
    kept_waiting_ns: Counter[int] = field(default_factory=Counter)


class Collectives:
    """Takes one rank after another, and keeps only a few figures for each collective."""

    def __init__(self) -> None:
        self._by_sequence: dict[int, _Arrivals] = {}
        self._members: dict[int, set[int]] = {}
        self._by_end = _Arrivals()
        self._reference: tuple[int, Rows] | None = None
        self._matched_by_end: set[int] = set()
        self.ranks: set[int] = set()

    def add(self, rank: int, rows: Rows) -> Ints:
        """Gives each row a key that is the same on all ranks of its collective.

        Keys by sequence count up from 0, and keys by end time down from -2. A row without a match gets -1.
        """
        keys = np.where(rows["sequence"] >= 0, (rows["group"].astype(np.int64) << 32) + rows["sequence"], -1)
        if rank in self.ranks or not len(keys):
            return np.full_like(keys, -1)
        self.ranks.add(rank)
        numbered = take(rows, rows["sequence"] >= 0)
        groups, codes = np.unique(numbered["group"], return_inverse=True)
        for code, own in rows_of_each(codes):
            arrivals = self._by_sequence.setdefault(int(groups[code]), _Arrivals())
            arrivals.add(rank, numbered["sequence"][own], numbered["duration"][own])
            self._members.setdefault(int(groups[code]), set()).add(rank)
        if not len(groups):
            by_end = np.argsort(rows["end"], kind="stable")
            own, theirs = self._add_by_end(rank, take(rows, by_end))
            keys[by_end[own]] = -2 - theirs
        return keys

    def lateness(self) -> Lateness:
        shared = [ranks for ranks in self._members.values() if len(ranks) > 1]
        if shared:
            rows = join([arrivals.rows for arrivals in self._by_sequence.values()])
            return _lateness("sequence", rows, set().union(*shared))
        return _lateness("end time", self._by_end.rows, self._matched_by_end)

    def _add_by_end(self, rank: int, rows: Rows) -> tuple[Ints, Ints]:
        """The rows that were matched, and their partners among those of the first rank."""
        if self._reference is None:
            self._reference = rank, rows
            every = np.arange(len(rows["end"]))
            self._by_end.add(rank, every, rows["duration"])
            return every, every
        first_rank, reference = self._reference
        own, theirs = _match_ends(rows, reference)
        if len(own):
            self._by_end.add(rank, theirs, rows["duration"][own])
            self._matched_by_end |= {rank, first_rank}
        return own, theirs


def _lateness(matched_by: Literal["sequence", "end time"], rows: Rows, compared: set[int]) -> Lateness:
    rows = take(rows, rows["ranks"] > 1)
    if not len(rows["key"]):
        return Lateness()
    waited_ns = (rows["total"] - rows["shortest"]) // (rows["ranks"] - 1) - rows["shortest"]
    ranks, codes = np.unique(rows["last"][waited_ns > 0], return_inverse=True)
    counts, totals = np.bincount(codes), np.bincount(codes, waited_ns[waited_ns > 0]).astype(np.int64)
    return Lateness(
        matched_by,
        len(waited_ns),
        frozenset(compared),
        Counter(dict(zip(ranks.tolist(), counts.tolist(), strict=True))),
        Counter(dict(zip(ranks.tolist(), totals.tolist(), strict=True))),
    )


def _match_ends(rows: Rows, reference: Rows) -> tuple[Ints, Ints]:
    """Pairs two ranks' rows, sorted by end. Gives their indices, or none if chance could explain them."""
    end, theirs = rows["end"], reference["end"]
    spacing_ns = max(1, int(np.median(np.diff(theirs)))) if len(theirs) > 1 else 1000 * _SAME_END_NS
    tolerance_ns = max(1, min(_SAME_END_NS, spacing_ns // 10))
    offset_ns = _clock_offset(end, theirs, tolerance_ns)
    nearest = _nearest(theirs, end + offset_ns)
    error_ns = np.abs(theirs[nearest] - end - offset_ns)
    own = np.flatnonzero((error_ns <= tolerance_ns) & (reference["name"][nearest] == rows["name"]))
    own = own[np.unique(nearest[own], return_index=True)[1]]
    if len(own) < _LEAST_MATCHED * min(len(end), len(theirs)):
        return own[:0], own[:0]
    # An offset that was searched for matches one pair by construction, and is the best of many.
    free, tried = (1, min(len(end), _ANCHORS) * min(len(theirs), 2 * _PLACES)) if offset_ns else (0, 1)
    closeness = (2 * int(error_ns[own].max()) + 1) / spacing_ns
    if _log_chance(len(own) - free, len(end) - free, closeness) > math.log(_LARGEST_CHANCE / tried):
        return own[:0], own[:0]
    return own, nearest[own]


def _log_chance(hits: int, tries: int, each: float) -> float:
    """The log of an upper bound on the chance of `hits` in `tries`, each of which hits with chance `each`."""
    ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(tries - hits + 1)
    return ways + hits * math.log(each)


def _clock_offset(end: Ints, theirs: Ints, tolerance_ns: int) -> int:
    """The shift under which most ends coincide, tried among those that pair rows of about the same place."""
    # Both ends of the list are in the sample, since only they tell a steady loop from itself a step later.
    sample = np.unique(np.concatenate((end[:16], end[:: -(-len(end) // 96)], end[-16:])))

    def fit(offsets: Ints) -> Floats:
        shifted = sample + offsets[:, None]
        error = np.abs(theirs[_nearest(theirs, shifted)] - shifted) / tolerance_ns
        scores: Floats = np.where(error <= 1, 1 - error / 2, 0).mean(axis=1)
        return scores

    offsets = np.array([0, theirs[0] - end[0], theirs[-1] - end[-1]])
    as_stated, *lined_up = fit(offsets)
    if max(as_stated, *lined_up) < 0.9:
        anchors = np.linspace(0, len(end) - 1, _ANCHORS).astype(np.int64)
        partners = (anchors * len(theirs) // len(end))[:, None] + np.arange(-_PLACES, _PLACES)
        more = theirs[np.clip(partners, 0, len(theirs) - 1)] - end[anchors, None]
        offsets = np.unique(np.append(offsets, more))
    scores = fit(offsets)
    best = int(offsets[np.lexsort((np.abs(offsets), -scores))[0]])
    # Clocks that agree need no offset, and that they do is evidence in itself.
    return 0 if abs(best) <= tolerance_ns and as_stated >= scores.max() / 2 else best


def _nearest(ordered: Ints, values: Ints) -> Ints:
    after = np.searchsorted(ordered[:-1], values)
    before = np.maximum(after - 1, 0)
    return np.where(values - ordered[before] <= ordered[after] - values, before, after)
