"""Finding the records in a chunk, and reading their headers, with no step in Python for each one.

A record is found by the size of the one before, which cannot be done in bulk. So every aligned word that
looks like a header is taken as a candidate. Nearly all point at the next candidate; the few places where
they do not are followed from each buffer's start, to leave out payloads that only look like headers.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.importers.etl.buffers import Chunk, Damage
from gpugauge.importers.etl.rows import Events
from gpugauge.importers.plumbing.arrays import Memory

_MARKER, _MESSAGE_MARKER, _END_OF_BUFFER = 0xC0, 0x90, 0xFFFF_FFFF
_HAS_EXTENDED_DATA = 0x1
# Header types come in pairs: for pointers of 4 bytes, and of 8.
SYSTEM, COMPACT, PERFINFO = (0x01, 0x02), (0x03, 0x04), (0x10, 0x11)
CLASSIC, INSTANCE, EVENT = (0x0A, 0x14), (0x0B, 0x15), (0x12, 0x13)
MESSAGE = (0x0F,)  # WPP, known by its marker


def _by_type(values: dict[tuple[int, ...], int]) -> Ints:
    table = np.zeros(256, np.int64)
    for types, value in values.items():
        table[list(types)] = value
    return table


HEADER_BYTES = _by_type(
    {SYSTEM: 32, COMPACT: 24, PERFINFO: 16, CLASSIC: 48, INSTANCE: 72, EVENT: 80, MESSAGE: 8}
)
TIME_AT = _by_type({SYSTEM + COMPACT + CLASSIC + INSTANCE + EVENT: 16, PERFINFO: 8})
IS_KERNEL = _by_type({SYSTEM + COMPACT + PERFINFO: 1}).astype(np.bool_)
_PAIRS = (SYSTEM, COMPACT, PERFINFO, CLASSIC, INSTANCE, EVENT)
POINTER_BYTES = _by_type({tuple(narrow for narrow, _ in _PAIRS): 4, tuple(wide for _, wide in _PAIRS): 8})


def find_records(chunk: Chunk, damage: Damage) -> Events:
    """Where each whole record lies (`at`, `end`), with its header `type` and its `buffer`, in file order."""
    found = _candidates(chunk)
    limit = chunk.buffers.end[found.buffer]
    following = found.end + 7 & ~7
    # A run is a stretch of candidates in which each is followed by the next.
    run_ends = np.flatnonzero((following != np.append(found.at[1:], -1)) | (following >= limit))
    jumps = np.where(following[run_ends] < limit[run_ends], _index_of(following[run_ends], found.at), -1)
    firsts = _index_of(chunk.buffers.start, found.at)
    used = _reachable(_run_of(firsts, run_ends), _run_of(jumps, run_ends))

    reached = chunk.buffers.start.copy()
    last = run_ends[used & (jumps < 0)]
    reached[found.buffer[last]] = following[last]
    _count_unread(chunk, reached, damage)

    entries = np.concatenate([firsts, jumps[used]])
    entries = np.sort(entries[entries >= 0])
    lengths = run_ends[used] + 1 - entries
    return found if lengths.sum() == len(found) else found[spread(entries, lengths)]


def spread(starts: Ints, lengths: Ints, step: int = 1) -> Ints:
    """`lengths[i]` numbers from each of `starts[i]`, one list after another."""
    passed = np.cumsum(lengths) - lengths
    numbers: Ints = np.repeat(starts - step * passed, lengths) + step * np.arange(lengths.sum())
    return numbers


def _candidates(chunk: Chunk) -> Events:
    markers = np.ascontiguousarray(chunk.data[3::8])
    slots = np.flatnonzero((markers & 0xF0 == _MARKER) | (markers == _MESSAGE_MARKER))
    words = chunk.data.view("<i8")[slots]
    at = slots * 8
    kind = np.where(markers[slots] == _MESSAGE_MARKER, MESSAGE[0], words >> 16 & 0xFF)
    size = np.where(IS_KERNEL[kind], words >> 32, words) & 0xFFFF
    counts = np.diff(np.searchsorted(at, chunk.buffers.start), append=len(at))
    found = Events(at=at, end=at + size, type=kind, buffer=np.repeat(np.arange(len(counts)), counts))
    header_bytes = HEADER_BYTES[kind]
    fits = (header_bytes > 0) & (size >= header_bytes) & (found.end <= chunk.buffers.end[found.buffer])
    return found[fits]


def _index_of(positions: Ints, at: Ints) -> Ints:
    index = np.searchsorted(at, positions)
    inside = np.flatnonzero(index < len(at))
    exact = np.zeros(len(index), np.bool_)
    exact[inside] = at[index[inside]] == positions[inside]
    return np.where(exact, index, -1)


def _run_of(candidates: Ints, run_ends: Ints) -> Ints:
    return np.where(candidates >= 0, np.searchsorted(run_ends, candidates), -1)


def _reachable(roots: Ints, successor: Ints) -> Bools:
    """Which nodes the chains from `roots` pass; -1 ends a chain. Each round doubles the stride."""
    stride = np.append(successor, -1)
    reached = np.zeros(len(stride), np.bool_)
    reached[roots] = True
    while (stride[roots] >= 0).any():
        reached[stride[reached]] = True
        stride = stride[stride]
    return reached[:-1]


def _count_unread(chunk: Chunk, reached: Ints, damage: Damage) -> None:
    early = np.flatnonzero((reached < chunk.buffers.end) & (chunk.buffers.cut_short == 0))
    broken = early[Memory(chunk.data).read(reached[early], 4) != _END_OF_BUFFER]
    damage.broken_buffers += len(broken)
    damage.skipped_bytes += int((chunk.buffers.end - reached)[broken].sum())


def payload_starts(memory: Memory, events: Events, flags: NDArray[Any]) -> Ints:
    """Where the payloads of event records begin, after any extended data; past `end` if that is damaged."""
    start: Ints = events.at + HEADER_BYTES[EVENT[0]]
    extended = np.flatnonzero(flags & _HAS_EXTENDED_DATA)
    while len(extended):
        whole = start[extended] + 8 <= events.end[extended]
        item = memory.read(np.where(whole, start[extended], 0), 8)
        size, linked = item & 0xFFFF, item >> 32 & 1
        whole &= size >= 8
        start[extended] = np.where(whole, start[extended] + size, events.end[extended] + 1)
        extended = extended[whole & (linked == 1)]
    return start
