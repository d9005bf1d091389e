"""Finds the records in pages of the kernel's ring buffer, all pages at once, and decodes the GPU's events."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import column
from gpugauge.importers.drm_events import TRACEPOINTS, Events, Names, Trace, joined, make_events
from gpugauge.importers.ftrace_dat.cursor import EventFormat, Field
from gpugauge.importers.plumbing.arrays import Memory, slices

# A record's 5-bit type is its length in words, up to these. Type 0 has its length in the next word.
_PADDING, _TIME_EXTEND, _TIME_STAMP = 29, 30, 31
_DELTA_BITS = 27
_MISSED, _MISSED_COUNTED = 1 << 31, 1 << 30
_LENGTH_MASK = (1 << 27) - 1

_LONGEST_NAME = 64
_THREAD = "common_pid"


@dataclass(frozen=True)
class Records:
    offset: Ints  # of the payload
    size: Ints
    time: Ints
    damaged_pages: int
    missed_gaps: int  # places where the kernel dropped events
    missed_events: int  # where it had room to say how many
    missed_first: bool


def find_records(memory: Memory, page_bytes: int, long_bytes: int) -> Records:
    page = np.arange(len(memory.data) // page_bytes) * page_bytes
    commit = memory.read(page + 8, long_bytes)
    start = page + 8 + long_bytes
    end = start + (commit & _LENGTH_MASK)
    sound = end <= page + page_bytes
    words = memory.data.view(f"{memory.order}u4")
    at, overran = _walk(words, memory.order, start[sound] >> 2, end[sound] >> 2)
    # A wrong length shows only at the page's end, and which record had it cannot be told.
    sound[overran * 4 // page_bytes] = False
    at = at[sound[at * 4 // page_bytes]]
    kind, delta = _split(words[at], memory.order)
    extra = words.take(at + 1, mode="clip").astype(np.int64)
    page_time = memory.read(page, 8)
    time = _times(kind, delta, extra, at * 4 // page_bytes, page_time)
    is_event = kind < _PADDING
    at, kind, extra = at[is_event], kind[is_event], extra[is_event]
    missed = sound & (commit & _MISSED != 0)
    counted = missed & (commit & _MISSED_COUNTED != 0) & (end + long_bytes <= page + page_bytes)
    return Records(
        offset=4 * at + np.where(kind == 0, 8, 4),
        size=np.where(kind == 0, extra - 4, 4 * kind),
        time=time[is_event],
        damaged_pages=int((~sound).sum()),
        missed_gaps=int(missed.sum()),
        missed_events=int(memory.read(end[counted], long_bytes).astype(np.uint32).sum()),
        missed_first=bool(missed[:1].any()),
    )


def _split(header: NDArray[Any], order: str) -> tuple[Ints, Ints]:
    wide = header.astype(np.int64)
    return (wide & 31, wide >> 5) if order == "<" else (wide >> _DELTA_BITS, wide & (1 << _DELTA_BITS) - 1)


def _walk(words: NDArray[Any], order: str, at: Ints, end: Ints) -> tuple[Ints, Ints]:
    """The word at which each record starts, and those of records that run past their page's end.

    Each step moves every page on by one record, so a page's hundred records take a hundred steps.
    """
    fixed_words = np.array([0, *range(2, _PADDING + 1), 0, 2, 2])
    is_record: Bools = np.zeros(len(words), np.bool_)
    overran = [at[:0]]
    going = at < end
    while len(at := at[going]):
        end = end[going]
        is_record[at] = True
        kind, delta = _split(words[at], order)
        length = fixed_words[kind]
        if len(odd := np.flatnonzero(length == 0)):
            stated = 1 + (np.maximum(words.take(at[odd] + 1, mode="clip").astype(np.int64), 4) + 3 >> 2)
            rest_of_page = (kind[odd] == _PADDING) & (delta[odd] == 0)
            length[odd] = np.where(rest_of_page, end[odd] - at[odd], stated)
        at = at + length
        going = at < end
        if not going.all():
            overran.append((at - length)[at > end])
    return np.flatnonzero(is_record), np.concatenate(overran)


def _times(kind: Ints, delta: Ints, extra: Ints, page: Ints, page_time: Ints) -> Ints:
    """Each record's time is the sum of the deltas since its page began, or since an absolute stamp."""
    delta = np.where(kind >= _TIME_EXTEND, delta + (extra << _DELTA_BITS), delta)
    absolute = kind == _TIME_STAMP
    total = np.cumsum(np.where(absolute, 0, delta))
    is_anchor = absolute | (np.diff(page, prepend=-1) != 0)
    anchors = np.flatnonzero(is_anchor)
    base = page_time[page[anchors]]
    # A stamp has 59 bits, and takes the rest from its page.
    anchor_time = np.where(absolute[anchors], base >> 59 << 59 | delta[anchors], base + delta[anchors])
    time: Ints = (anchor_time - total[anchors])[np.cumsum(is_anchor) - 1] + total
    return time


def decode(
    memory: Memory, offset: Ints, size: Ints, time_ns: Ints, formats: dict[int, EventFormat], trace: Trace
) -> Events:
    """The GPU's events among these records. Records of every kind are counted in `trace`."""
    whole = size >= 2
    offset, size, time_ns = offset[whole], size[whole], time_ns[whole]
    ids = memory.read(offset, 2)
    counts = np.bincount(ids)
    found = []
    for event_id in np.flatnonzero(counts).tolist():
        event = formats.get(event_id, EventFormat("unknown", {}))
        trace.count(event.name, int(counts[event_id]))
        if event.name in TRACEPOINTS:
            mine = np.flatnonzero(ids == event_id)
            found.append(_of_one_kind(memory, offset[mine], size[mine], time_ns[mine], event, trace))
    return joined(found)


def _of_one_kind(
    memory: Memory, offset: Ints, size: Ints, time_ns: Ints, event: EventFormat, trace: Trace
) -> Events:
    point = TRACEPOINTS[event.name]
    tables = {"ring": trace.rings, "device": trace.devices}
    wanted = point.fields | {"thread": _THREAD}
    fields = {part: event.fields[name] for part, name in wanted.items() if name in event.fields}
    if len(fields) < len(wanted) or not all(_is_readable(f, part in tables) for part, f in fields.items()):
        trace.unreadable[event.name] += len(offset)
        return joined([])
    whole = size >= max(field.offset + field.size for field in fields.values())
    trace.unreadable[event.name] += int((~whole).sum())
    offset, size = offset[whole], size[whole]
    parts = {
        part: _names(memory, offset, size, field, tables[part])
        if part in tables
        else memory.read(offset + field.offset, field.size)
        for part, field in fields.items()
    }
    return make_events(point, time_ns[whole], parts["thread"].astype(np.int32), parts)


def _is_readable(field: Field, as_text: bool) -> bool:
    if field.form == "number":
        return field.size in (4, 8)
    return as_text and (field.size > 0 if field.form == "array" else field.size == 4)


def _names(memory: Memory, offset: Ints, size: Ints, field: Field, table: Names) -> NDArray[Any]:
    at = offset + field.offset
    if field.form == "number":
        return table.encode(column(memory.read(at, field.size)))
    if field.form == "array":
        start, length = at, np.full(len(at), field.size)
    else:
        pointer = memory.read(at, 4)
        start = (at + 4 if field.form == "__rel_loc" else offset) + (pointer & 0xFFFF)
        length = np.minimum(pointer >> 16, offset + size - start)
    return table.encode(slices(memory.data, start, start + length.clip(0, _LONGEST_NAME)))
