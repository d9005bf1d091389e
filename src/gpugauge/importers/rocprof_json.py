"""The JSON of rocprofv3. Its command line and settings are not read."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers, label_codes, same_label
from gpugauge.columns.codes import relabelled
from gpugauge.importers import amd
from gpugauge.importers.plumbing.json_stream import JsonStream, open_json
from gpugauge.importers.plumbing.text import LARGEST
from gpugauge.importers.protocol import TraceFile
from gpugauge.importers.records import Records
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import Batch

Number = Annotated[int, Meta(ge=0, lt=LARGEST)]

_TIMED = ["thread", "start_ns", "end_ns", "correlation"]
_OPERATION_BITS = 20


class Handle(Struct, gc=False, frozen=True):
    handle: Number = 0


class Correlation(Struct, gc=False, frozen=True):
    internal: Number = 0


class Size(Struct, gc=False, frozen=True):
    x: Number = 0
    y: Number = 0
    z: Number = 0


class Record(Struct, gc=False, kw_only=True):
    """An API call or a marker, and what every other record has too."""

    kind: Number = 0
    operation: Number = 0
    thread_id: Number | None = None
    correlation_id: Correlation = Correlation()
    start_timestamp: Number | None = None
    end_timestamp: Number | None = None


class DispatchInfo(Struct, gc=False):
    agent_id: Handle
    queue_id: Handle
    kernel_id: Number
    group_segment_size: Number | None = None
    workgroup_size: Size = Size()
    grid_size: Size = Size()


class Dispatch(Record, gc=False, kw_only=True):
    dispatch_info: DispatchInfo


class Copy(Record, gc=False, kw_only=True):
    src_agent_id: Handle
    dst_agent_id: Handle
    bytes: Number | None = None


class Symbol(Struct, gc=False):
    kernel_id: Number
    kernel_name: str | None = None
    formatted_kernel_name: str | None = None
    arch_vgpr_count: Number | None = None


class Operations(Struct):
    """The names behind the `kind` and `operation` of records."""

    operations: list[str] = []


class Message(Struct, gc=False):
    """A marker's text, by the correlation id of its record."""

    key: Number
    value: str


class Agent(amd.Agent):
    id: Handle = Handle()
    logical_node_id: Annotated[int, Meta(ge=0, lt=1 << 31)] | None = None


class Node(Struct, frozen=True):
    hostname: str | None = None
    system_name: str | None = None
    release: str | None = None
    hardware_name: str | None = None


class Metadata(Struct):
    pid: Number | None = None
    node: Node = Node()


_RECORDS: dict[str, type[Record]] = {
    "kernel_dispatch": Dispatch,
    "memory_copy": Copy,
    "hip_api": Record,
    "marker_api": Record,
}


@dataclass
class _Process:
    """One entry of the document's list."""

    metadata: Metadata = field(default_factory=Metadata)
    agents: dict[int, Agent] = field(default_factory=dict)
    symbols: dict[int, Symbol] = field(default_factory=dict)
    kinds: list[Operations] = field(default_factory=list)
    messages: dict[int, str] = field(default_factory=dict)
    records: defaultdict[str, list[pa.Table]] = field(default_factory=lambda: defaultdict(list))

    def operation_name(self, code: int) -> str:
        kind, operation = divmod(code, 1 << _OPERATION_BITS)
        names = self.kinds[kind].operations if kind < len(self.kinds) else []
        return names[operation] if operation < len(names) else f"operation {kind}.{operation}"

    def kernel_name(self, kernel_id: int) -> str:
        symbol = self.symbols.get(kernel_id)
        name = symbol and (symbol.formatted_kernel_name or symbol.kernel_name)
        return amd.kernel_name(name) if name else f"kernel {kernel_id}"


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    processes: list[_Process] = []
    with open_json(file, source) as document:
        for _ in _values_of(document, "rocprofiler-sdk-tool"):
            for _ in document.elements():
                processes.append(_Process())
                _walk(document, processes[-1])
    records = Records()
    devices: dict[int, Device] = {}
    source.records = sum(
        len(rows) for entry in processes for parts in entry.records.values() for rows in parts
    )
    for process in processes:
        _add_rows(process, records, devices)
        node = process.metadata.node
        source.host, source.architecture = node.hostname, node.hardware_name
        source.os = " ".join(filter(None, (node.system_name, node.release))) or None
    source.devices = list(devices.values())
    yield from amd.batches(records, source)


def _values_of(document: JsonStream, *wanted: str) -> Iterator[str]:
    for key in document.keys():  # noqa: SIM118
        if key in wanted:
            yield key
        else:
            document.skip()


def _walk(document: JsonStream, process: _Process) -> None:
    parts = ("metadata", "agents", "kernel_symbols", "strings", "buffer_records", "callback_records")
    for key in _values_of(document, *parts):
        if key == "metadata":
            process.metadata = document.value(Metadata)
        elif key == "agents":
            for agents in document.pieces(Agent):
                process.agents.update((agent.id.handle, agent) for agent in agents)
        elif key == "kernel_symbols":
            for symbols in document.pieces(Symbol):
                process.symbols.update((symbol.kernel_id, symbol) for symbol in symbols)
        elif key == "strings":
            _walk_strings(document, process)
        elif key == "callback_records":
            for _ in document.keys():  # noqa: SIM118
                document.skip()  # list by list, since counters can be too many to skip as one value
        else:
            for name in _values_of(document, *_RECORDS):
                for piece in document.pieces(_RECORDS[name]):
                    process.records[name].append(_columns(piece, name))


def _walk_strings(document: JsonStream, process: _Process) -> None:
    for key in _values_of(document, "buffer_records", "marker_api"):
        if key == "buffer_records":
            process.kinds = document.value(list[Operations])
        else:
            for messages in document.pieces(Message):
                process.messages.update((message.key, message.value) for message in messages)


def _columns(records: list[Any], name: str) -> pa.Table:
    lists = {
        "thread": [record.thread_id for record in records],
        "start_ns": [record.start_timestamp for record in records],
        "end_ns": [record.end_timestamp for record in records],
        "correlation": [record.correlation_id.internal for record in records],
    }
    if name == "kernel_dispatch":
        return _table(lists | _dispatch_lists([record.dispatch_info for record in records]))
    lists["kind"] = [record.kind for record in records]
    lists["operation"] = [record.operation for record in records]
    if name == "memory_copy":
        lists["origin"] = [record.src_agent_id.handle for record in records]
        lists["destination"] = [record.dst_agent_id.handle for record in records]
        lists["bytes"] = [record.bytes for record in records]
    return _table(lists)


def _dispatch_lists(infos: list[DispatchInfo]) -> dict[str, list[Any]]:
    lists: dict[str, list[Any]] = {
        "agent": [info.agent_id.handle for info in infos],
        "queue": [info.queue_id.handle for info in infos],
        "kernel": [info.kernel_id for info in infos],
        "shared_bytes": [info.group_segment_size for info in infos],
    }
    for name, sizes in ("grid", [i.grid_size for i in infos]), ("block", [i.workgroup_size for i in infos]):
        lists[f"{name}_x"] = [size.x for size in sizes]
        lists[f"{name}_y"] = [size.y for size in sizes]
        lists[f"{name}_z"] = [size.z for size in sizes]
    return lists


def _table(lists: dict[str, list[Any]]) -> pa.Table:
    return pa.table({name: pa.array(values, pa.int64()) for name, values in lists.items()})


def _add_rows(process: _Process, records: Records, devices: dict[int, Device]) -> None:
    for name in sorted(process.records):
        rows = pa.concat_tables(process.records.pop(name))
        common = {column: rows[column] for column in _TIMED}
        common["pid"] = pa.repeat(pa.scalar(process.metadata.pid, pa.int64()), len(rows))
        if name == "kernel_dispatch":
            records.add("work", pa.table(common | _kernels(rows, process, devices)))
        elif name == "memory_copy":
            records.add("work", _copies(rows, common, process, devices))
        elif name == "hip_api":
            records.add("calls", pa.table({**common, "name": _operations(rows, process)}))
        else:
            text = relabelled(common.pop("correlation"), process.messages.get)
            records.add("annotations", pa.table({**common, "name": text}).filter(text.is_valid()))


def _operations(rows: pa.Table, process: _Process) -> pa.DictionaryArray:
    low = (1 << _OPERATION_BITS) - 1
    code = (integers(rows["kind"]) & low) << _OPERATION_BITS | integers(rows["operation"]) & low
    return relabelled(pa.array(code), process.operation_name)


def _kernels(rows: pa.Table, process: _Process, devices: dict[int, Device]) -> dict[str, Any]:
    grid, block = (np.column_stack([rows[f"{size}_{axis}"] for axis in "xyz"]) for size in ("grid", "block"))
    codes, kernel_ids = label_codes(rows["kernel"])
    symbols = map(process.symbols.get, map(int, kernel_ids))
    return {
        **amd.launch_shape(grid, block),
        "device": _device_indices(integers(rows["agent"]), process, devices),
        "queue": amd.queue_names(rows["queue"]),
        "name": relabelled(rows["kernel"], process.kernel_name),
        "kind": same_label("kernel", len(rows)),
        "registers": pa.array([symbol and symbol.arch_vgpr_count for symbol in symbols], pa.int64()).take(
            codes
        ),
        "shared_bytes": rows["shared_bytes"],
    }


def _copies(
    rows: pa.Table, common: dict[str, Any], process: _Process, devices: dict[int, Device]
) -> pa.Table:
    copies = amd.copy_columns(_operations(rows, process))
    agent = amd.copying_agent(copies, integers(rows["origin"]), integers(rows["destination"]))
    on_gpu = pa.table({**common, **copies, "bytes": rows["bytes"]}).filter(agent >= 0)
    return on_gpu.append_column("device", pa.array(_device_indices(agent[agent >= 0], process, devices)))


def _device_indices(handles: Ints, process: _Process, devices: dict[int, Device]) -> Ints:
    """The `device` column from a process's agent handles. Adds those agents to `devices`."""
    distinct, which = np.unique(handles, return_inverse=True)
    found = [_device(process.agents.get(int(handle)), int(handle)) for handle in distinct]
    devices.update((device.index, device) for device in found)
    return np.array([device.index for device in found], np.int64)[which]


def _device(agent: Agent | None, handle: int) -> Device:
    agent = agent or Agent()
    return agent.device(handle % (1 << 31) if agent.logical_node_id is None else agent.logical_node_id)
