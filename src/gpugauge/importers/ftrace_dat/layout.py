"""What a trace-cmd file says about itself, and where each CPU's pages lie."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from gpugauge.importers.ftrace_dat.cursor import (
    Cursor,
    DamageError,
    EventFormat,
    Unpacker,
    read_formats,
    read_page_header,
    read_systems,
)
from gpugauge.model.errors import InputError

_MAX_CPUS = 8192
_MAX_PAGE_BYTES = 1 << 20
_MAX_OPTIONS = 1 << 16

# The ids of options. In version 7 a section has the id of the option that points to it.
_DONE, _CPU_STATS, _BUFFER, _CLOCK, _UNAME, _CPU_COUNT, _TSC_TO_NS = 0, 2, 3, 4, 5, 8, 14
_HEADERS, _FTRACE_FORMATS, _EVENT_FORMATS, _NAMES = 16, 17, 18, 21
# GPUVis's builds of trace-cmd add a table from thread to process, the early ones under the CPU count's id.
_PROCESSES = 32
_NUMBERED_LINE = re.compile(rb"^(\d{1,9}) (.*)$", re.MULTILINE)
_PAGES_SECTION = 3
_SECTIONS_TRIED = 16


@dataclass(frozen=True)
class CpuData:
    cpu: int
    offset: int
    size: int
    page_bytes: int
    packed: bool = False
    instance: str = ""


@dataclass
class Layout:
    version: int
    page_bytes: int
    long_bytes: int = 8
    unpacker: Unpacker = field(default_factory=lambda: Unpacker("none"))
    events: dict[int, EventFormat] = field(default_factory=dict)
    thread_names: dict[int, str] = field(default_factory=dict)
    process_of_thread: dict[int, int] = field(default_factory=dict)
    cpus: list[CpuData] = field(default_factory=list)
    cpu_count: int | None = None
    cpu_stats: list[str] = field(default_factory=list)
    uname: str = ""
    clock: str | None = None
    tsc_to_ns: tuple[int, int] | None = None  # multiplier and shift
    # Where the sections go on, if the file ends before the options that would say where its pages are.
    unindexed_from: int | None = None


def read_layout(cursor: Cursor) -> Layout:
    """Read a file's header, from a cursor that stands just after the magic number."""
    version = cursor.string()
    if version not in ("6", "7"):
        raise InputError(
            f"It is a trace-cmd file of version {version[:20]!r}, and gpugauge reads 6 and 7. "
            "Turn it into text with: trace-cmd report -t -i FILE > trace.txt"
        )
    cursor.order = "big" if cursor.number(1) else "little"
    cursor.number(1)  # user space's `long`, which need not be the kernel's
    layout = Layout(int(version), _page_size(cursor))
    (_read_version_6 if version == "6" else _read_version_7)(cursor, layout)
    layout.cpus = sorted((cpu for cpu in layout.cpus if cpu.size), key=lambda cpu: cpu.offset)
    if any(a.offset + a.size > b.offset for a, b in itertools.pairwise(layout.cpus)):
        raise DamageError("the data of two CPUs overlap")
    return layout


def _read_version_6(cursor: Cursor, layout: Layout) -> None:
    layout.long_bytes = read_page_header(cursor)
    layout.events = read_formats(cursor) | read_systems(cursor)
    cursor.skip_block(4)  # the kernel's symbols
    cursor.skip_block(4)  # printk formats
    layout.thread_names = _numbered(cursor.block(8))
    layout.cpu_count = _cpu_count(cursor)
    options: list[tuple[int, bytes]] = []
    if (kind := cursor.string().strip()) == "options":
        while (option := cursor.number(2)) != _DONE:
            _add_option(options, option, cursor.block(4))
        kind = cursor.string().strip()
    if kind != "flyrecord":
        raise InputError(f"It holds {kind[:20]!r} data, and no events. Record it without a latency tracer.")
    _read_cpu_table(cursor, layout, "")
    if (_CLOCK, b"") in options:
        _note_option(layout, _CLOCK, cursor.over(cursor.block(8)))
    for option, data in options:
        inner = cursor.over(data)
        if option != _BUFFER:
            _note_option(layout, option, inner)
        elif (offset := inner.number(8)) < cursor.size:
            cursor.seek(offset)
            cursor.expect("flyrecord")
            _read_cpu_table(cursor, layout, inner.string())
        else:
            layout.cpus.append(CpuData(0, offset, 1, layout.page_bytes, instance=inner.string()))


def _read_cpu_table(cursor: Cursor, layout: Layout, instance: str) -> None:
    for cpu in range(layout.cpu_count or 0):
        _add_cpu(layout, CpuData(cpu, cursor.number(8), cursor.number(8), layout.page_bytes, False, instance))


def _read_version_7(cursor: Cursor, layout: Layout) -> None:
    layout.unpacker = Unpacker(cursor.string())
    cursor.string()  # the compressor's version
    options, last_end = _chain_of_options(cursor, layout)
    sections = {option: cursor.over(data) for option, data in options}
    if _HEADERS not in sections:
        raise DamageError("its index of sections is missing")

    def section(option: int) -> Cursor:
        return _section(cursor, layout, sections[option].number(8), option)

    layout.long_bytes = read_page_header(section(_HEADERS))
    for option, read in ((_FTRACE_FORMATS, read_formats), (_EVENT_FORMATS, read_systems)):
        layout.events |= read(section(option)) if option in sections else {}
    layout.thread_names = _numbered(section(_NAMES).block(8)) if _NAMES in sections else {}
    for option, data in options:
        if option == _BUFFER:
            _read_buffer_option(cursor, cursor.over(data), layout)
        else:
            _note_option(layout, option, cursor.over(data))
    if _BUFFER not in sections:
        layout.unindexed_from = last_end


def _chain_of_options(cursor: Cursor, layout: Layout) -> tuple[list[tuple[int, bytes]], int]:
    """The options that the file still has, and where their last section ends."""
    options: list[tuple[int, bytes]] = []
    offset, end = cursor.number(8), 0
    seen = set()
    while offset and offset not in seen:
        seen.add(offset)
        try:
            section = _section(cursor, layout, offset, _DONE)
            while (option := section.number(2)) != _DONE:
                _add_option(options, option, section.block(4))
            offset, end = cursor.over(section.block(4)).number(8), cursor.at
            _add_option(options, _DONE, b"")
        except DamageError:
            if not end:
                raise
            break
    return options, end


def _section(cursor: Cursor, layout: Layout, offset: int, expected: int) -> Cursor:
    cursor.seek(offset)
    found, packed, size = _read_section_header(cursor)
    if found != expected:
        raise DamageError(f"the section at byte {offset:,} is of type {found}, not {expected}")
    return cursor.over(layout.unpacker.block(cursor) if packed else cursor.take(size))


def _read_section_header(cursor: Cursor) -> tuple[int, bool, int]:
    """A section's type, whether it is compressed, and its size."""
    kind, flags, _, size = cursor.number(2), cursor.number(2), cursor.number(4), cursor.number(8)
    return kind, bool(flags & 1), size


def _read_buffer_option(cursor: Cursor, option: Cursor, layout: Layout) -> None:
    cursor.seek(option.number(8))
    packed = _read_section_header(cursor)[1]
    instance, clock = option.string(), option.string()
    layout.clock = layout.clock or clock
    page_bytes = _page_size(option)
    for _ in range(_cpu_count(option)):
        _add_cpu(
            layout,
            CpuData(option.number(4), option.number(8), option.number(8), page_bytes, packed, instance),
        )


def _note_option(layout: Layout, option: int, cursor: Cursor) -> None:
    if option == _CPU_COUNT and cursor.size == 4:
        layout.cpu_count = _cpu_count(cursor)
    elif option == _TSC_TO_NS:
        layout.tsc_to_ns = cursor.number(4), cursor.number(4)
    elif option in (_CPU_COUNT, _PROCESSES):
        pairs = _numbered(cursor.take(cursor.size)).items()
        layout.process_of_thread = {t: int(pid) for t, pid in pairs if re.fullmatch("[1-9][0-9]{0,8}", pid)}
    elif option in (_CPU_STATS, _UNAME, _CLOCK):
        text = cursor.take(cursor.size).rstrip(b"\0").decode(errors="replace")
        if option == _CPU_STATS:
            layout.cpu_stats.append(text)
        elif option == _UNAME:
            layout.uname = text
        elif chosen := re.search(r"\[([\w-]{1,40})\]", text):
            layout.clock = chosen[1]


def _add_option(options: list[tuple[int, bytes]], option: int, data: bytes) -> None:
    options.append((option, data))
    if len(options) > _MAX_OPTIONS:
        raise DamageError(f"it has over {_MAX_OPTIONS:,} options")


def _add_cpu(layout: Layout, cpu: CpuData) -> None:
    layout.cpus.append(cpu)
    if len(layout.cpus) > _MAX_CPUS:
        raise DamageError(f"it has over {_MAX_CPUS:,} buffers")


def _numbered(text: bytes) -> dict[int, str]:
    lines = ((int(n), rest.decode(errors="replace")) for n, rest in _NUMBERED_LINE.findall(text))
    return {number: rest for number, rest in lines if rest != "<...>"}


def _cpu_count(cursor: Cursor) -> int:
    if (count := cursor.number(4)) > _MAX_CPUS:
        raise DamageError(f"it claims {count:,} CPUs")
    return count


def _page_size(cursor: Cursor) -> int:
    size = cursor.number(4)
    if not 1024 <= size <= _MAX_PAGE_BYTES or size & (size - 1):
        raise DamageError(f"it claims pages of {size:,} bytes")
    return size


def find_unindexed_cpus(cursor: Cursor, layout: Layout, start: int) -> list[CpuData]:
    """Where the CPUs' pages lie in a version 7 file that was cut short, and so lost the index at its end.

    The CPUs' own numbers are lost too, so they are numbered in the order found.
    """
    page_bytes = layout.page_bytes
    offsets: list[int] = []
    packed, end = False, cursor.size
    with contextlib.suppress(DamageError):
        cursor.seek(start)
        for _ in range(_SECTIONS_TRIED):
            kind, packed, size = _read_section_header(cursor)
            if kind == _PAGES_SECTION:
                end = cursor.at + size if size else cursor.size + 1
                starts = (_packed_starts if packed else _plain_starts)(cursor, page_bytes, end)
                offsets.extend(itertools.islice(starts, _MAX_CPUS))
                break
            cursor.seek(cursor.at + size)
    spans = itertools.pairwise([*offsets, end])
    return [CpuData(cpu, at, until - at, page_bytes, packed) for cpu, (at, until) in enumerate(spans)]


def _packed_starts(cursor: Cursor, page_bytes: int, end: int) -> Iterator[int]:
    while (offset := cursor.at + -cursor.at % page_bytes) < end:
        cursor.seek(offset)
        yield offset
        for _ in range(cursor.number(4)):
            cursor.seek(cursor.number(4) + 4 + cursor.at)


def _plain_starts(cursor: Cursor, page_bytes: int, end: int) -> Iterator[int]:
    """Where each CPU's pages begin. A page opens with its time, which goes back only at the next CPU."""
    previous = None
    for offset in range(cursor.at + -cursor.at % page_bytes, end, page_bytes):
        cursor.seek(offset)
        time = cursor.number(8)
        if previous is None or time < previous:
            yield offset
        previous = time
