"""The events that are read, and how their payloads begin.

A field is `name:size`, in bytes or `P` for a pointer; one without a name is passed over. `*size` passes
over as many items as the field before counts. Windows lengthens payloads without raising their version, so
whatever follows the listed fields is ignored.
"""

import functools
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import UNKNOWN
from gpugauge.columns.codes import rows_by_key
from gpugauge.importers.etl.buffers import Damage, Header
from gpugauge.importers.etl.records import EVENT, POINTER_BYTES, TIME_AT, payload_starts
from gpugauge.importers.etl.rows import Events
from gpugauge.importers.plumbing.arrays import Memory, number_type

DXGKRNL = uuid.UUID("802ec45a-1e99-4b83-9920-87c98277ba9d")
DXGI = uuid.UUID("ca11c036-0102-4a2d-a6ad-f03cfed5d3c9")
_PROVIDERS = {DXGKRNL: "DxgKrnl", DXGI: "DXGI"}

# What an event says of an object's life. A rundown says only that it exists.
START, STOP, RUNDOWN = 0, 1, 2
# Types of queue packet.
QUEUE_WORK, QUEUE_FLIP, QUEUE_WAIT = (0, 8), 3, 4

_SECOND_NS = 1_000_000_000
_MAX_TRACE_SECONDS = 366 * 86_400
# A CPU's times never go back. One that lies this far outside its two neighbours has been damaged.
_MAX_DETOUR_SECONDS = 10


@dataclass(frozen=True)
class Layout:
    kind: str  # the table that its rows go to
    event: int
    versions: tuple[int, ...]
    fields: str
    constants: dict[str, int] = field(default_factory=dict)
    provider: uuid.UUID = DXGKRNL


def _lifetime(kind: str, start: int, versions: tuple[int, ...], fields: str) -> list[Layout]:
    return [
        Layout(kind, start + phase, versions, fields, {"phase": phase}) for phase in (START, STOP, RUNDOWN)
    ]


_SELECT = "adapter:P handle:P node:4"
_QUEUE = "handle:P type:4 sequence:4 :8 :4 :4 presents:4"
_PLANES = "adapter:P :4 *8 display:4 :4 count:4"
_OVERLAY = "adapter:P display:4 :4 :4 sequence:4"
_PRESENT = "user_context:4 window:P :4"

LAYOUTS = [
    *_lifetime("adapters", 24, (0,), ":P adapter:P"),
    Layout("hardware", 110, (1,), "adapter:P :4 *1 :4 :4 :4 :4 vendor:4 product:4 :4 :4 revision:4"),
    Layout("engines", 250, (0,), "adapter:P node:4 type:4"),
    *_lifetime("devices", 27, (0, 1, 2), "owner:P adapter:P :4 handle:P"),
    *_lifetime("contexts", 30, (0,), "device:P node:4 :28 handle:P"),
    # Packets name a hardware queue by its ParentDxgHwQueue, not by its hHwQueue.
    *_lifetime("hardware_queues", 422, (0,), "context:P :P handle:P"),
    Layout("selections", 23, (0,), _SELECT),
    Layout("selections", 436, (0,), _SELECT),
    Layout("dma_starts", 175, (1,), "handle:P :P type:4 id:8 sequence:4"),
    # The interrupt. DmaPacket Stop (176) comes from a deferred call, some 15 us later.
    Layout("dma_ends", 177, (1,), "handle:P type:4 id:8 :4 interrupt:4"),
    Layout("hardware_starts", 450, (0,), "handle:P id:8 :P status:4"),
    Layout("hardware_ends", 451, (0,), "handle:P id:8"),
    Layout("queue_starts", 178, (0,), _QUEUE, {"id": -1}),
    Layout("queue_starts", 178, (1,), f"{_QUEUE} :P :P id:8"),
    Layout("queue_waits", 244, (0, 1, 2), "handle:P sequence:4"),
    Layout("queue_ends", 180, (0, 1), "handle:P type:4 sequence:4"),
    Layout("presents", 184, (0,), f"{_PRESENT} :4 status:4", {"interval": -1}),
    Layout("presents", 184, (1,), f"{_PRESENT} interval:4 :4 status:4"),
    Layout("flips", 168, (0,), ":P display:4 :P interval:4"),
    Layout("flips", 252, (0,), "display:4", {"interval": -1}),
    # A flip's queue sequence is the high half of these events' 64-bit numbers.
    Layout("programmed", 116, (0,), "adapter:P display:4 sequence:4 :P :8 :12 flags:4", {"status": -1}),
    Layout("programmed", 259, (0,), _OVERLAY, {"flags": 0, "status": -1}),
    Layout("programmed", 259, (2, 3), f"{_OVERLAY} :P :8 :12 :48 :4 status:4", {"flags": 0}),
    Layout("vsyncs", 17, (0,), "adapter:P :4 :8 display:4 :4 :8 :P :4 :4 sequence:4"),
    Layout("plane_syncs", 273, (0, 1, 2, 3, 4), _PLANES, {"vertical": 1}),
    Layout("plane_syncs", 382, (0, 1, 2), _PLANES, {"vertical": 0}),
    *(Layout("call_starts", event, (0,), "chain:P flags:4 interval:4", provider=DXGI) for event in (42, 55)),
    *(Layout("call_ends", event, (0,), "status:4", provider=DXGI) for event in (43, 56)),
]

# The kinds that also keep the process and thread in their header. In the others these are whoever was
# interrupted, or whoever asked for the rundown.
_OF_A_THREAD = {"queue_starts", "presents", "flips", "call_starts", "call_ends"}
# The kinds that go on with text or a list: they keep where that starts (`rest`) and ends (`end`).
_WITH_A_TAIL = {"engines", "plane_syncs"}


@functools.cache
def _stretches(fields: str, pointer_bytes: int) -> list[tuple[np.dtype[Any], int]]:
    """Each stretch of fixed fields as a numpy type, with the size of the counted items after it, or 0."""
    found = []
    for stretch in re.split(r"(?<=\*\d) ", fields):
        fixed, _, item_bytes = stretch.partition("*")
        named, offset = {}, 0
        for name, size_text in (word.split(":") for word in fixed.split()):
            size = pointer_bytes if size_text == "P" else int(size_text)
            if name:
                named[name] = number_type(size), offset
            offset += size
        types, offsets = zip(*named.values(), strict=True)
        layout = {"names": list(named), "formats": types, "offsets": offsets, "itemsize": offset}
        found.append((np.dtype(layout), int(item_bytes or 0)))  # type: ignore[call-overload]
    return found


def columns_of(layout: Layout) -> list[str]:
    named = [word.partition(":")[0] for word in layout.fields.split() if word[0].isalpha()]
    thread = ["pid", "thread"] if layout.kind in _OF_A_THREAD else []
    tail = ["rest", "end"] if layout.kind in _WITH_A_TAIL else []
    return ["time", *thread, *named, *layout.constants, *tail]


_LAYOUTS = {(each.provider, each.event, version): each for each in LAYOUTS for version in each.versions}
_WANTED = {provider: np.zeros(1 << 16, np.bool_) for provider in _PROVIDERS}
for _layout in LAYOUTS:
    _WANTED[_layout.provider][_layout.event] = True

((_HEAD, _),) = _stretches(
    ":4 flags:2 :2 thread:4 pid:4 ticks:8 guid_low:8 guid_high:8 event:2 version:1 :5", 8
)


def failed(status: Ints) -> Bools:
    """Whether each NTSTATUS or HRESULT is an error."""
    return status >= 1 << 31


def times_ns(memory: Memory, records: Events, header: Header) -> Ints:
    """For records of any type: their time, or UNKNOWN where they have no believable one."""
    time_at = TIME_AT[records.type]
    return np.where(time_at > 0, _to_ns(memory.read(records.at + time_at, 8), header), UNKNOWN)


def _to_ns(ticks: Ints, header: Header) -> Ints:
    # Whole seconds apart, so that no product overflows and no float rounds.
    seconds, rest = np.divmod(ticks - header.origin_ticks, header.frequency_hz)
    time_ns = seconds * _SECOND_NS + rest * _SECOND_NS // header.frequency_hz
    return np.where(np.abs(seconds) <= _MAX_TRACE_SECONDS, time_ns, UNKNOWN)


@dataclass
class Decoder:
    """Decodes chunk after chunk, and keeps count of what it saw."""

    header: Header
    damage: Damage
    scheduler_events: int = 0
    unknown_versions: Counter[tuple[str, int, int]] = field(default_factory=Counter)

    def decode(self, memory: Memory, records: Events) -> Iterator[tuple[str, Events]]:
        """The kinds of event in a chunk, each with its rows in file order. A kind may come twice."""
        events = np.flatnonzero((records.type == EVENT[0]) | (records.type == EVENT[1]))
        heads = memory.read_as(records.at[events], _HEAD)
        for provider, name in _PROVIDERS.items():
            low, high = np.frombuffer(provider.bytes_le, "<i8")
            own = np.flatnonzero((heads["guid_low"] == low) & (heads["guid_high"] == high))
            own = own[self._has_sound_time(heads["ticks"][own], records.buffer[events[own]])]
            self.scheduler_events += len(own) if provider == DXGKRNL else 0
            own = own[_WANTED[provider][heads["event"][own]]]
            if len(own):
                wanted = self._with_headers(memory, records[events[own]], heads.take(own))
                yield from self._decode_by_layout(memory, wanted, provider, name)

    def _has_sound_time(self, ticks: Ints, buffer: Ints) -> Bools:
        ticks = ticks - self.header.origin_ticks
        limit = _MAX_TRACE_SECONDS * self.header.frequency_hz
        margin = _MAX_DETOUR_SECONDS * self.header.frequency_hz
        before, own, after = ticks[:-2], ticks[1:-1], ticks[2:]
        detours = ((own > after + margin) | (own < before - margin)) & (before <= after)
        sound: Bools = (ticks > -limit) & (ticks < limit)
        sound[1:-1] &= ~(detours & (buffer[:-2] == buffer[2:]))
        self.damage.broken_events += len(sound) - int(np.count_nonzero(sound))
        return sound

    def _with_headers(self, memory: Memory, events: Events, heads: NDArray[Any]) -> Events:
        """The records with a column `layout`, which packs each one's pointer width, version and id."""
        return events.only("end").having(
            time=_to_ns(heads["ticks"], self.header),
            pid=heads["pid"],
            thread=heads["thread"],
            rest=payload_starts(memory, events, heads["flags"]),
            layout=POINTER_BYTES[events.type] << 24
            | heads["version"].astype(np.int64) << 16
            | heads["event"],
        )

    def _decode_by_layout(
        self, memory: Memory, events: Events, provider: uuid.UUID, name: str
    ) -> Iterator[tuple[str, Events]]:
        for packed, group in rows_by_key(events.layout).items():
            pointer_bytes, version, event = packed >> 24, packed >> 16 & 0xFF, packed & 0xFFFF
            if layout := _LAYOUTS.get((provider, event, version)):
                rows = _decode(memory, events[group], layout, pointer_bytes)
                self.damage.broken_events += len(group) - len(rows)
                yield layout.kind, rows
            else:
                self.unknown_versions[name, event, version] += len(group)


def _decode(memory: Memory, events: Events, layout: Layout, pointer_bytes: int) -> Events:
    """The events whose payload is long enough for the layout."""
    for fields, item_bytes in _stretches(layout.fields, pointer_bytes):
        events = events[events.rest + fields.itemsize <= events.end]
        values = memory.read_as(events.rest, fields)
        rest = events.rest + fields.itemsize
        if item_bytes:
            rest += memory.read(rest - 4, 4) * item_bytes
        events = events.having(rest=rest, **{name: values[name] for name in fields.names or ()})
    return events.having(**layout.constants).only(*columns_of(layout))
