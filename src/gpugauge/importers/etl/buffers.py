"""The container of a trace: a logfile header, then buffers that each hold records of one CPU."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.importers.etl import xpress
from gpugauge.importers.etl.rows import Events
from gpugauge.model.errors import InputError

_BUFFER_HEADER_BYTES = 72
# Four times the largest buffer that Windows allows.
_MAX_BUFFER_BYTES = 64 << 20

_PAYLOAD_AT = _BUFFER_HEADER_BYTES + 32
# By the first record's header type. Two pointers and a time zone lie before the clock's fields.
_CLOCK_AT = {b"\1": _PAYLOAD_AT + 240, b"\2": _PAYLOAD_AT + 248}
_SESSION = struct.Struct("<I2B2xII16xII8xII")
_CLOCK = struct.Struct("<8xqqII")
_CIRCULAR = 0x2
_FILETIME_OF_1970 = 116_444_736_000_000_000
# Above this, a second's ticks times 1e9 would overflow.
_MAX_FREQUENCY_HZ = 9_000_000_000

# Enough that numpy's cost for each call does not show, and little enough to stay in the CPU's cache.
CHUNK_BYTES = 4 << 20
_READ_BYTES = 1 << 20
# Real buffers unpack to about five times their size.
_MAX_EXPANSION = 1000
# Each search for the next buffer may try a costly false one, so a file of them must not go on for ever.
_MAX_SEARCHES = 1000

_BUFFER = struct.Struct("<I36xH6xIH")
_WIDE_CPU, _COMPRESSED = 0x20, 0x40
_XPRESS = 3
_COMPRESSIONS = {2: "LZNT1", 4: "XPRESS with Huffman coding"}
_LOOKS_LIKE_BUFFER = re.compile(
    rb"""
    (?!\0{4}) .{3} [\0-\4]        # stored bytes: neither 0 nor huge
    .{40} [\0-\17] \0\0\0         # a small state
    (?!\0{4}) .{3} [\0-\4]        # filled bytes
    . \0 [\0-\17] \0 .{16}        # flags, and a small type
    (?:.{4})? .{3} [\x90\xc0]     # a record's marker, after XPRESS's flags if there are any
    """,
    re.DOTALL | re.VERBOSE,
)


@dataclass(frozen=True)
class Header:
    buffer_bytes: int
    buffers_written: int
    compression: int  # of those buffers that are compressed
    circular: bool
    windows_version: tuple[int, int, int]
    cpus: int
    events_lost: int
    buffers_lost: int
    frequency_hz: int
    origin_ticks: int
    origin_unix_ns: int | None


def parse_header(head: bytes, name: str) -> Header:
    clock_at = _CLOCK_AT.get(head[_BUFFER_HEADER_BYTES + 2 : _BUFFER_HEADER_BYTES + 3], len(head))
    if len(head) < clock_at + _CLOCK.size:
        raise InputError(
            f"{name} ends or is damaged inside its logfile header, so none of its events can be read. "
            "Copy it again from where it was recorded."
        )
    first_bytes, state, origin_ticks = struct.unpack_from("<I40xH42xq", head)
    declared_bytes, major, minor, build, cpus, mode, written, lost, mhz = _SESSION.unpack_from(
        head, _PAYLOAD_AT
    )
    counter_hz, started, clock, buffers_lost = _CLOCK.unpack_from(head, clock_at)
    unix_ns = (started - _FILETIME_OF_1970) * 100
    sizes = [size for size in (declared_bytes, first_bytes) if size <= _MAX_BUFFER_BYTES]
    return Header(
        buffer_bytes=max(sizes) if declared_bytes in sizes else _MAX_BUFFER_BYTES,
        buffers_written=written,
        compression=state,
        circular=bool(mode & _CIRCULAR),
        windows_version=(major, minor, build),
        cpus=cpus,
        events_lost=lost,
        buffers_lost=buffers_lost,
        frequency_hz=_frequency_hz(clock, counter_hz, mhz, name),
        origin_ticks=origin_ticks,
        origin_unix_ns=unix_ns if 0 < unix_ns < 1 << 62 else None,
    )


def _frequency_hz(clock: int, counter_hz: int, cpu_mhz: int, name: str) -> int:
    frequency_hz = {1: counter_hz, 2: 10_000_000, 3: cpu_mhz * 1_000_000}.get(clock)
    if frequency_hz is None:
        found = f"clock type {clock}, and only 1 (counter), 2 (system time) and 3 (CPU cycles) are known"
    elif not 1_000 <= frequency_hz <= _MAX_FREQUENCY_HZ:
        found = f"a clock of {frequency_hz:,} Hz, which no machine has"
    else:
        return frequency_hz
    raise InputError(f"The times in {name} cannot be read: its header gives {found}. Record it again.")


class Chunk(NamedTuple):
    """Buffers without their headers, each at a multiple of 8. The next chunk reuses `data`."""

    data: NDArray[np.uint8]
    buffers: Events  # start, end, cpu, cut_short


@dataclass
class Damage:
    """What could not be read of a file's buffers and records."""

    buffers_read: int = 0
    cut_short: bool = False
    broken_buffers: int = 0
    skipped_bytes: int = 0
    broken_events: int = 0


class _Frame(NamedTuple):
    stored_bytes: int
    filled_bytes: int
    cpu: int
    compressed: bool


class _Window:
    """A stream with `peek` and `skip`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._data = memoryview(b"")

    def peek(self, size: int) -> memoryview:
        if len(self._data) < size:
            more = self._stream.read(max(size - len(self._data), _READ_BYTES))
            if more:
                self._data = memoryview(b"".join([self._data, more]) if self._data else more)
        return self._data[:size]

    def skip(self, size: int) -> None:
        self._data = self._data[size:]


def read_chunks(stream: BinaryIO, header: Header, name: str, damage: Damage) -> Iterator[Chunk]:
    """The file's buffers, unpacked and gathered into chunks. What cannot be read is counted in `damage`."""
    data = np.empty(CHUNK_BYTES, np.uint8)
    places: list[tuple[int, int, int, bool]] = []
    used = 0
    for cpu, records in _read_buffers(_Window(stream), header, name, damage):
        padded = len(records) + 7 & ~7
        if used + padded > len(data):
            if places:
                yield _chunk(data[:used], places)
            places, used = [], 0
            if padded > len(data):
                data = np.empty(padded, np.uint8)
        if padded:
            data.data[used : used + len(records)] = records
            places.append((used, used + len(records), cpu, damage.cut_short))
            used += padded
    if places:
        yield _chunk(data[:used], places)


def _chunk(data: NDArray[np.uint8], places: list[tuple[int, int, int, bool]]) -> Chunk:
    start, end, cpu, cut_short = np.array(places, np.int64).T
    return Chunk(data, Events(start=start, end=end, cpu=cpu, cut_short=cut_short))


def _read_buffers(
    window: _Window, header: Header, name: str, damage: Damage
) -> Iterator[tuple[int, bytes | memoryview]]:
    searches = 0
    while head := window.peek(_BUFFER_HEADER_BYTES):
        if len(head) < _BUFFER_HEADER_BYTES:
            damage.cut_short = True
            return
        frame = _frame(head, header)
        records = _records(window, frame, header, name) if frame else None
        if frame and records is not None:
            damage.buffers_read += 1
            damage.cut_short |= len(window.peek(frame.stored_bytes)) < frame.stored_bytes
            yield frame.cpu, records
            window.skip(frame.stored_bytes)
        else:
            searches += 1
            _skip_damage(window, damage, search=searches <= _MAX_SEARCHES)


def _frame(head: memoryview, header: Header) -> _Frame | None:
    stored, cpu, filled, flags = _BUFFER.unpack_from(head)
    compressed = bool(flags & _COMPRESSED)
    room = min(header.buffer_bytes, stored * _MAX_EXPANSION) if compressed else stored
    # Bytes that do not compress grow by an eighth.
    limit = header.buffer_bytes * 5 // 4 if compressed else header.buffer_bytes
    if _BUFFER_HEADER_BYTES <= stored <= limit and _BUFFER_HEADER_BYTES <= filled <= room:
        return _Frame(stored, filled, cpu if flags & _WIDE_CPU else cpu & 0xFF, compressed)
    return None


def _records(window: _Window, frame: _Frame, header: Header, name: str) -> bytes | memoryview | None:
    """A buffer's records, as far as the file goes, or None if they do not unpack."""
    stored = window.peek(frame.stored_bytes)
    if not frame.compressed:
        return stored[_BUFFER_HEADER_BYTES : frame.filled_bytes]
    if header.compression != _XPRESS:
        method = _COMPRESSIONS.get(header.compression, "an unknown method")
        raise InputError(
            f"{name} is compressed with {method} (number {header.compression}), and only XPRESS is read. "
            "Unpack it on Windows with: wpr -merge packed.etl plain.etl"
        )
    size = frame.filled_bytes - _BUFFER_HEADER_BYTES
    records = xpress.decompress(bytes(stored[_BUFFER_HEADER_BYTES:]), size)
    return records if len(records) == size or len(stored) < frame.stored_bytes else None


def _skip_damage(window: _Window, damage: Damage, search: bool) -> None:
    """Move on to the next thing that looks like a buffer, or else to the end of the file."""
    skipped, blank, found, start = 0, True, None, 1
    while not found and (block := window.peek(_READ_BYTES)):
        if np.frombuffer(block, np.uint8).any():
            blank = False
            found = _LOOKS_LIKE_BUFFER.search(block, start) if search else None
        # Blocks overlap, since a header may lie across two.
        whole = len(block) - 2 * _BUFFER_HEADER_BYTES * (len(block) == _READ_BYTES)
        step = found.start() if found else whole
        window.skip(step)
        skipped, start = skipped + step, 0
    # A file that was given its size in advance ends in zeros.
    if not blank:
        damage.broken_buffers += 1
        damage.skipped_bytes += skipped
