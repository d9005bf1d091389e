"""trace-cmd's binary files, versions 6 and 7.

All the CPUs' buffers are read side by side, so that events come in order of time and in bounded memory.
"""

import re
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.importers.drm import read_timeline
from gpugauge.importers.drm_events import Events, Trace, joined, where
from gpugauge.importers.ftrace_dat.cursor import Cursor, DamageError
from gpugauge.importers.ftrace_dat.layout import CpuData, Layout, find_unindexed_cpus, read_layout
from gpugauge.importers.ftrace_dat.pages import decode, find_records
from gpugauge.importers.plumbing.arrays import Memory
from gpugauge.importers.protocol import TraceFile, mark_incomplete
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

MAGIC = b"\x17\x08\x44tracing"
# All the CPUs' pages in hand together, and the most for one: enough pages for numpy to pay.
ALL_CPUS_BYTES = 64 << 20
ONE_CPU_BYTES = 4 << 20
_CLOCKS_WITHOUT_NS = ("counter", "uptime", "x86-tsc", "ppc-tb")
_STAT = re.compile(r"^([a-zA-Z ]+): +(\d{1,18})$", re.MULTILINE)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    with file.on_disk() as path, path.open("rb") as stream:
        stream.seek(len(MAGIC))
        yield from read_dat(stream, source)


def read_dat(stream: BinaryIO, source: Source) -> Iterator[Batch]:
    cursor = Cursor(stream)
    try:
        layout = read_layout(cursor)
    except DamageError as error:
        raise InputError(f"Its header was cut short or is damaged: {error}. Copy it again.") from None
    if layout.clock in _CLOCKS_WITHOUT_NS and not layout.tsc_to_ns:
        raise InputError(
            f"Its clock, {layout.clock}, does not count nanoseconds. "
            "Record it again with: trace-cmd record -C mono"
        )
    if layout.unindexed_from is not None:
        layout.cpus = find_unindexed_cpus(cursor, layout, layout.unindexed_from)
    trace = Trace(thread_names=layout.thread_names, process_of_thread=layout.process_of_thread)
    step_bytes = min(ONE_CPU_BYTES, ALL_CPUS_BYTES // max(1, len(layout.cpus)))
    cpus = [_Cpu(cursor, layout, data, trace, step_bytes) for data in layout.cpus]
    _describe_machine(layout, source)
    yield from read_timeline(_in_time_order(cpus, layout, trace, source), trace, source)


class _Cpu:
    """One CPU's buffer, decoded a step at a time."""

    def __init__(self, cursor: Cursor, layout: Layout, data: CpuData, trace: Trace, step_bytes: int) -> None:
        self.data = data
        self.held = joined([])
        self.done = self.cut_short = self.missed_first = False
        self.first_ns: int | None = None
        self.last_ns: int | None = None
        self.records = self.damaged_pages = self.missed_gaps = self.missed_events = 0
        self._layout, self._trace = layout, trace
        self._order = "<" if cursor.order == "little" else ">"
        step_bytes = max(1, step_bytes // data.page_bytes) * data.page_bytes
        self._steps = (self._packed_steps if data.packed else self._plain_steps)(cursor, step_bytes)

    def advance(self) -> None:
        """Decode pages until one has a record, or there are no more."""
        before = self.records
        for pages in self._steps:
            if pages := pages[: len(pages) - len(pages) % self.data.page_bytes]:
                self._decode(Memory(np.frombuffer(pages, np.uint8), self._order))
            if self.records > before:
                return
        self.done = True

    def _decode(self, memory: Memory) -> None:
        found = find_records(memory, self.data.page_bytes, self._layout.long_bytes)
        self.missed_first |= found.missed_first and not self.records
        self.records += len(found.time)
        self.damaged_pages += found.damaged_pages
        self.missed_gaps += found.missed_gaps
        self.missed_events += found.missed_events
        if len(found.time):
            time_ns = _nanoseconds(found.time, self._layout.tsc_to_ns)
            self.first_ns = int(time_ns[0]) if self.first_ns is None else self.first_ns
            self.last_ns = int(time_ns[-1])
            fresh = decode(memory, found.offset, found.size, time_ns, self._layout.events, self._trace)
            self.held = joined([self.held, fresh])

    def _plain_steps(self, cursor: Cursor, step_bytes: int) -> Iterator[bytes]:
        end = self.data.offset + self.data.size
        self.cut_short = end > cursor.size
        for at in range(self.data.offset, min(end, cursor.size), step_bytes):
            cursor.seek(at)
            yield cursor.stream.read(min(step_bytes, end - at))

    def _packed_steps(self, cursor: Cursor, step_bytes: int) -> Iterator[bytes]:
        pages = bytearray()
        try:
            cursor.seek(self.data.offset)
            for _ in range(cursor.number(4)):
                # The stated size leaves out the count of blocks.
                if cursor.at >= self.data.offset + self.data.size + 4:
                    raise DamageError("a CPU has more blocks than bytes")
                pages += self._layout.unpacker.block(cursor)
                at = cursor.at
                while len(pages) >= step_bytes:
                    yield bytes(pages[:step_bytes])
                    del pages[:step_bytes]
                cursor.seek(at)
        except DamageError:
            self.cut_short = True
        yield bytes(pages)


def _in_time_order(cpus: list[_Cpu], layout: Layout, trace: Trace, source: Source) -> Iterator[Events]:
    """Merges the CPUs' events by always decoding more of the CPU that is furthest behind."""
    for cpu in cpus:
        cpu.advance()
    first_ns = min((cpu.first_ns for cpu in cpus if cpu.first_ns is not None), default=None)
    if first_ns is not None:
        trace.saw(first_ns, first_ns)
    while going := [cpu for cpu in cpus if not cpu.done]:
        # No CPU has an undecoded event before this time.
        behind = min(going, key=lambda cpu: cpu.last_ns or 0)
        until_ns = behind.last_ns or 0
        # With many CPUs one step moves that time only a little, so events gather until they are worth it.
        if sum(cpu.held.nbytes for cpu in cpus) > 2 * ONE_CPU_BYTES:
            yield _take_until(cpus, until_ns)
        behind.advance()
    yield joined([cpu.held for cpu in cpus])
    _account(cpus, layout, trace, source)


def _take_until(cpus: list[_Cpu], until_ns: int) -> Events:
    taken = []
    for cpu in cpus:
        # Times that run backwards, as damage can make them, must not hold events back for ever.
        due = (cpu.held["time_ns"] <= until_ns) | (cpu.held["time_ns"] > (cpu.last_ns or 0))
        taken.append(where(cpu.held, due))
        cpu.held = where(cpu.held, ~due)
    return joined(taken)


def _nanoseconds(time: Ints, tsc_to_ns: tuple[int, int] | None) -> Ints:
    if tsc_to_ns is not None:
        multiplier, shift = np.uint64(tsc_to_ns[0]), np.uint64(min(tsc_to_ns[1], 32))
        ticks = time.view(np.uint64)
        high = ticks >> shift
        time = (high * multiplier + ((ticks - (high << shift)) * multiplier >> shift)).view(np.int64)
    # No real clock gets here before the year 2116, and differences of the rest cannot overflow.
    return time & (1 << 62) - 1


def _describe_machine(layout: Layout, source: Source) -> None:
    source.cores = layout.cpu_count
    source.details |= {"file_version": layout.version, "trace_clock": layout.clock}
    if len(words := layout.uname.split()) == 4:
        source.os, source.host, source.architecture = f"{words[0]} {words[2]}", words[1], words[3]


def _account(cpus: list[_Cpu], layout: Layout, trace: Trace, source: Source) -> None:
    """Work out what was lost, and which stretch every CPU covers."""
    stats = _stats_by_cpu(layout)
    for cpu in cpus:
        if cpu.first_ns is not None and cpu.last_ns is not None:
            trace.saw(cpu.first_ns, cpu.last_ns)
            if not _is_whole(cpu, {} if cpu.data.instance else stats.get(cpu.data.cpu, {})):
                trace.covered_from_ns.append(cpu.first_ns)
        if cpu.cut_short:
            trace.covered_to_ns.append(cpu.last_ns or 0)
    counted = sum(
        s.get("overrun", 0) + s.get("commit overrun", 0) + s.get("dropped events", 0) for s in stats.values()
    )
    gaps = sum(cpu.missed_gaps for cpu in cpus)
    source.lost = max(counted, sum(cpu.missed_events for cpu in cpus)) or (None if gaps else 0)
    trace.gaps = gaps - sum(cpu.missed_first for cpu in cpus)
    _report_damage(cpus, layout, trace, source)


def _report_damage(cpus: list[_Cpu], layout: Layout, trace: Trace, source: Source) -> None:
    short = sum(cpu.cut_short for cpu in cpus)
    if layout.unindexed_from is not None and (missing := max(0, (layout.cpu_count or 0) - len(cpus))):
        short += missing
        trace.covered_to_ns.append(0)
    if short or layout.unindexed_from is not None:
        mark_incomplete(
            source,
            f"The file was cut short or damaged: {short:,} CPUs' buffers end early or are missing. "
            f"The {sum(cpu.records for cpu in cpus):,} events that are whole were read.",
        )
    if damaged := sum(cpu.damaged_pages for cpu in cpus):
        mark_incomplete(source, f"{damaged:,} damaged pages were left out.")


def _stats_by_cpu(layout: Layout) -> dict[int, dict[str, int]]:
    """The kernel's counts for the top buffer, which come before those of any instance."""
    by_cpu: dict[int, dict[str, int]] = {}
    for text in layout.cpu_stats:
        if "Buffer:" in text:
            break
        stats = {name: int(value) for name, value in _STAT.findall(text)}
        by_cpu[stats.get("CPU", -1)] = stats
    return by_cpu


def _is_whole(cpu: _Cpu, stats: dict[str, int]) -> bool:
    """Whether the file has all that the CPU logged. If so, a late first event means that it was quiet."""
    return (
        stats.get("overrun") == 0 and 0 < stats.get("read events", 0) <= cpu.records and not cpu.missed_first
    )
