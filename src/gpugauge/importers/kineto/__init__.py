"""PyTorch profiler (Kineto) traces: Chrome JSON, from 2021 on, for NVIDIA, AMD, Intel and MTIA."""

import copy
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from msgspec import Struct, field, structs

from gpugauge.importers import amd
from gpugauge.importers.kineto.events import USUAL_EVENT, Events
from gpugauge.importers.kineto.fields import Event
from gpugauge.importers.kineto.rank import add_rank, with_shapes
from gpugauge.importers.plumbing.json_stream import JsonStream, open_json
from gpugauge.importers.plumbing.text import LARGEST
from gpugauge.importers.protocol import AMD, NVIDIA, TraceFile, gpu, wall_clock
from gpugauge.importers.records import Records
from gpugauge.model.source import Clock, Device, Process, Source
from gpugauge.model.tables import Batch
from gpugauge.model.units import listed

_VENDOR_IDS: dict[str | None, int] = {"CUDA": NVIDIA, "HIP": AMD}
# Older traces count from the epoch. Newer ones count from a base that is at most three months back.
_EARLIEST_EPOCH_NS = 10**18
_OF_2021 = {"Operator", "Runtime", "Kernel"}
# A text whose first quote is followed by neither a key nor the end of its object, up to the key that is next.
_TEXT_WITH_QUOTES = re.compile(
    rb'("(?:name|CallFrom|Call stack)":\s*")'
    rb'((?:[^"\\]++|\\.)*+"(?!\s*(?:,\s*"[^"]*"\s*:|\}\s*[,}\]])).{0,8000}?)'
    rb'(?=",\s*"(?:pid|Ev Idx|Python [a-z ]+)"\s*:|"\s*\n\s*\})'
)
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


def read(file: TraceFile, source: Source) -> Iterator[Batch | Source]:
    events = Events()
    header: dict[str, Any] = {}
    with open_json(file, source, _escape_quotes) as document:
        _walk(document, events, header)
    events.finish()
    _describe(source, events, header)
    # Until 2022, annotations were filed among the operators.
    marks_annotations = "user_annotation" in events.categories or not events.categories & _OF_2021
    labels = list(events.ranks) or [None]
    sources = [source, *(copy.deepcopy(source) for _ in labels[1:])]
    for label, rank, own in zip(labels, _ranks(labels, source.rank), sources, strict=True):
        if own is not source:
            own.records, own.warnings = None, []
            yield own
        records = Records()
        if (stacks := add_rank(events.ranks[label], records, marks_annotations)) is not None:
            yield Batch("stacks", stacks)
        if own.api == "HIP":
            amd.mend(records, own)
        own.rank = rank
        own.devices = _devices(header.get("deviceProperties") or [], own.api, records.devices())
        if label is not None:  # the header is that of one rank alone
            own.devices = [structs.replace(device, uuid=None) for device in own.devices]
        for table, rows in records.batches(own, _why_no_work(own, events)):
            yield Batch(table, with_shapes(rows))
        if len(own.processes) > 1 and len(own.devices) > 1:  # several ranks, merged without labels
            own.rank = None
        own.clock = _on_wall_clock(own, header.get("baseTimeNanoseconds")) or own.clock


def _escape_quotes(events: bytearray) -> bytes:
    """Escapes the quotes that PyTorch leaves bare inside names. Valid JSON comes back unchanged."""
    return _TEXT_WITH_QUOTES.sub(
        lambda found: found[1] + re.sub(rb'(\\.)|"', lambda part: part[1] or rb"\"", found[2]), events
    )


def _ranks(labels: Sequence[str | None], of_header: int | None) -> list[int | None]:
    """The rank for each label of a merged trace: the one number that differs in labels like "[TP01-DP00]"."""
    numbers = [re.findall(r"\d{1,9}", label or "") for label in labels]
    columns = list(zip_longest(*numbers))
    differing = [column for column in columns if len(set(column)) > 1] or columns
    if len(differing) != 1:
        return [of_header] if len(labels) == 1 else [None] * len(labels)
    return [None if number is None else int(number) for number in differing[0]]


def _why_no_work(source: Source, events: Events) -> str:
    if not source.complete:
        return _CUT_BEFORE_WORK
    if unread := events.unread_categories():
        return f"{_NO_WORK} Its events in these categories were not read: {listed(unread)}."
    return _NO_WORK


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
    on_amd = header.get("hip_runtime_version") and "HIP"
    source.api = "MTIA" if "mtia_ccp_events" in events.categories else events.api or on_amd or None
    version = header.get("hip_runtime_version") or header.get("cuda_runtime_version")
    source.api_version = str(version) if version else None


def _devices(known: list[_DeviceProperties], api: str | None, used: list[int]) -> list[Device]:
    by_id = {entry.id: entry for entry in known}
    if api == "HIP":
        # AMD's events number the CPUs along with the GPUs, and the list does not. So an event's number says
        # nothing about which entry is meant, and only what all entries share is known.
        models = {(entry.name, entry.memory_bytes) for entry in known}
        name, memory_bytes = models.pop() if len(models) == 1 else (None, None)
        by_id = dict.fromkeys(used, _DeviceProperties(name=name, memory_bytes=memory_bytes))
    entries = {index: by_id.get(index, _DeviceProperties()) for index in used}
    return [
        gpu(
            _VENDOR_IDS.get(api),
            index=index,
            name=one.name or None,
            uuid=one.uuid or None,
            memory_bytes=one.memory_bytes,
        )
        for index, one in entries.items()
    ]


def _on_wall_clock(source: Source, base_ns: Decimal | None) -> Clock | None:
    """The source's clock as one that its host's traces share, if the trace says when it began."""
    origin_ns = source.clock.origin_ns if source.clock else 0
    if origin_ns >= _EARLIEST_EPOCH_NS:
        return wall_clock(origin_ns, source.host)
    has_base = base_ns and base_ns.is_finite() and 0 < base_ns < LARGEST
    return wall_clock(origin_ns + int(base_ns or 0), source.host) if has_base else None
