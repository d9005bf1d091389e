"""Which rank the others wait for.

The last rank to arrive at a collective waits for nobody, so its kernel is the shortest. Only durations
are compared, since the clocks of different hosts disagree.
"""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from gpugauge.analysis.distributed.end_times import match_ends
from gpugauge.columns.arrays import Ints, Rows, join, take
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import map_rows, rows_of_each
from gpugauge.model.names import short_name
from gpugauge.query.groups import Member

COLLECTIVE_COLUMNS = ("name", "collective_group", "collective_sequence")


def encode_collectives(member: Member, kernels: pa.Table, start: Ints, end: Ints) -> Rows:
    """Labels become checksums, which mean the same in every process."""
    return {
        "group": map_rows(_checksum, kernels["collective_group"]),
        "sequence": integers(kernels["collective_sequence"]),
        "name": map_rows(lambda name: _checksum(name and short_name(name)), kernels["name"]),
        **_times(member, start, end),
    }


def encode_host_collectives(member: Member, size_bytes: Ints, start: Ints, end: Ints) -> Rows:
    """These have no name and no number, so they are matched by size and by when they end."""
    unknown = np.full(len(end), -1)
    return {"group": unknown, "sequence": unknown, "name": size_bytes, **_times(member, start, end)}


def _times(member: Member, start: Ints, end: Ints) -> Rows:
    clock = member.source.clock
    origin_ns = (clock.origin_unix_ns if clock else None) or 0
    return {"end": end - member.shift_ns + origin_ns, "duration": end - start}


def _checksum(text: str | None) -> int:
    return zlib.crc32((text or "").encode()) >> 1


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
        own, theirs = match_ends(rows, reference)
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
