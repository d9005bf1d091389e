"""A Kineto trace as a whole: its events, and what its other keys say about the machine and the job."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from msgspec import Struct, field

from gpugauge.importers.kineto.events import USUAL_EVENT, Events
from gpugauge.importers.kineto.fields import Event
from gpugauge.importers.plumbing.decimals import LARGEST
from gpugauge.importers.plumbing.json_stream import JsonStream, open_json
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.source import VENDORS, Clock, Device, Process, Source
from gpugauge.model.tables import Batch

_VENDOR_IDS: dict[str | None, int] = {"CUDA": 0x10DE, "HIP": 0x1002}
# Older traces count from the epoch. Newer ones count from a base that is at most three months back.
_EARLIEST_EPOCH_NS = 10**18
_NO_WORK = (
    "The trace holds no kernels, copies or memsets. Record it with "
    "torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])."
)
_CUT_BEFORE_WORK = "The file ends before the GPU's events, which come after the operators. Record it again."


class _DeviceProperties(Struct):
    id: int | None = None
    name: str | None = None
    uuid: str | None = None
    memory_bytes: int | None = field(name="totalGlobalMem", default=None)


class _Job(Struct):
    rank: int | None = None
    world_size: int | None = None


# The other keys are not read. They hold paths, user names and log lines.
_HEADER: dict[str, Any] = {
    "deviceProperties": list[_DeviceProperties],
    "distributedInfo": _Job,
    "baseTimeNanoseconds": Decimal,
    "host_name": str,
    "cuda_runtime_version": int | str,
    "hip_runtime_version": int | str,
}


def read_document(file: TraceFile, source: Source) -> Iterator[Batch]:
    events = Events()
    header: dict[str, Any] = {}
    with open_json(file, source) as document:
        _walk(document, events, header)
    events.finish()
    _describe(source, events, header)
    yield from events.records.batches(source)
    assert source.clock is not None
    _tie_to_wall_clock(source.clock, header.get("baseTimeNanoseconds"), source.host)


def _walk(document: JsonStream, events: Events, header: dict[str, Any]) -> None:
    for key in ["traceEvents"] if document.at_array() else document.keys():
        if key == "traceEvents":
            for piece in document.pieces(Event, USUAL_EVENT):
                events.add(piece)
        elif key in _HEADER:
            header[key] = document.value(_HEADER[key] | None)
        else:
            document.skip()


def _describe(source: Source, events: Events, header: dict[str, Any]) -> None:
    job = header.get("distributedInfo") or _Job()
    # A process that has not joined a group writes rank -1.
    source.rank = job.rank if job.rank is not None and job.rank >= 0 else None
    source.world_size = job.world_size if job.world_size and job.world_size > 0 else None
    source.host = header.get("host_name") or None
    source.records = events.count
    source.processes = [Process(pid, name) for pid, name in events.process_names.items() if pid is not None]
    source.api = events.api
    version = header.get("hip_runtime_version") or header.get("cuda_runtime_version")
    source.api_version = str(version) if version else None
    source.devices = _devices(header.get("deviceProperties") or [], events)
    if not events.records.devices():
        source.no_work_reason = _NO_WORK if source.complete else _CUT_BEFORE_WORK


def _devices(listed: list[_DeviceProperties], events: Events) -> list[Device]:
    by_id = {entry.id: entry for entry in listed}
    if events.api == "HIP":
        # AMD's events number the CPUs along with the GPUs, and the list does not. So an event's number says
        # nothing about which entry is meant, and only what all entries share is known.
        models = {(entry.name, entry.memory_bytes) for entry in listed}
        name, memory_bytes = models.pop() if len(models) == 1 else (None, None)
        by_id = dict.fromkeys(
            events.records.devices(), _DeviceProperties(name=name, memory_bytes=memory_bytes)
        )
    vendor_id = _VENDOR_IDS.get(events.api)
    return [
        Device(
            index=index,
            name=entry.name or None,
            uuid=entry.uuid or None,
            memory_bytes=entry.memory_bytes,
            vendor=VENDORS.get(vendor_id or 0),
            vendor_id=vendor_id,
        )
        for index in events.records.devices()
        for entry in [by_id.get(index, _DeviceProperties())]
    ]


def _tie_to_wall_clock(clock: Clock, base_ns: Decimal | None, host: str | None) -> None:
    if clock.origin_ns < _EARLIEST_EPOCH_NS:
        if not (base_ns and base_ns.is_finite() and 0 < base_ns < LARGEST):
            return
        clock.origin_ns += int(base_ns)
    clock.origin_unix_ns = clock.origin_ns
    clock.domain = host and f"unix {host}"
