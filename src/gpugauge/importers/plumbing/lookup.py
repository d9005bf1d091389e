"""Joins by an integer key, for formats whose rows refer to one another by id."""

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, column, integers, labels_from


class Lookup:
    """A table's rows by their key. A key that is null or not there gives null."""

    def __init__(self, rows: pa.Table, key: str = "id") -> None:
        self._keys = integers(rows[key])
        if (self._keys[1:] < self._keys[:-1]).any():
            order = np.argsort(self._keys, kind="stable")
            rows, self._keys = rows.take(order), self._keys[order]
        self.rows = rows

    def has_repeats(self) -> bool:
        return bool((self._keys[1:] == self._keys[:-1]).any())

    def places(self, keys: pa.Array | pa.ChunkedArray) -> Ints:
        """The row of each key, or -1."""
        wanted, last = integers(keys, UNKNOWN), len(self._keys) - 1
        if last < 0:
            return np.full(len(wanted), -1)
        dense = int(self._keys[-1]) - int(self._keys[0]) == last
        if dense and len(wanted) and self._keys[0] <= wanted.min() and wanted.max() <= self._keys[-1]:
            within: Ints = wanted - self._keys[0]
            return within
        place = (wanted - self._keys[0] if dense else np.searchsorted(self._keys, wanted)).clip(0, last)
        return np.where(self._keys[place] == wanted, place, -1)

    def values(self, name: str, keys: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
        if keys.null_count == len(keys):
            return pa.chunked_array([pa.nulls(len(keys), self.rows[name].type)])
        place = self.places(keys)
        return self.rows[name].take(column(place, place < 0))

    def labels(self, name: str, keys: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
        """The values of a column of text, with each distinct one stored once."""
        distinct = (keys.combine_chunks() if isinstance(keys, pa.ChunkedArray) else keys).dictionary_encode()
        return labels_from(integers(distinct.indices), self.values(name, distinct.dictionary).to_pylist())
