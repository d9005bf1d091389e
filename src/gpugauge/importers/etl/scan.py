"""The one pass over a file: what is rare is kept, and the rest goes to the spool."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO, BinaryIO

import numpy as np

from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.buffers import Chunk, Damage, read_chunks
from gpugauge.importers.etl.events import Decoder, times_ns
from gpugauge.importers.etl.header import Header
from gpugauge.importers.etl.layouts import LAYOUTS, columns_of
from gpugauge.importers.etl.processes import ProcessNames
from gpugauge.importers.etl.records import Memory, find_records, spread
from gpugauge.importers.etl.rows import Events, concatenate
from gpugauge.importers.etl.spool import Spool
from gpugauge.importers.etl.submissions import QUEUE_FLIP

# The kinds of event that say who is who. They are few, and may come before or after what they explain.
_IDENTITIES = {"adapters", "hardware", "devices", "contexts", "hardware_queues"}
_EMPTY = {layout.kind: Events.empty(*columns_of(layout)) for layout in LAYOUTS} | {
    "flip_packets": Events.empty("time", "pid", "thread", "sequence"),
    "plane_syncs": Events.empty("time", "adapter", "display", "vertical"),
    "plane_flips": Events.empty("time", "adapter", "display", "sequence"),
}
_MAX_NAME_BYTES = 256


@dataclass
class Scan:
    header: Header
    damage: Damage
    decoder: Decoder
    spool: Spool
    records: int = 0
    kinds_seen: set[str] = field(default_factory=set)
    # Handles, in the order met. The dictionary serves as an ordered set.
    adapters: dict[int, None] = field(default_factory=dict)
    # By adapter and node: the engine's type, and the driver's name for it.
    engines: dict[tuple[int, int], tuple[int, str]] = field(default_factory=dict)
    # By kind of event: the processes that log their presents with it.
    presenters: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    names: ProcessNames = field(default_factory=ProcessNames)
    # First and last times of what the GPU did. A rundown, which may come long after, is no part of it.
    extents_ns: list[int] = field(default_factory=list)
    last_ns_by_cpu: dict[int, int] = field(default_factory=dict)
    first_flush_ns: int | None = None
    _kept: defaultdict[str, list[Events]] = field(default_factory=lambda: defaultdict(list))

    def take(self, kind: str) -> Events:
        """Remove and give the events of a kind that describes adapters, contexts or the like, by time."""
        return concatenate([_EMPTY[kind], *self._kept.pop(kind, [])]).in_time_order()

    def add(self, chunk: Chunk) -> None:
        records, memory = find_records(chunk, self.damage), Memory(chunk.data)
        self.records += len(records)
        self._note_coverage(chunk, memory, records)
        self.names.add(memory, records, self.header)
        for kind, rows in self.decoder.decode(memory, records):
            if len(rows):
                self._route(kind, rows, memory)

    def _route(self, kind: str, rows: Events, memory: Memory) -> None:
        self.kinds_seen.add(kind)
        if "adapter" in rows.columns:
            changes = rows.adapter[np.diff(rows.adapter, prepend=0) != 0]
            self.adapters |= dict.fromkeys(changes[changes != 0].tolist())
        if kind == "engines":
            self._name_engines(rows, memory)
        elif kind in _IDENTITIES:
            self._kept[kind].append(rows)
        else:
            self.extents_ns += [int(rows.time.min()), int(rows.time.max())]
            self._spool(kind, rows, memory)

    def _spool(self, kind: str, rows: Events, memory: Memory) -> None:
        self.spool.add(kind, rows[rows.handle != 0] if kind == "selections" else rows)
        if kind == "plane_syncs":
            self.spool.add("plane_flips", _flips_listed(rows, memory))
        elif kind == "queue_starts":
            self.spool.add("flip_packets", rows[rows.type == QUEUE_FLIP])
        elif kind in ("presents", "call_starts", "call_ends"):
            self.presenters[kind].update(np.unique(rows.pid).tolist())

    def _name_engines(self, rows: Events, memory: Memory) -> None:
        columns = (rows.adapter, rows.node, rows.type, rows.rest, rows.end)
        for adapter, node, kind, start, end in zip(*(column.tolist() for column in columns), strict=True):
            text = memory.data[start:end][:_MAX_NAME_BYTES].tobytes().decode("utf-16-le", "replace")
            self.engines[adapter, node] = kind, text.partition("\0")[0].strip()

    def _note_coverage(self, chunk: Chunk, memory: Memory, records: Events) -> None:
        lasts = records[np.diff(records.buffer, append=-1) != 0]
        times = times_ns(memory, lasts, self.header)
        for cpu, time_ns in zip(chunk.buffers.cpu[lasts.buffer].tolist(), times.tolist(), strict=True):
            # The first buffer holds only the logfile header, at time 0, whichever CPU it names.
            if time_ns != UNKNOWN and time_ns > 0:
                self.last_ns_by_cpu[cpu] = max(time_ns, self.last_ns_by_cpu.get(cpu, 0))
                self.first_flush_ns = min(time_ns, self.first_flush_ns or time_ns)


def scan_file(stream: BinaryIO, header: Header, name: str, spill: IO[bytes]) -> Scan:
    damage = Damage()
    scan = Scan(header, damage, Decoder(header, damage), Spool(spill, _EMPTY))
    for chunk in read_chunks(stream, header, name, damage):
        scan.add(chunk)
    return scan


def _flips_listed(syncs: Events, memory: Memory) -> Events:
    """One row for each flip that a sync puts on the screen."""
    counts = np.minimum(syncs.count, (syncs.end - syncs.rest) // 8)
    flips = syncs.only("time", "adapter", "display")[np.repeat(np.arange(len(syncs)), counts)]
    return flips.having(sequence=memory.read(spread(syncs.rest + 4, counts, step=8), 4))
