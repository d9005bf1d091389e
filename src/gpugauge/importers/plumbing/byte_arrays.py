"""Reads many values out of a block of bytes at once, with no Python object for each."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column

Bytes = NDArray[np.uint8]
# A block ends in this many spare bytes, so that a read of a few bytes near its end stays inside it.
PADDING = 32


def padded(data: bytes | bytearray) -> Bytes:
    return np.frombuffer(b"".join((data, bytes(PADDING))), np.uint8)


def words(data: Bytes | bytes, dtype: str) -> NDArray[Any]:
    """A view in which item i is the value of this type that begins at byte i."""
    size = np.dtype(dtype).itemsize
    return np.ndarray(max(0, len(data) - size + 1), dtype, data, strides=(1,))


def slices(data: Bytes, start: Ints, end: Ints) -> pa.Array:
    """`data[start[i]:end[i]]` for each i, as binary. Of slices that overlap, the later is cut short."""
    place = np.arange(len(start))
    if (start[1:] < start[:-1]).any():
        order = np.argsort(start, kind="stable")
        start, end, place[order] = start[order], end[order], place.copy()
    offsets = np.zeros(2 * len(start) + 1, np.int64)
    offsets[1::2], offsets[2::2] = start, end
    np.maximum.accumulate(offsets.clip(max=len(data)), out=offsets)
    both = pa.Array.from_buffers(
        pa.large_binary(), 2 * len(start), [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    )
    return both.take(column(2 * place + 1))


def as_strings(values: pa.Array) -> pa.Array:
    """Binary values as text. Bytes that are not UTF-8 become U+FFFD."""
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([text and text.decode(errors="replace") for text in values.to_pylist()], pa.string())
