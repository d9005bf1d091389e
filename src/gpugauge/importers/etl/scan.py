"""The one pass over a file. Rare events, such as process names, stay in memory, and the rest are spooled."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrow import UNKNOWN, column, integers
from gpugauge.importers.etl.buffers import Chunk, Damage, Header, read_chunks
from gpugauge.importers.etl.events import LAYOUTS, QUEUE_FLIP, Decoder, columns_of, times_ns
from gpugauge.importers.etl.records import HEADER_BYTES, IS_KERNEL, POINTER_BYTES, find_records, spread
from gpugauge.importers.etl.rows import Events, concatenate
from gpugauge.importers.plumbing.arrays import Memory
from gpugauge.importers.spool import Spool
from gpugauge.model.source import Process

# A trace with fewer events than one slice never touches the disk.
SLICE_ROWS = 1 << 18
ALL_TIME_NS = (-1 << 62, 1 << 62)
# The kinds of event that describe objects. They are few, and may come before or after what they explain.
_IDENTITIES = {"adapters", "hardware", "devices", "contexts", "hardware_queues"}
_EMPTY = {layout.kind: Events.empty(*columns_of(layout)) for layout in LAYOUTS} | {
    "flip_packets": Events.empty("time", "pid", "thread", "sequence"),
    "plane_syncs": Events.empty("time", "adapter", "display", "vertical"),
    "plane_flips": Events.empty("time", "adapter", "display", "sequence"),
}

_PROCESS_GROUP = 3
_STARTED, _ENDED, _LAST_OPCODE = 1, 2, 4  # 3 and 4 are the rundowns at the trace's start and end
# By version: the pointers and the other bytes that come before the user's SID.
_BEFORE_USER = {2: (1, 16), 3: (2, 16), 4: (2, 20), 5: (2, 20)}
_SID_REVISION = 1
_MAX_NAME_BYTES = 260


class Slice(NamedTuple):
    start_ns: int
    end_ns: int
    events: dict[str, Events]  # each kind in time order, with the margin that was asked for

    def within(self, rows: Events) -> Events:
        return rows[(rows.time >= self.start_ns) & (rows.time < self.end_ns)]


class EventSpool(Spool):
    """Brings events into time order.

    Each CPU's buffer is written when it fills, so an idle CPU's events can lie gigabytes after their time.
    """

    def __init__(self) -> None:
        super().__init__(SLICE_ROWS, "time")
        self._empty = dict(_EMPTY)

    def add_events(self, kind: str, rows: Events) -> None:
        names = self._empty.setdefault(kind, Events.empty(*rows.columns)).columns
        self.add(kind, pa.table({name: column(rows.columns[name]) for name in names}))

    def slices(self, kinds: Sequence[str], margin_ns: int = 0) -> Iterator[Slice]:
        """The events of these kinds, in slices that follow each other in time."""
        for start, end in pairwise([ALL_TIME_NS[0], *self.edges(kinds, SLICE_ROWS), ALL_TIME_NS[1]]):
            yield Slice(
                start, end, {kind: self._between(kind, start - margin_ns, end + margin_ns) for kind in kinds}
            )

    def _between(self, kind: str, from_ns: int, to_ns: int) -> Events:
        if not (parts := self.take(kind, from_ns, to_ns)):
            return self._empty[kind]
        rows = pa.concat_tables(parts)
        return Events(**{name: integers(rows[name]) for name in rows.column_names}).in_time_order()


@dataclass
class ProcessNames:
    """The names of processes, from the kernel's events. Command lines are not read, since they carry secrets.

    Windows reuses process ids, so each has a history of (time, opcode, name).
    """

    history: defaultdict[int, list[tuple[int, int, str]]] = field(default_factory=lambda: defaultdict(list))
    unknown_versions: set[int] = field(default_factory=set)

    def add(self, memory: Memory, records: Events, header: Header) -> None:
        kernel = np.flatnonzero(IS_KERNEL[records.type])
        group, opcode = np.divmod(memory.read(records.at[kernel] + 6, 2), 256)
        events = records[kernel[(group == _PROCESS_GROUP) & (opcode >= _STARTED) & (opcode <= _LAST_OPCODE)]]
        if not len(events):
            return
        columns = (events.at, events.end, events.type, times_ns(memory, events, header))
        for at, end, kind, time_ns in zip(*(each.tolist() for each in columns), strict=True):
            record = memory.data[at:end].tobytes()
            if record[0] not in _BEFORE_USER:
                self.unknown_versions.add(record[0])
            elif found := _parse(record[HEADER_BYTES[kind] :], record[0], int(POINTER_BYTES[kind])):
                self.history[found[0]].append((time_ns, record[6], found[1]))

    def processes(self, active_ns: dict[int, tuple[int, int]]) -> list[Process]:
        """Every process that has a name or is in `active_ns`, with its first and last time on the GPU."""
        return [
            Process(pid, _name(sorted(self.history.get(pid, [])), active_ns.get(pid)))
            for pid in sorted(self.history.keys() | active_ns.keys())
        ]


@dataclass
class Scan:
    """All that one pass finds in a file."""

    header: Header
    damage: Damage
    decoder: Decoder
    spool: EventSpool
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
        """Remove and give all events of one of the kinds in _IDENTITIES, in time order."""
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
        self.spool.add_events(kind, rows[rows.handle != 0] if kind == "selections" else rows)
        if kind == "plane_syncs":
            self.spool.add_events("plane_flips", _flips_listed(rows, memory))
        elif kind == "queue_starts":
            self.spool.add_events("flip_packets", rows[rows.type == QUEUE_FLIP])
        elif kind in ("presents", "call_starts", "call_ends"):
            self.presenters[kind].update(np.unique(rows.pid).tolist())

    def _name_engines(self, rows: Events, memory: Memory) -> None:
        columns = (rows.adapter, rows.node, rows.type, rows.rest, rows.end)
        for adapter, node, kind, start, end in zip(*(each.tolist() for each in columns), strict=True):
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


def scan_file(stream: BinaryIO, header: Header, name: str, spool: EventSpool) -> Scan:
    damage = Damage()
    scan = Scan(header, damage, Decoder(header, damage), spool)
    for chunk in read_chunks(stream, header, name, damage):
        scan.add(chunk)
    return scan


def _flips_listed(syncs: Events, memory: Memory) -> Events:
    """One row for each flip that a sync puts on the screen."""
    counts = np.minimum(syncs.count, (syncs.end - syncs.rest) // 8)
    flips = syncs.only("time", "adapter", "display")[np.repeat(np.arange(len(syncs)), counts)]
    return flips.having(sequence=memory.read(spread(syncs.rest + 4, counts, step=8), 4))


def _parse(payload: bytes, version: int, pointer_bytes: int) -> tuple[int, str] | None:
    pointers, others = _BEFORE_USER[version]
    user_at = pointers * pointer_bytes + others
    sid_at = user_at + 2 * pointer_bytes
    if sid_at + 8 <= len(payload) and payload[sid_at] == _SID_REVISION:
        name_at = sid_at + 8 + 4 * payload[sid_at + 1]
    elif payload[user_at : user_at + 4] == bytes(4):  # no user
        name_at = user_at + 4
    else:
        return None
    name, ended, _ = payload[name_at : name_at + _MAX_NAME_BYTES].partition(b"\0")
    pid = int.from_bytes(payload[pointer_bytes : pointer_bytes + 4], "little")
    return (pid, name.decode("cp1252", "replace")) if name and ended else None


def _name(history: list[tuple[int, int, str]], active_ns: tuple[int, int] | None) -> str | None:
    """The names of the processes that had this id at some time while it was active on the GPU."""
    names = [name for _, _, name in history]
    if active_ns and len(set(names)) > 1:
        first_ns, last_ns = active_ns
        alive = []
        born_ns = first_ns
        for index, (time_ns, opcode, name) in enumerate(history):
            if opcode == _STARTED:
                born_ns = time_ns
            if opcode == _ENDED or names[index + 1 : index + 2] != [name]:
                if born_ns <= last_ns and (opcode != _ENDED or time_ns >= first_ns):
                    alive.append(name)
                born_ns = time_ns
        names = alive or names
    return " / ".join(dict.fromkeys(names)) or None
