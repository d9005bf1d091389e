"""Arrow columns to and from numpy arrays, with no Python object for each row.

They go by way of buffers, because `pa.array` and `to_numpy` import pandas where it is installed, and that
takes longer than most commands do.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Floats, Ints

# Stands for null where -1 is a value like any other: a time, or a kernel address, which is negative as int64.
UNKNOWN = int(np.iinfo(np.int64).min)
# For fewer, importing Arrow's functions takes longer than searching without them.
_MANY_TEXTS = 20_000
_LOOK_AROUND = re.compile(r"\(\?<?[!=][^()]*\)")


def _bits(flags: Bools) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _flags(bits: pa.Buffer, count: int) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=count, bitorder="little")


def _validity(missing: Bools | None) -> pa.Buffer | None:
    return _bits(~missing) if missing is not None and missing.any() else None


def column(values: NDArray[Any], missing: Bools | None = None) -> pa.Array:
    """A column of numbers or flags that is null where `missing`."""
    data = _bits(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [_validity(missing), data])


def nullable(values: Ints, origin: int = 0) -> pa.Array:
    """The reverse of `integers(..., UNKNOWN)`, counted from `origin`."""
    missing = values == UNKNOWN
    return column(np.where(missing, 0, values - origin), missing)


def labels(codes: NDArray[Any], names: Sequence[str]) -> pa.DictionaryArray:
    """A label column in which row i is `names[codes[i]]`, or null where the code is negative."""
    encoded = [name.encode(errors="replace") for name in names]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    texts = pa.StringArray.from_buffers(len(names), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))
    return pa.DictionaryArray.from_arrays(column(codes.astype(np.int32, copy=False), codes < 0), texts)


def labels_by(keys: NDArray[Any], name_of: Callable[[int], str | None]) -> pa.DictionaryArray:
    """A label column from integer keys. `name_of` is asked once for each distinct key; None gives null."""
    if len(keys) and 0 <= keys.min() <= keys.max() < 4 * len(keys):  # small keys need no sorting
        present = np.bincount(keys.astype(np.int64, copy=False)) > 0
        distinct, codes = np.flatnonzero(present), (np.cumsum(present) - 1)[keys]
    else:
        distinct, codes = np.unique(keys, return_inverse=True)
    return labels_from(codes, map(name_of, distinct.tolist()))


def labels_from(codes: NDArray[Any], texts: Iterable[str | None]) -> pa.DictionaryArray:
    """Like `labels`, for texts that may repeat or be None."""
    code_of: dict[str, int] = {}
    merged = [-1 if text is None else code_of.setdefault(text, len(code_of)) for text in texts]
    return labels(np.array([*merged, -1], np.int32)[codes], list(code_of))


def same_label(name: str, rows: int) -> pa.DictionaryArray:
    return labels(np.zeros(rows, np.int32), [name])


def label_codes(values: pa.Array | pa.ChunkedArray) -> tuple[Ints, list[str]]:
    """The reverse of `labels`."""
    encoded = values if pa.types.is_dictionary(values.type) else values.dictionary_encode()
    if isinstance(encoded, pa.ChunkedArray):
        if not encoded.num_chunks:
            return np.empty(0, np.int64), []
        encoded = encoded.chunk(0) if encoded.num_chunks == 1 else encoded.combine_chunks()
    return integers(encoded.indices), encoded.dictionary.to_pylist()


def python_values(values: pa.ChunkedArray) -> list[Any]:
    """`to_pylist`, but with one string for each distinct label, which is ten times as fast."""
    if not pa.types.is_dictionary(values.type):
        return list(values.to_pylist())
    codes, texts = label_codes(values)
    return list(np.array([*texts, None], object)[codes])


def integers(values: pa.Array | pa.ChunkedArray, null: int = -1) -> Ints:
    """A column as int64, with `null` in place of nulls. It may share the column's memory."""
    if isinstance(values, pa.ChunkedArray):
        chunks = [integers(chunk, null) for chunk in values.chunks]
        return chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0, np.int64), *chunks])
    flags = pa.types.is_boolean(values.type)
    if not flags and not pa.types.is_integer(values.type):
        values = values.cast(pa.int64())
    if not len(values):
        return np.empty(0, np.int64)
    validity, data = values.buffers()
    rows = slice(values.offset, values.offset + len(values))
    stored = _flags(data, rows.stop) if flags else np.frombuffer(data, str(values.type), rows.stop)
    numbers: Ints = stored[rows].astype(np.int64, copy=False)
    return np.where(_flags(validity, rows.stop)[rows], numbers, null) if values.null_count else numbers


def reals(values: pa.ChunkedArray) -> Floats:
    """A column of floats as float64. A null becomes the integer -1, whose bits are a NaN."""
    bits, floats = (pa.int32(), np.float32) if values.type == pa.float32() else (pa.int64(), np.float64)
    return integers(values.combine_chunks().view(bits)).astype(str(bits)).view(floats).astype(np.float64)


def searched(pattern: re.Pattern[str], texts: Sequence[str]) -> list[int]:
    """The places of the texts in which the pattern is found. It may look around, but not refer back."""
    places: Sequence[int] = range(len(texts))
    if len(texts) > _MANY_TEXTS:
        import pyarrow.compute as pc

        # Arrow's engine is thirty times as fast but cannot look around, so it only rules texts out.
        wider = _LOOK_AROUND.sub("", pattern.pattern)
        listed = pa.array(texts, pa.large_string())
        found = pc.match_substring_regex(listed, wider, ignore_case=bool(pattern.flags & re.IGNORECASE))
        places = np.flatnonzero(integers(found)).tolist()
    return [at for at in places if _is_in(pattern, texts[at])]


@functools.lru_cache(maxsize=1 << 14)
def _is_in(pattern: re.Pattern[str], text: str) -> bool:
    """The ranks of a job share their kernels, whose long names take up to a millisecond each to search."""
    return bool(pattern.search(text))


def triples(xyz: NDArray[Any], missing: Bools | None = None) -> pa.ListArray:
    """A `grid` or `block` column from an array of shape (rows, 3)."""
    if missing is None:
        missing = np.zeros(len(xyz), np.bool_)
    offsets = np.zeros(len(xyz) + 1, np.int32)
    np.cumsum(3 * ~missing, out=offsets[1:])
    values = column((xyz[~missing] if missing.any() else xyz).astype(np.int64).ravel())
    buffers = [_validity(missing), pa.py_buffer(offsets)]
    return pa.Array.from_buffers(pa.list_(pa.int64()), len(xyz), buffers, children=[values])


def with_columns(rows: pa.Table, **columns: pa.Array | pa.ChunkedArray) -> pa.Table:
    """The table with these columns added, in place of any of the same names."""
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


def integers_of(rows: pa.Table, name: str, null: int = -1) -> Ints:
    """`integers` of a column that the table may lack, which then counts as null."""
    return integers(rows[name], null) if name in rows.column_names else np.full(len(rows), null)
