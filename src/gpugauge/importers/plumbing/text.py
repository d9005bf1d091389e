"""Turns a file's bytes into text, and decimal text into exact integers."""

import codecs
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools, Floats, Ints
from gpugauge.columns.arrow import column, integers

# Sums and differences of two values this large still fit 64 bits. As epoch nanoseconds it is the year 2116.
LARGEST = 1 << 62


def head_text(head: bytes) -> str:
    """The start of a file as text, with every kind of line end as a line feed."""
    return as_text(io.BytesIO(head), head).read()


def as_text(stream: BinaryIO, head: bytes) -> io.TextIOWrapper:
    """The text of a stream that begins with `head`, in UTF-8, -16 or -32. Invalid bytes become U+FFFD."""
    return io.TextIOWrapper(stream, json.detect_encoding(head), errors="replace")


def utf8_blocks(stream: BinaryIO, head: bytes, size: int) -> Iterator[bytes]:
    """The text as blocks of UTF-8, for a parser that checks it. A file in UTF-8 is passed on as it is."""
    blocks = iter(lambda: stream.read(size), b"")
    encoding = json.detect_encoding(head)
    if encoding == "utf-8":
        return blocks
    return (text.encode() for text in codecs.iterdecode(blocks, encoding, errors="replace"))


def whole_rows(
    blocks: Iterable[bytes], end_of_rows: Callable[[bytes], int], most_bytes: int, too_long: Exception
) -> Iterator[bytes]:
    """Regroups the blocks so that each ends with a whole row. The last is the rest, and may be empty.

    `end_of_rows` gives the end of the last whole row in some bytes, or 0. A row of over `most_bytes` raises
    `too_long`.
    """
    rest = b""
    for block in blocks:
        data = rest + block
        end = end_of_rows(data)
        if len(rest := data[end:]) > most_bytes:
            raise too_long
        if end:
            yield data[:end]
    yield rest


def scaled(text: pa.Array, digits: int = 0) -> pa.Array:
    """Each decimal number times 10**digits, as an exact int64. A double would round epoch microseconds.

    The result is null where the number is null, not finite or beyond LARGEST. Text that is not a number
    raises pyarrow.ArrowInvalid.
    """
    if len(text) and (text[0].as_py() or "").isdigit():
        with suppress(pa.ArrowInvalid):
            whole = integers(text.cast(pa.int64()), LARGEST)
            limit = LARGEST // 10**digits
            return column(whole * 10**digits, (whole >= limit) | (whole <= -limit))
    floats = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    values, unusable = _rounded(floats, digits)
    with np.errstate(invalid="ignore", over="ignore"):
        coarse = ~unusable & (np.spacing(np.abs(floats)) * 10**digits >= 1)
    if coarse.any():
        values[coarse] = _exact(text.filter(coarse), digits, values[coarse])
    return column(values, unusable)


def scaled_floats(floats: Floats, digits: int) -> pa.Array:
    """`scaled` for numbers that are short enough for a double, such as durations."""
    return column(*_rounded(floats, digits))


def _rounded(floats: Floats, digits: int) -> tuple[Ints, Bools]:
    unusable = ~(np.abs(floats) < LARGEST / 10**digits)
    # Multiplying the whole double would round a second time.
    fraction, whole = np.modf(np.where(unusable, 0, floats))
    return whole.astype(np.int64) * 10**digits + np.rint(fraction * 10**digits).astype(np.int64), unusable


def _exact(text: pa.Array, digits: int, nearly: Ints) -> Ints:
    decimals = text.cast(pa.decimal128(38, digits), safe=False)
    values = np.frombuffer(decimals.buffers()[1], np.int64)[: 2 * len(text) : 2]
    # Arrow lets a number with more than 38 digits wrap around.
    if (np.abs(values - nearly) > 1024).any():
        raise pa.ArrowInvalid("a number has too many digits")
    return values
