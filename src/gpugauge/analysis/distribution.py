"""Quantiles of durations for many codes at once, in memory that does not grow with the rows."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Codes, Totals
from gpugauge.model.tables import FOREVER

# Each distinct value is counted, until there are this many. From then on they are rounded to 0.05%.
EXACT_VALUES = 1 << 19
_DROPPED_BITS = 13
# A key is a code and a value, 32 bits each. From here on, about a second, the value is a float32's bits.
_LARGEST_EXACT_NS = 1 << 30


class Quantiles(Struct, frozen=True):
    count: int
    mean_ns: float
    min_ns: int
    median_ns: int
    p95_ns: int
    p99_ns: int
    max_ns: int


class Distribution:
    def __init__(self) -> None:
        self._count, self._sum = Totals(), Totals()
        self._min, self._max = Totals(np.minimum, FOREVER), Totals(np.maximum)
        self._runs: list[tuple[Ints, Ints]] = []  # keys, and how often each was seen
        self._rounded = False

    def add(self, codes: Codes, values_ns: Ints) -> None:
        """The values must not be negative."""
        self._count.add(np.bincount(codes))
        for totals in (self._sum, self._min, self._max):
            totals.add_rows(codes, values_ns)
        keys = _keys(codes, _round(values_ns) if self._rounded else values_ns)
        self._add_run(*np.unique(keys, return_counts=True))

    def merge(self, other: "Distribution", own_codes: Ints) -> None:
        """Take in another, whose code i is `own_codes[i]` here."""
        for name in ("_count", "_sum", "_min", "_max"):
            getattr(self, name).add_rows(own_codes, getattr(other, name).array(len(own_codes)))
        self._rounded |= other._rounded
        for keys, counts in other._runs:
            self._add_run(_keys(own_codes[keys >> 32], _values(keys)), counts)

    def quantiles(self, size: int) -> list[Quantiles | None]:
        """For each code below `size`, or None for one without values."""
        rows = zip(*(column.tolist() for column in self.columns(size)), strict=True)
        return [Quantiles(*row) if row[0] else None for row in rows]

    def columns(self, size: int) -> list[NDArray[Any]]:
        """The fields of `Quantiles` for each code below `size`. They are interpolated as numpy's are."""
        count = self._count.array(size)
        if not count.any():
            return [count] * len(Quantiles.__struct_fields__)
        self._compact()
        keys, counts = self._runs[0]
        reached, values = np.cumsum(counts), _values(keys)
        place = (np.cumsum(count) - count)[:, None] + np.outer(count - 1, (0.5, 0.95, 0.99))
        below, above = (
            values[np.searchsorted(reached[:-1], rank.astype(np.int64), side="right")]
            for rank in (np.floor(place), np.ceil(place))
        )
        low, high = self._min.array(size), self._max.array(size)
        found = np.clip(np.rint(below + (above - below) * (place % 1)), low[:, None], high[:, None])
        return [count, self._sum.array(size) / np.maximum(count, 1), low, *found.astype(np.int64).T, high]

    def _add_run(self, keys: Ints, counts: Ints) -> None:
        if len(keys):
            self._runs.append((keys, counts))
        if sum(len(keys) for keys, _ in self._runs[1:]) > (len(self._runs[0][0]) if self._runs else 0):
            self._compact()

    def _compact(self) -> None:
        keys, counts = _count_keys(*map(np.concatenate, zip(*self._runs, strict=True)))
        self._rounded |= len(keys) > EXACT_VALUES
        if self._rounded:
            keys, counts = _count_keys(_keys(keys >> 32, _round(_values(keys))), counts)
        self._runs = [(keys, counts)]


def quantiles_of(values_ns: Ints) -> Quantiles | None:
    distribution = Distribution()
    for chunk in np.array_split(values_ns, len(values_ns) // EXACT_VALUES + 1):
        distribution.add(np.zeros(len(chunk), np.int64), chunk)
    return distribution.quantiles(1)[0]


def _keys(codes: Codes, values: Ints) -> Ints:
    if values.max(initial=0) >= _LARGEST_EXACT_NS:
        bits = np.minimum(values, FOREVER).astype(np.float32).view(np.int32)
        values = np.where(values < _LARGEST_EXACT_NS, values, bits)
    return codes.astype(np.int64) << 32 | values


def _values(keys: Ints) -> Ints:
    packed = keys.astype(np.int32)
    return np.where(packed < _LARGEST_EXACT_NS, packed, packed.view(np.float32).astype(np.int64))


def _round(values: Ints) -> Ints:
    bits = values.astype(np.float32).view(np.int32)
    rounded = (bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
    return rounded.view(np.float32).astype(np.int64)


def _count_keys(keys: Ints, counts: Ints) -> tuple[Ints, Ints]:
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return keys[firsts], np.add.reduceat(counts[order], firsts)
