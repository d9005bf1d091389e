"""Reads protobuf's wire format: a few large messages field by field, and many small ones all at once.

The protobuf library parses quickly, but then makes a Python object for each value that is asked of it.
"""

from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.importers.plumbing.arrays import Bytes, words

VARINT, SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_HIGH_BITS, _LOW_BITS = np.uint64(0x8080808080808080), np.uint64(0x0101010101010101)
# Three steps squeeze the seven low bits of eight bytes together: masks of the halves, and the gap between.
_SQUEEZES = [
    tuple(map(np.uint64, step))
    for step in (
        (0x007F007F007F007F, 0x7F007F007F007F00, 1),
        (0x00003FFF00003FFF, 0x3FFF00003FFF0000, 2),
        (0x000000000FFFFFFF, 0x0FFFFFFF00000000, 4),
    )
]


class WireError(ValueError):
    """The bytes are not protobuf."""


class CutShortError(WireError):
    """A field runs past the end of its message."""


class Message(NamedTuple):
    """A message that lies in `data[start:end]`, and is read only when asked."""

    data: bytes | mmap
    start: int
    end: int

    def fields(self) -> Iterator[tuple[int, "int | Message"]]:
        """Each field's number, with its integer or its bytes. Fixed-size fields are passed over."""
        data, at, end = self
        while at < end:
            tag, at = varint(data, at)
            if (wire := tag & 7) in _FIXED_BYTES:
                at += _FIXED_BYTES[wire]
                continue
            if wire not in (VARINT, SIZED) or tag < 8:
                raise WireError(f"byte {at - 1:,} begins no field")
            value, at = varint(data, at)
            if wire == VARINT:
                yield tag >> 3, value
            elif 0 <= value <= end - at:
                yield tag >> 3, Message(data, at, at := at + value)
            else:
                raise CutShortError(f"a field at byte {at:,} runs past the end of its message")

    def end_of_field(self) -> int:
        """Where its first field ends."""
        tag, at = varint(self.data, self.start)
        value, after = (0, at + _FIXED_BYTES[tag & 7]) if tag & 7 in _FIXED_BYTES else varint(self.data, at)
        after += value if tag & 7 == SIZED else 0
        if not self.start < after <= self.end:
            raise CutShortError(f"a field at byte {at:,} runs past the end of its message")
        return after

    def integer(self, number: int) -> int:
        return next((value for own, value in self.fields() if own == number and isinstance(value, int)), 0)

    def messages(self, number: int) -> Iterator["Message"]:
        return (value for own, value in self.fields() if own == number and isinstance(value, Message))

    def string(self, number: int) -> str:
        return next((value.text() for value in self.messages(number)), "")

    def text(self) -> str:
        return self.data[self.start : self.end].decode(errors="replace")


def varint(data: bytes | mmap, at: int) -> tuple[int, int]:
    """The signed number that begins here, and the place after it."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return (value + (1 << 63)) % (1 << 64) - (1 << 63), at + count + 1
    raise CutShortError(f"the number at byte {at:,} has no end")


def varints(data: Bytes, at: Ints) -> tuple[Ints, Ints]:
    """`varint` for many places at once."""
    byte = data.take(at)
    if byte.max(initial=0) < 0x80:
        return byte.astype(np.int64), at + 1
    if 4 * len(long := np.flatnonzero(byte >= 0x80)) < len(at):
        value, after = byte.astype(np.int64), at + 1
        value[long], after[long] = varints(data, at[long])
        return value, after
    word = words(data, "<u8")[at]
    last = ~word & _HIGH_BITS
    own = last ^ (last - np.uint64(1))  # all bits up to the first byte that has no high bit
    word &= own
    for low, high, gap in _SQUEEZES:
        word = word & low | (word & high) >> gap
    value, after = word.view(np.int64), at + ((own & _LOW_BITS) * _LOW_BITS >> np.uint64(56)).view(np.int64)
    if len(longer := np.flatnonzero(last == 0)):
        ninth, tenth = (data.take(after[longer] + place).astype(np.int64) for place in (0, 1))
        value[longer] |= (ninth & 0x7F) << 56 | (ninth >> 7 & tenth) << 63
        after[longer] += 1 + (ninth >> 7)
    return value, after


class Fields(NamedTuple):
    """One field of each of some messages."""

    rows: Ints  # which messages
    tag: Bytes  # its number times 8, plus its wire type
    value: Ints  # its integer, or the size of its bytes
    start: Ints  # of its bytes


def fields_in_turn(data: Bytes, start: Ints, end: Ints) -> Iterator[Fields]:
    """The first field of every message, then the second, and so on. Field numbers must be below 16."""
    rows, at = np.arange(len(start)), start
    while True:
        if (at >= end).any():
            if (at > end).any():
                raise WireError("a field runs past the end of its message")
            going = np.flatnonzero(at < end)
            rows, at, end = rows[going], at[going], end[going]
        if not len(rows):
            return
        tag = data.take(at)
        value, start = varints(data, at + 1)
        wire = tag & 7
        if (wire == SIZED).all():
            following = start + value
        elif wire.any():
            sizes = [wire == VARINT, wire == SIZED, *(wire == fixed for fixed in _FIXED_BYTES)]
            following = np.select(
                sizes, [start, start + value, *(at + 1 + size for size in _FIXED_BYTES.values())]
            )
        else:
            following = start
        if tag.max() >= 0x80 or (following <= at).any() or (following > end).any():
            raise WireError("a message holds something that is no field of it")
        yield Fields(rows, tag, value, start)
        at = following
