"""Quantiles of durations for many codes at once, in memory that does not grow with the rows."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Codes, PairTotals, Totals
from gpugauge.model.tables import FOREVER

# Each distinct value is counted, until there are this many. From then on they are rounded to 0.05%.
EXACT_VALUES = 1 << 19
_DROPPED_BITS = 13
# A value is counted under 31 bits. From here on, about a second, those are the bits of a float32.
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
    """The count, mean, extremes and quantiles of the values of each code."""

    def __init__(self) -> None:
        self._count, self._sum = Totals(), Totals()
        self._min, self._max = Totals(np.minimum, FOREVER), Totals(np.maximum)
        self._seen = PairTotals()  # how often each code had each value
        self._rounded = False

    def add(self, codes: Codes, values_ns: Ints) -> None:
        """Count each value, which must not be negative, under its code."""
        self._count.add(np.bincount(codes))
        for totals in (self._sum, self._min, self._max):
            totals.add_rows(codes, values_ns)
        self._see(codes, values_ns)

    def merge(self, other: "Distribution", own_codes: Ints) -> None:
        """Take in another, whose code i is `own_codes[i]` here."""
        for name in ("_count", "_sum", "_min", "_max"):
            getattr(self, name).add_rows(own_codes, getattr(other, name).array(len(own_codes)))
        codes, packed, counts = other._seen.columns()
        self._see(own_codes[codes], _unpack(packed), counts)
        self._round_if(other._rounded)

    def quantiles(self, size: int) -> list[Quantiles | None]:
        """For each code below `size`, or None for one without values."""
        rows = zip(*(column.tolist() for column in self.columns(size)), strict=True)
        return [Quantiles(*row) if row[0] else None for row in rows]

    def columns(self, size: int) -> list[NDArray[Any]]:
        """The fields of `Quantiles` for each code below `size`. They are interpolated as numpy's are."""
        count = self._count.array(size)
        if not count.any():
            return [count] * len(Quantiles.__struct_fields__)
        self._round_if(len(self._seen.columns()[0]) > EXACT_VALUES)
        _, packed, counts = self._seen.columns()
        reached = np.cumsum(counts)
        place = (np.cumsum(count) - count)[:, None] + np.outer(count - 1, (0.5, 0.95, 0.99))
        below, above = (
            _unpack(packed[np.searchsorted(reached[:-1], rank.astype(np.int64), side="right")])
            for rank in (np.floor(place), np.ceil(place))
        )
        low, high = self._min.array(size), self._max.array(size)
        found = np.clip(np.rint(below + (above - below) * (place % 1)), low[:, None], high[:, None])
        return [count, self._sum.array(size) / np.maximum(count, 1), low, *found.astype(np.int64).T, high]

    def _see(self, codes: Codes, values_ns: Ints, counts: Ints | None = None) -> None:
        self._seen.add(codes, _pack(_round(values_ns) if self._rounded else values_ns), counts)
        self._round_if(len(self._seen) > EXACT_VALUES)

    def _round_if(self, too_many: bool) -> None:
        if too_many and not self._rounded:
            codes, packed, counts = self._seen.columns()
            self._seen, self._rounded = PairTotals(), True
            self._see(codes, _unpack(packed), counts)


def quantiles_of(values_ns: Ints) -> Quantiles | None:
    distribution = Distribution()
    for chunk in np.array_split(values_ns, len(values_ns) // EXACT_VALUES + 1):
        distribution.add(np.zeros(len(chunk), np.int64), chunk)
    return distribution.quantiles(1)[0]


def _pack(values: Ints) -> Ints:
    if values.max(initial=0) < _LARGEST_EXACT_NS:
        return values
    bits = np.minimum(values, FOREVER).astype(np.float32).view(np.int32)
    return np.where(values < _LARGEST_EXACT_NS, values, bits)


def _unpack(packed: Ints) -> Ints:
    large = packed.astype(np.int32).view(np.float32).astype(np.int64)
    return np.where(packed < _LARGEST_EXACT_NS, packed, large)


def _round(values: Ints) -> Ints:
    bits = values.astype(np.float32).view(np.int32)
    rounded = (bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
    return rounded.view(np.float32).astype(np.int64)
