"""Decoding a chunk's events into columns, by the table of layouts."""

import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.buffers import Damage
from gpugauge.importers.etl.header import Header
from gpugauge.importers.etl.layouts import DXGKRNL, LAYOUTS, PROVIDERS, Layout, columns_of, stretches
from gpugauge.importers.etl.records import EVENT, POINTER_BYTES, TIME_AT, Memory, payload_starts
from gpugauge.importers.etl.rows import Events

_LAYOUTS = {(each.provider, each.event, version): each for each in LAYOUTS for version in each.versions}
_WANTED = {provider: np.zeros(1 << 16, np.bool_) for provider in PROVIDERS}
for _layout in LAYOUTS:
    _WANTED[_layout.provider][_layout.event] = True

((_HEAD, _),) = stretches(
    ":4 flags:2 :2 thread:4 pid:4 ticks:8 guid_low:8 guid_high:8 event:2 version:1 :5", 8
)
_SECOND_NS = 1_000_000_000
_MAX_TRACE_SECONDS = 366 * 86_400
# A CPU's times never go back. One that lies this far outside its two neighbours has been damaged.
_MAX_DETOUR_SECONDS = 10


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
        for provider, name in PROVIDERS.items():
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
        order = np.argsort(events.layout, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(events.layout[order])) + 1):
            packed = int(events.layout[group[0]])
            pointer_bytes, version, event = packed >> 24, packed >> 16 & 0xFF, packed & 0xFFFF
            if layout := _LAYOUTS.get((provider, event, version)):
                rows = _decode(memory, events[group], layout, pointer_bytes)
                self.damage.broken_events += len(group) - len(rows)
                yield layout.kind, rows
            else:
                self.unknown_versions[name, event, version] += len(group)


def _decode(memory: Memory, events: Events, layout: Layout, pointer_bytes: int) -> Events:
    """The events whose payload is long enough for the layout."""
    for fields, item_bytes in stretches(layout.fields, pointer_bytes):
        whole = events.rest + fields.itemsize <= events.end
        events = events if whole.all() else events[whole]
        values = memory.read_as(events.rest, fields)
        rest = events.rest + fields.itemsize
        if item_bytes:
            rest += memory.read(rest - 4, 4) * item_bytes
        events = events.having(rest=rest, **{name: values[name] for name in fields.names or ()})
    return events.having(**layout.constants).only(*columns_of(layout))
