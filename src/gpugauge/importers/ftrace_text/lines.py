"""Cuts a block of ftrace text into columns, with no Python object for each line."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Ints

# A thread's name may hold spaces, colons and digits, so a line is cut at its time.
_TIME = r" \d{1,10}\.\d{1,9}: +\S"
_NS_DIGITS = 9
_PIECES = 5  # task, time, event, fields, and all up to the next event


@dataclass(frozen=True)
class Lines:
    """The events among some lines, as in `game-4615 [000] d.h. 884.283067: amdgpu_cs_ioctl: fields`."""

    task: pa.DictionaryArray  # all before the time
    time_ns: Ints
    event: pa.DictionaryArray
    pieces: pa.Array
    others: pa.Array  # the lines that are no events

    def fields(self, rows: Ints) -> pa.Array:
        return self.pieces.take(_PIECES * rows + 3)


def split_lines(block: bytes) -> Lines:
    """The block ends with a line feed. It stays bytes, since a thread's name need not be UTF-8."""
    letters = np.frombuffer(block, np.uint8)
    end = np.flatnonzero(letters == ord("\n"))
    start = np.r_[0, end[:-1] + 1]
    lines = _pieces(block, np.r_[0, end + 1])
    column = pc.find_substring_regex(lines, _TIME).to_numpy()
    is_event = (column > 0) & (letters[start] != ord("#"))
    start, time_at, end = start[is_event], (start + column + 1)[is_event], end[is_event]
    time_ns, time_end = _read_times(letters, time_at)
    colons = np.append(np.flatnonzero(letters == ord(":")), len(block))
    name_end = np.minimum(colons[np.searchsorted(colons, time_end, side="right")], end)
    pieces = _pieces(block, np.stack([start, time_at, time_end + 2, name_end, end], axis=1).ravel())
    first = _PIECES * np.arange(len(start))
    return Lines(
        task=pieces.take(first).dictionary_encode(),
        time_ns=time_ns,
        event=pieces.take(first + 2).dictionary_encode(),
        pieces=pieces,
        others=lines.filter(pa.array(~is_event)),
    )


def _pieces(block: bytes, cuts: Ints) -> pa.Array:
    """What lies between each cut and the next, without a copy."""
    offsets = pa.py_buffer(cuts.astype(np.int32) if len(cuts) else np.zeros(1, np.int32))
    return pa.Array.from_buffers(pa.binary(), max(0, len(cuts) - 1), [None, offsets, pa.py_buffer(block)])


def _read_times(letters: np.ndarray, at: Ints) -> tuple[Ints, Ints]:
    """Exact nanoseconds from seconds with a fraction, and where each number ends."""
    seconds, point = _read_digits(letters, at)
    fraction, end = _read_digits(letters, point + 1)
    # No real clock gets past the year 2116, and differences of the rest cannot overflow.
    seconds = np.minimum(seconds, (1 << 62) // 10**_NS_DIGITS)
    return seconds * 10**_NS_DIGITS + fraction * 10 ** (_NS_DIGITS - (end - point - 1)), end


def _read_digits(letters: np.ndarray, at: Ints) -> tuple[Ints, Ints]:
    value = np.zeros(len(at), np.int64)
    while (going := (digit := letters[at] - np.uint8(ord("0"))) < 10).any():
        value = np.where(going, value * 10 + digit, value)
        at = at + going
    return value, at
