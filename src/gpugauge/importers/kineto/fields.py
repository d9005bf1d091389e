"""Kineto's events, and their fields as columns. This is the one step that touches each event in Python."""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import pyarrow as pa
from msgspec import Meta, Raw, Struct, defstruct, field, structs

from gpugauge.importers.plumbing.arrays import as_strings
from gpugauge.importers.plumbing.json_stream import decode_all
from gpugauge.model.tables import LABEL

T = TypeVar("T")
Fields = dict[str, pa.Array]

_I64, _TEXT, _FLOAT, _INTEGERS = pa.int64(), pa.string(), pa.float64(), pa.list_(pa.int64())
# Sends and receives are numbered apart from their group's collectives.
_POINT_TO_POINT = re.compile("send|recv", re.IGNORECASE)
_BYTES = pa.dictionary(pa.int32(), pa.binary())
# As in "[TP01] 4242", "rank1_4242" and "4242_1".
_RANK_LABEL = re.compile(r"^\[[^]]*\]|(?i:rank)[ _:-]?\d+|(?<=\d)_\d+$")
_Size = Annotated[int, Meta(ge=-(1 << 32), le=1 << 32)]
_XYZ = tuple[_Size, _Size, _Size] | None


class Event(Struct, gc=False):
    ph: str | None = "X"  # "X" has a duration, "M" names a process or a thread
    cat: str | None = None
    name: str | None = None
    # Either can be text: "stream 7", "Spans", or a thread id in quotes.
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Raw = Raw(b"null")
    dur: float | None = None
    # Decoded later, once the category is known, since each gives the keys its own meanings.
    args: Raw = Raw(b"{}")


class CallArgs(Struct, gc=False, frozen=True):
    correlation: int | None = None


class WorkArgs(CallArgs, gc=False, frozen=True):
    device: int | None = None
    stream: int | str | None = None
    bytes: int | None = None
    grid: _XYZ = None
    block: _XYZ = None
    registers: int | None = field(name="registers per thread", default=None)
    shared_bytes: int | None = field(name="shared memory", default=None)
    graph: int | None = field(name="graph id", default=None)
    collective: str | None = field(name="Collective name", default=None)
    group: str | int | None = field(name="Process Group Name", default=None)
    sequence: int | None = field(name="Seq", default=None)


class MtiaArgs(WorkArgs, gc=False, frozen=True):
    direction: str | None = None
    size: int | None = None


class OperatorArgs(Struct, gc=False, frozen=True):
    dims: Raw = field(name="Input Dims", default=Raw(b"null"))
    types: Raw = field(name="Input type", default=Raw(b"null"))
    sequence: int | None = field(name="Sequence number", default=None)
    forward_thread: int | None = field(name="Fwd thread id", default=None)


class PythonArgs(Struct, gc=False, frozen=True):
    caller: str | None = field(name="CallFrom", default=None)


class _ProcessArgs(Struct):
    name: str | None = None


def event_of(category: str, args: type | None) -> type:
    """A type for the events of one category, with its `args` typed, so that they decode in one pass."""
    shared = [
        (entry.name, entry.type, entry.default)
        for entry in structs.fields(Event)
        if entry.name not in ("ph", "cat", "args")
    ]
    own = [("args", args, args())] if args else []
    return defstruct(
        "Event", [("ph", Literal["X"], "X"), *shared, *own], tag_field="cat", tag=category, gc=False
    )


def ignored(category: str) -> type:
    """A type for the events of a category whose fields are not read."""
    return defstruct("Ignored", [], tag_field="cat", tag=category, gc=False)


def _arguments(events: list[Event], kind: type[T]) -> list[T]:
    arguments: list[Any] = [event.args for event in events]
    return decode_all(arguments, kind) if isinstance(arguments[0], Raw) else arguments


def process_names(events: list[Event]) -> dict[int | None, str | None]:
    naming = [event for event in events if event.name == "process_name"]
    arguments = decode_all([event.args for event in naming], _ProcessArgs)
    return {_number(event.pid): args.name for event, args in zip(naming, arguments, strict=True)}


def joined_starts(events: list[Event]) -> bytes:
    """Each `ts` as it is written, with a comma after it."""
    return b",".join([event.ts for event in events]) + b","


def _span_fields(events: list[Event]) -> Fields:
    return {
        "name": pa.array([event.name for event in events], LABEL),
        "dur": pa.array([event.dur for event in events], _FLOAT),
    }


def _process_fields(events: list[Event]) -> Fields:
    """`pid`, and `rank` where a tool that merged several traces wrote a label into the pid."""
    pids = [event.pid for event in events]
    with suppress(struct.error):
        return {"pid": _packed(pids)}
    ranks = {
        pid: label[0] for pid in set(pids) if isinstance(pid, str) and (label := _RANK_LABEL.search(pid))
    }
    return {"pid": _numbers(pids), "rank": pa.array([ranks.get(str(pid)) for pid in pids], LABEL)}


def host_fields(events: list[Event]) -> Fields:
    thread = _numbers([event.tid for event in events])
    return {**_span_fields(events), **_process_fields(events), "thread": thread}


def call_fields(events: list[Event]) -> Fields:
    arguments = _arguments(events, CallArgs)
    return {**host_fields(events), "correlation": _numbers([args.correlation for args in arguments])}


def operator_fields(events: list[Event]) -> Fields:
    arguments = _arguments(events, OperatorArgs)
    fields = host_fields(events)
    if any([args.sequence is not None for args in arguments]):  # noqa: C419
        fields["sequence"] = _numbers([args.sequence for args in arguments])
        fields["forward_thread"] = _numbers([args.forward_thread for args in arguments])
    if max(map(len, [args.types for args in arguments])) > len("null"):
        # As JSON until `rank.with_shapes`, since only the few operators that launch work need theirs read.
        inputs = pa.array([b"[%b,%b]" % (args.dims, args.types) for args in arguments], _BYTES)
        fields["shapes"] = pa.DictionaryArray.from_arrays(inputs.indices, as_strings(inputs.dictionary))
    return fields


def python_fields(events: list[Event]) -> Fields:
    callers = [args.caller for args in _arguments(events, PythonArgs)]
    return host_fields(events) | ({"caller": pa.array(callers, LABEL)} if any(callers) else {})


def mtia_fields(events: list[Event]) -> Fields:
    arguments = _arguments(events, MtiaArgs)
    return {
        **_work_fields(events, arguments),
        "bytes": _numbers([args.size for args in arguments]),
        "direction": pa.array([args.direction for args in arguments], LABEL),
    }


def transfer_fields(events: list[Event]) -> Fields:
    arguments = _arguments(events, WorkArgs)
    return {**_work_fields(events, arguments), "bytes": _numbers([args.bytes for args in arguments])}


def kernel_fields(events: list[Event]) -> Fields:
    arguments = _arguments(events, WorkArgs)
    fields = {
        **_work_fields(events, arguments),
        "grid": pa.array([args.grid for args in arguments], _INTEGERS),
        "block": pa.array([args.block for args in arguments], _INTEGERS),
        "registers": _numbers([args.registers for args in arguments]),
        "shared_bytes": _numbers([args.shared_bytes for args in arguments]),
    }
    groups = [None if args.group is None else str(args.group) for args in arguments]
    if any(groups):
        fields["collective_group"] = pa.array(groups, _TEXT)
        fields["collective_sequence"] = _numbers([_collective_sequence(args) for args in arguments])
    return fields


def _collective_sequence(args: WorkArgs) -> int | None:
    return None if args.collective and _POINT_TO_POINT.search(args.collective) else args.sequence


def _work_fields(events: list[Event], arguments: Sequence[WorkArgs]) -> Fields:
    # On a GPU event, pid and tid are the rows of a trace viewer: the device and the stream.
    process = _process_fields(events)
    device = _numbers([args.device for args in arguments])
    if device.null_count:
        device = device.fill_null(process["pid"]).fill_null(0)
    stream = _numbers([args.stream for args in arguments])
    if stream.null_count:
        stream = stream.fill_null(_numbers([event.tid for event in events]))
    return {
        **_span_fields(events),
        "viewer_row": process.pop("pid"),
        **process,
        "device": device,
        "queue": stream,
        "correlation": _numbers([args.correlation for args in arguments]),
        "graph": _numbers([args.graph or None for args in arguments]),
    }


def _packed(values: list[Any]) -> pa.Array:
    data = pa.py_buffer(struct.pack(f"{len(values)}q", *values))
    return pa.Array.from_buffers(_I64, len(values), [None, data])


def _numbers(values: list[Any]) -> pa.Array:
    # From the quickest way to the one that takes anything.
    with suppress(struct.error):
        return _packed(values)
    try:
        return pa.array(values, _I64)
    except (pa.ArrowException, OverflowError):
        distinct = {value: _number(value) for value in set(values)}
        return pa.array([distinct[value] for value in values], _I64)


def _number(value: int | str | None) -> int | None:
    """The number in text such as "stream 7" or "0x0". None if there is none, or it is beyond 64 bits."""
    if isinstance(value, str):
        found = re.search(r"0x[0-9a-fA-F]{1,16}|-?[0-9]{1,19}", _RANK_LABEL.sub("", value, count=1))
        value = int(found[0], 16 if "x" in found[0] else 10) if found else None
    return value if value is not None and abs(value) < 1 << 63 else None
