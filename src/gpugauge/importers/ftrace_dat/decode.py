"""Takes the GPU events' fields out of records."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.importers.drm.events import TRACEPOINTS, UNNAMED_RING, Events, Names, joined, make_events
from gpugauge.importers.drm.trace import Trace
from gpugauge.importers.ftrace_dat.formats import EventFormat, Field
from gpugauge.importers.ftrace_dat.pages import Memory

_LONGEST_NAME = 64
_THREAD = "common_pid"


def decode(
    memory: Memory, offset: Ints, size: Ints, time_ns: Ints, formats: dict[int, EventFormat], trace: Trace
) -> Events:
    """Count all the records, and give those of the GPU."""
    whole = size >= 2
    offset, size, time_ns = offset[whole], size[whole], time_ns[whole]
    ids = memory.numbers(offset, 2)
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
        else memory.numbers(offset + field.offset, field.size)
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
        addresses, index = np.unique(memory.numbers(at, field.size), return_inverse=True)
        return table.encode([f"{UNNAMED_RING}{address:x}".encode() for address in addresses.tolist()], index)
    if field.form == "array":
        start, length = at, np.full(len(at), field.size)
    else:
        pointer = memory.numbers(at, 4).astype(np.int64)
        start = (at + 4 if field.form == "__rel_loc" else offset) + (pointer & 0xFFFF)
        length = np.minimum(pointer >> 16, offset + size - start)
    width = int(np.clip(length.max(initial=1), 1, _LONGEST_NAME))
    every = np.lib.stride_tricks.sliding_window_view(
        np.frombuffer(memory.data + bytes(width), np.uint8), width
    )
    letters = every[np.minimum(start, len(memory.data))] * (np.arange(width) < length[:, None])
    cells = pa.Array.from_buffers(
        pa.binary(width), len(at), [None, pa.py_buffer(letters)]
    ).dictionary_encode()
    names = [name.partition(b"\0")[0] for name in cells.dictionary.to_pylist()]
    return table.encode(names, cells.indices.to_numpy())
