"""The parts of rocprofv3's JSON that are read. The command line and the settings are not among them."""

from typing import Annotated

from msgspec import Meta, Struct

from gpugauge.importers import amd
from gpugauge.importers.plumbing.decimals import LARGEST

Number = Annotated[int, Meta(ge=0, lt=LARGEST)]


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
