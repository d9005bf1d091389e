"""Columns reduced to their distinct values, so that each is formatted once."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers

_LARGEST_KEY = 1 << 62


def distinct_rows(columns: Iterable[pa.Array], rows: int) -> tuple[Ints, Ints]:
    """A code for each row, equal for equal rows, and the first row that has each code."""
    key, keys = np.zeros(rows, np.int64), 1
    for column in columns:
        if column.null_count == rows:
            continue
        encoded = compact(column) if pa.types.is_list(column.type) else column.dictionary_encode()
        size = len(encoded.dictionary) + 1
        if keys * size > _LARGEST_KEY:
            key, keys = _renumbered(key), rows
        key, keys = key * size + integers(encoded.indices) + 1, keys * size
    code = _renumbered(key)
    return code, np.flatnonzero(np.diff(np.maximum.accumulate(code), prepend=-1))


def compact(column: pa.Array) -> pa.DictionaryArray:
    """A dictionary of just the values in use. Lists, such as a grid, become text such as "128x1x1"."""
    if pa.types.is_list(column.type):
        import pyarrow.compute as pc  # a tenth of the time of a small summary, which never comes here

        code, first = distinct_rows(_elements(column), len(column))
        text = pc.binary_join(column.take(first).cast(pa.list_(pa.string())), "x")
        return text.dictionary_encode().take(code)
    if pa.types.is_dictionary(column.type):
        used = column.indices.dictionary_encode()
        return pa.DictionaryArray.from_arrays(used.indices, column.dictionary.take(used.dictionary))
    return column.dictionary_encode()


def _elements(lists: pa.ListArray) -> list[pa.Array]:
    """The lists' first elements, their second ones and so on."""
    first, length = integers(lists.offsets)[:-1], integers(lists.value_lengths(), 0)
    return [lists.values.take(pa.array(first + at, mask=length <= at)) for at in range(length.max(initial=0))]


def _renumbered(key: Ints) -> Ints:
    """From 0, in order of first appearance."""
    return integers(pa.array(key).dictionary_encode().indices)
