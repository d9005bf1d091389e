"""Perfetto's protobuf format, as track events.

Fields are encoded a column at a time, since a message object for each row is many times slower.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.reports.exports.events import Events, Lane
from gpugauge.reports.exports.pieces import (
    Chunks,
    Piece,
    concatenate,
    of_cells,
    optional,
    size,
    write_encoded,
)

_VARINT, _FIXED64, _SIZED = 0, 1, 2

Numbers: TypeAlias = NDArray[Any] | pa.Array

# Field numbers from perfetto_trace.proto, under the names that they have there.


class TracePacket(IntEnum):
    TIMESTAMP = 8
    TRUSTED_PACKET_SEQUENCE_ID = 10
    TRACK_EVENT = 11
    INTERNED_DATA = 12
    SEQUENCE_FLAGS = 13
    TRACK_DESCRIPTOR = 60


class TrackEvent(IntEnum):
    CATEGORY_IIDS = 3
    DEBUG_ANNOTATIONS = 4
    TYPE = 9
    NAME_IID = 10
    TRACK_UUID = 11
    DOUBLE_COUNTER_VALUE = 44
    FLOW_IDS = 47


class TrackDescriptor(IntEnum):
    UUID = 1
    NAME = 2
    PARENT_UUID = 5
    COUNTER = 8
    CHILD_ORDERING = 11
    SIBLING_ORDER_RANK = 12


class DebugAnnotation(IntEnum):
    NAME_IID = 1
    BOOL_VALUE = 2
    UINT_VALUE = 3
    INT_VALUE = 4
    DOUBLE_VALUE = 5
    STRING_VALUE_IID = 17


class InternedData(IntEnum):
    EVENT_CATEGORIES = 1
    EVENT_NAMES = 2
    DEBUG_ANNOTATION_NAMES = 3
    DEBUG_ANNOTATION_STRING_VALUES = 29


_PACKET_OF_TRACE = 1
_IID, _INTERNED_TEXT = 1, 2
_EVENT_TYPES = {"slice": 1, "end": 2, "instant": 3, "counter": 4}
_STATE_CLEARED = 1
_EXPLICIT_ORDER = 3


def write_perfetto(stream: Iterable[Events], out: BinaryIO) -> None:
    write_encoded(_encode, stream, out)


def _encode(events: Events) -> Chunks:
    is_counter = events.shape == "counter"
    parts = [_descriptors(lane, is_counter) for lane in events.places.new_lanes]
    if is_counter:
        value = fixed64(TrackEvent.DOUBLE_COUNTER_VALUE, events.details["value"])
        parts.append(_event(events, "counter", events.start, value))
    else:
        # Perfetto keeps the file's order for equal times, so each end follows its own beginning.
        ends = _event(events, "end", events.end, []) if events.shape == "slice" else []
        beginnings = _event(events, events.shape, events.start, _description(events))
        parts += [_interned_texts(events), beginnings + ends]
    return [concatenate(pieces) for pieces in parts]


def _packet(fields: list[Piece]) -> list[Piece]:
    return message(_PACKET_OF_TRACE, varint(TracePacket.TRUSTED_PACKET_SEQUENCE_ID, 1) + fields)


def _descriptors(lane: Lane, is_counter: bool) -> list[Piece]:
    """The packets that declare a lane. Perfetto draws lanes with one name and parent as one track."""
    group = [
        *varint(TrackDescriptor.UUID, lane.group_id),
        *string(TrackDescriptor.NAME, lane.track.group),
        *varint(TrackDescriptor.CHILD_ORDERING, _EXPLICIT_ORDER),
    ]
    own = [
        *varint(TrackDescriptor.UUID, lane.id),
        *string(TrackDescriptor.NAME, lane.track.name),
        *varint(TrackDescriptor.PARENT_UUID, lane.group_id),
        *varint(TrackDescriptor.SIBLING_ORDER_RANK, lane.id),
        *(message(TrackDescriptor.COUNTER, []) if is_counter else []),
    ]
    described = [group, own] if lane.opens_group else [own]
    return [piece for fields in described for piece in _packet(message(TracePacket.TRACK_DESCRIPTOR, fields))]


def _event(events: Events, kind: str, time_ns: Ints, fields: list[Piece]) -> list[Piece]:
    place = varint(TrackEvent.TYPE, _EVENT_TYPES[kind]) + varint(TrackEvent.TRACK_UUID, events.places.lane_id)
    return _packet(varint(TracePacket.TIMESTAMP, time_ns) + message(TracePacket.TRACK_EVENT, place + fields))


def _description(events: Events) -> list[Piece]:
    """The fields of a beginning. Texts go by the numbers that `_interned_texts` gives them, from 1."""
    fields = varint(TrackEvent.NAME_IID, pc.add(events.name.indices, 1))
    fields += varint(TrackEvent.CATEGORY_IIDS, pc.add(events.category.indices, 1))
    if events.arrow is not None:
        fields += fixed64(TrackEvent.FLOW_IDS, events.arrow)
    next_text = 1
    for name_iid, column in enumerate(events.details.values(), 1):
        if pa.types.is_dictionary(column.type):
            value = varint(DebugAnnotation.STRING_VALUE_IID, pc.add(column.indices, next_text))
            next_text += len(column.dictionary)
        elif pa.types.is_boolean(column.type):
            value = varint(DebugAnnotation.BOOL_VALUE, column.cast(pa.int8()))
        elif pa.types.is_floating(column.type):
            value = fixed64(DebugAnnotation.DOUBLE_VALUE, column.cast(pa.float64()))
        else:
            unsigned = pa.types.is_unsigned_integer(column.type)
            value = varint(DebugAnnotation.UINT_VALUE if unsigned else DebugAnnotation.INT_VALUE, column)
        name = varint(DebugAnnotation.NAME_IID, name_iid)
        fields += optional(message(TrackEvent.DEBUG_ANNOTATIONS, name + value))
    return fields


def _interned_texts(events: Events) -> list[Piece]:
    """A packet that numbers this batch's texts and clears the earlier ones, so that no table grows."""
    values = [column.dictionary for column in events.details.values() if pa.types.is_dictionary(column.type)]
    tables = {
        InternedData.EVENT_NAMES: events.name.dictionary,
        InternedData.EVENT_CATEGORIES: events.category.dictionary,
        InternedData.DEBUG_ANNOTATION_NAMES: pa.array(list(events.details), pa.string()),
        InternedData.DEBUG_ANNOTATION_STRING_VALUES: pa.chunked_array(values, pa.string()).combine_chunks(),
    }
    entries: list[Piece] = []
    for field, texts in tables.items():
        numbered = varint(_IID, np.arange(len(texts)) + 1) + string(_INTERNED_TEXT, texts)
        entries.append(bytes(concatenate(message(field, numbered))))
    cleared = varint(TracePacket.SEQUENCE_FLAGS, _STATE_CLEARED)
    return _packet(cleared + message(TracePacket.INTERNED_DATA, entries))


def varint(field: int, values: int | Numbers) -> list[Piece]:
    """An integer, bool or enum field, which is left out where it is null."""
    return optional([_tag(field, _VARINT), _varints(values)])


def fixed64(field: int, values: Numbers) -> list[Piece]:
    """A fixed64 or double field, from numbers that are 8 bytes wide."""
    numbers, valid = _unpack(values)
    cells = numbers.astype(numbers.dtype.newbyteorder("<")).view(np.uint8).reshape(-1, 8)
    return optional([_tag(field, _FIXED64), of_cells(cells, valid)])


def string(field: int, text: str | pa.Array) -> list[Piece]:
    return message(field, [text.encode() if isinstance(text, str) else text.cast(pa.large_binary())])


def message(field: int, pieces: list[Piece]) -> list[Piece]:
    return [_tag(field, _SIZED), _varints(sum(size(piece) for piece in pieces)), *pieces]


def _tag(field: int, wire_type: int) -> bytes:
    return _one_varint(field << 3 | wire_type)


def _one_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _one_varint(value >> 7)


def _varints(values: int | Numbers) -> Piece:
    if isinstance(values, int):
        return _one_varint(values)
    numbers, valid = _unpack(values)
    numbers = numbers.astype(np.uint64)
    # A varint may be padded with zero digits, which lets all of a column have one width.
    width = len(_one_varint(int(numbers.max(initial=0))))
    cells = np.empty((len(numbers), width), np.uint8)
    for digit in range(width - 1):
        cells[:, digit] = numbers.astype(np.uint8) | 0x80
        numbers >>= np.uint64(7)
    cells[:, -1] = numbers
    return of_cells(cells, valid)


def _unpack(values: Numbers) -> tuple[NDArray[Any], pa.BooleanArray | None]:
    if isinstance(values, np.ndarray):
        return values, None
    if not values.null_count:
        return values.to_numpy(), None
    return values.fill_null(0).to_numpy(), values.is_valid()
