"""Writes traces of GPU events, for what no real file shows. Times are in microseconds."""

import struct
import uuid
from collections import defaultdict
from dataclasses import dataclass

import pyarrow as pa

from gpugauge.importers import etl
from gpugauge.importers.plumbing.files import find_files
from gpugauge.model.source import Source
from tests.importers.etl.container import Session, event_record, pointer, system_record

DXGKRNL = uuid.UUID("802ec45a-1e99-4b83-9920-87c98277ba9d")
DXGI = uuid.UUID("ca11c036-0102-4a2d-a6ad-f03cfed5d3c9")
START, STOP, RUNDOWN = 0, 1, 2
KERNEL = 0xFFFF_8000_0000_0000
ADAPTER = KERNEL + 0xA000
RENDER, FLIP, WAIT = 0, 3, 4


class Trace:
    def __init__(self, wide=True, **session):
        self.session, self.wide = Session(**session), wide
        self.records = []
        self._serial = 0

    def add(self, us, record, cpu=None):
        self.records.append((us, len(self.records) % self.session.cpus if cpu is None else cpu, record))

    def event(self, us, event, version, layout, *values, provider=DXGKRNL, tail=b"", cpu=None, **header):
        """`layout` is for `struct`, with P as a pointer of the trace's width."""
        if not self.wide:
            values = [value & 0xFFFF_FFFF if value >= KERNEL else value for value in values]
        payload = struct.pack("<" + layout.replace("P", "Q" if self.wide else "I"), *values) + tail
        ticks = self.session.ticks(us)
        self.add(us, event_record(ticks, provider, event, version, payload, wide=self.wide, **header), cpu)

    def bytes(self):
        return self.session.file(each[1:] for each in sorted(self.records, key=lambda each: each[0]))

    def save(self, folder):
        path = folder / "trace.etl"
        path.write_bytes(self.bytes())
        return path

    # Who is who.

    def process(self, us, pid, name, opcode=3, record=system_record, version=4):
        key, flags = pointer(KERNEL, self.wide), bytes(4 if version >= 4 else 0)
        sid = key * 2 + struct.pack("<BB6xII", 1, 2, 32, 544)
        payload = key + struct.pack("<IIIi", pid, 1, 1, 0) + key + flags + sid + name.encode("cp1252") + b"\0"
        payload += f"{name} --token=secret\0".encode("utf-16-le")
        self.add(us, record(self.session.ticks(us), 3, opcode, payload, self.wide, version))

    def adapter(self, us, adapter=ADAPTER, vendor=0x10DE, product=0x2684):
        self.event(us, 26, 0, "PPI40x", KERNEL, adapter, 2)
        self.event(us, 110, 1, "PI20xIIIIIIIIIQ", adapter, 20, 0, 1, 1, 5, vendor, product, 1, 2, 0xA1, 77)

    def engine(self, us, node, kind, name="", adapter=ADAPTER):
        self.event(us, 250, 0, "PII", adapter, node, kind, tail=f"{name}\0".encode("utf-16-le"))

    def context(self, us, context, pid, node, phase=RUNDOWN, adapter=ADAPTER):
        """A context, on a device of its own. A rundown's header names the recorder."""
        device = context + 0x8_0000
        self.event(us, 27 + phase, 1, "PPIPIII", pid, adapter, 0, device, 0, 0, 0, pid=999)
        self.event(us, 30 + phase, 0, "PI28xPPP", device, node, context, 0x4000, 0, pid=999)

    def hardware_queue(self, us, queue, context, phase=RUNDOWN):
        self.event(us, 422 + phase, 0, "PPP", context, queue + 0x100, queue, pid=999)

    def select(self, us, context, node, adapter=ADAPTER):
        self.event(us, 23, 0, "PPI20x", adapter, context, node)

    # Packets.

    def submit(self, us, handle, sequence, pid, kind=RENDER, fence=0, presents=False, thread=None):
        values = handle, kind, sequence, presents, 0, 0, fence
        self.event(us, 178, 1, "PII16xIPPQ", *values, pid=pid, thread=thread or pid + 1)

    def wait(self, us, handle, sequence, pid):
        self.event(us, 244, 1, "PIIPQP", handle, sequence, 0, KERNEL, 1, 0, pid=pid)

    def retire(self, us, handle, sequence, kind=RENDER):
        self.event(us, 180, 1, "PIIIIP", handle, kind, sequence, 0, 0, 0)

    def dma_start(self, us, context, id, sequence=1, kind=0, version=1, **header):
        self.event(us, 175, version, "PPIQIPI", context, context, kind, id, sequence, 0, 0, **header)

    def dma_end(self, us, context, id, sequence=1, kind=0, interrupt=1, **header):
        self.event(
            us, 177, 1, "PIQIIIQIP", context, kind, id, sequence, interrupt, 0, 0, 0, 0, pid=555, **header
        )
        self.event(us + 15, 176, 0, "PIQII", context, kind, id, sequence, interrupt == 2, **header)

    def packet(self, queued, end, context, pid=None, submitted=None):
        """A whole DMA packet; with a `pid`, its queue packet too."""
        self._serial += 1
        if pid:
            self.submit(queued - 1 if submitted is None else submitted, context, self._serial, pid)
            self.retire(end + 20, context, self._serial)
        self.dma_start(queued, context, 1000 + self._serial, self._serial)
        self.dma_end(end, context, 1000 + self._serial, self._serial)

    def hardware_packet(self, queued, end, queue, fence, status=0):
        self.event(queued, 450, 0, "PQPII", queue, fence, 0, status, 0)
        self.event(end, 451, 0, "PQ", queue, fence)

    # Presents.

    def present(self, us, pid, window=0x50, interval=1, status=0, thread=None):
        values = 0x4000, window, 0, interval, 0, status, 0, 0
        self.event(us, 184, 1, "IPIIIIPP", *values, pid=pid, thread=thread or pid + 1)

    def present_call(self, start, end, pid, chain=0xC0, interval=1, flags=0, result=0):
        caller = {"provider": DXGI, "pid": pid, "thread": pid + 1}
        self.event(start, 42, 0, "PII", chain, flags, interval, **caller)
        self.event(end, 43, 0, "I", result, **caller)

    def flip(self, us, context, sequence, pid, display=0, interval=1):
        self.event(us, 168, 0, "PIPIII", 0, display, 0, interval, 0, 1, pid=pid, thread=pid + 1)
        self.submit(us + 1, context, sequence, pid, FLIP, presents=True)

    def flip_at_once(self, us, sequence, display=0):
        self.event(us, 116, 0, "PIIPQIIII", ADAPTER, display, sequence, 0, 0, 0, 0, 0, 0x2)

    def vsync(self, us, sequence=0, display=0):
        self.event(us, 17, 0, "PIQIIqPIQ", ADAPTER, 0, 0, display, 0, 0, 0, 0, sequence << 32 | 1)

    def plane_vsync(self, us, sequences, display=0):
        flips = [sequence << 32 | 1 for sequence in sequences]
        self.event(us, 273, 2, f"PI2QIII{len(flips)}Q", ADAPTER, 2, 0, 0, display, 0, len(flips), *flips)


@dataclass
class Result:
    source: Source
    tables: dict

    def rows(self, table, *columns):
        """Tuples of these columns, with times in microseconds."""
        parts = self.tables[table]
        rows = pa.concat_tables(parts).select(columns).to_pylist() if parts else []
        return [
            tuple(v / 1000 if name.endswith("_ns") and v is not None else v for name, v in row.items())
            for row in rows
        ]

    def unpaired(self):
        return self.source.details["packets_without_start"], self.source.details["packets_without_end"]


def read(path):
    (file,) = [file for file in find_files([path]) if ".etl" in file.place.name]
    source, tables = Source(complete=True), defaultdict(list)
    for table, rows in etl.read(file, source):
        tables[table].append(rows)
    return Result(source, tables)


def busy_game(frames=40, **options):
    """Two programs on two engines, with every kind of event that is read."""
    trace, game, video, queue = Trace(**options), KERNEL + 0x100, KERNEL + 0x200, KERNEL + 0x300
    trace.process(1, 100, "game.exe")
    trace.adapter(1)
    trace.engine(1, 0, 1)
    trace.select(2, game, node=0)
    trace.context(1, video, 200, node=1)
    trace.hardware_queue(1, queue, video)
    for frame in range(frames):
        at = 1000 * (frame + 1)
        trace.packet(at, at + 300, game, pid=100)
        trace.packet(at + 100, at + 700 + frame, game, pid=100)
        trace.submit(at + 5, queue, frame + 1, 200, fence=frame)
        trace.hardware_packet(at + 10, at + 1400, queue, fence=frame)
        trace.present_call(at + 200, at + 260, 100)
        trace.flip(at + 210, game, 9000 + frame, 100)
        trace.present(at + 220, 100)
        trace.vsync(at + 900, 9000 + frame)
        trace.plane_vsync(at + 901, [9000 + frame])
    return trace
