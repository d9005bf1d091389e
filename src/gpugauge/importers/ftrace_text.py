"""ftrace as text: the kernel's `trace` and `trace_pipe` files, and what `trace-cmd report` prints."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.importers.drm import read_timeline
from gpugauge.importers.drm_events import TRACEPOINTS, Events, Trace, joined, make_events
from gpugauge.importers.plumbing.text import utf8_blocks, whole_rows
from gpugauge.importers.protocol import TraceFile, mark_incomplete
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from gpugauge.parallel.local import map_ahead

BLOCK_BYTES = 4 << 20
# The kernel's longest event is one page.
MAX_LINE_BYTES = 1 << 20

_HEADER_LINES = 50
_LONGEST_TASK = 200
_TASK = re.compile(
    rb"(?P<name>.*)-(?P<thread>\d{1,9}) +(?:\( *(?:(?P<pid>\d{1,9})|-+)\) +)?\[?(?P<cpu>\d{1,4})"
)
_EVENT_NAME = re.compile(rb" *(\w{1,100})")
# The first is the kernel's wording, and the others trace-cmd's.
_DROPPED = r"CPU:\d+ \[(?:LOST (?:\d{1,12} )?EVENTS|(?:\d{1,12} )?EVENTS DROPPED)\]"
_ENTRIES = re.compile(rb"entries-in-buffer/entries-written: (\d{1,18})/(\d{1,18})")
_CPUS = re.compile(rb"(?:^cpus=|#P:)(\d{1,4})\b", re.MULTILINE)
_COUNTER_TIME = r"\] +(\S+ +)?\d+: +\w+:"

# A thread's name may hold spaces, colons and digits, so a line is cut at its time.
_TIME = r" \d{1,10}\.\d{1,9}: +\S"
_NS_DIGITS = 9
_PIECES = 5  # task, time, event, fields, and all up to the next event


@dataclass(frozen=True)
class _Lines:
    """The events among some lines, as in `game-4615 [000] d.h. 884.283067: amdgpu_cs_ioctl: fields`."""

    task: pa.DictionaryArray  # all before the time
    time_ns: Ints
    event: pa.DictionaryArray
    pieces: pa.Array
    others: pa.Array  # the lines that are no events

    def fields(self, rows: Ints) -> pa.Array:
        return self.pieces.take(_PIECES * rows + 3)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    reader = _Reader(source)
    with file.open() as stream:
        yield from read_timeline(reader.stretches(stream, file.head), reader.trace, source)


class _Task(NamedTuple):
    name: str | None
    thread: int
    pid: int | None
    cpu: int


class _Reader:
    def __init__(self, source: Source) -> None:
        self.trace = Trace()
        self._source = source
        self._first_ns: dict[int, int] = {}  # by CPU
        self._overwritten: int | None = None
        self._gaps = self._dropped = 0

    def stretches(self, stream: BinaryIO, head: bytes) -> Iterator[Events]:
        blocks = self._whole_lines(utf8_blocks(stream, head, BLOCK_BYTES))
        for number, lines in enumerate(map_ahead(_split_lines, blocks)):
            if number == 0:
                self._read_header(lines)
            self._note_others(lines.others)
            if len(lines.time_ns):
                yield self._events(lines)
        self._account()

    def _whole_lines(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        too_long = InputError(f"It has a line of over {MAX_LINE_BYTES:,} bytes, which ftrace never writes.")
        blocks = (block.replace(b"\r", b"\n") for block in blocks)
        for block in whole_rows(blocks, lambda data: data.rfind(b"\n") + 1, MAX_LINE_BYTES, too_long):
            if block.endswith(b"\n"):
                yield block
            elif block.strip():
                mark_incomplete(
                    self._source, "Its last line has no line break, so the file may have been cut short."
                )
                yield block + b"\n"

    def _read_header(self, lines: _Lines) -> None:
        start = b"".join(lines.others[:_HEADER_LINES].to_pylist())
        if entries := _ENTRIES.search(start):
            self._overwritten = max(0, int(entries[2]) - int(entries[1]))
        if cpus := _CPUS.search(start):
            self._source.cores = int(cpus[1])
        if not len(lines.time_ns) and pc.any(pc.match_substring_regex(lines.others, _COUNTER_TIME)).as_py():
            raise InputError(
                "Its times are counts, not seconds, as with the clocks counter, uptime and x86-tsc. "
                "Record it again with: trace-cmd record -C mono"
            )

    def _note_others(self, others: pa.Array) -> None:
        notices = pc.extract_regex(others, f"(?P<notice>{_DROPPED})").drop_null()
        for notice in pc.struct_field(notices, 0).to_pylist():
            self._gaps += 1
            self._dropped += sum(map(int, re.findall(rb"(\d+) EVENTS", notice)))
        # A GPU event whose time cannot be read must not pass for a comment.
        found = pc.extract_regex(others, rf"^[^#].* (?P<name>{'|'.join(TRACEPOINTS)}): ").drop_null()
        for name in pc.value_counts(pc.struct_field(found, 0)).to_pylist():
            self.trace.unreadable[name["values"].decode()] += name["counts"]

    def _events(self, lines: _Lines) -> Events:
        self.trace.saw(int(lines.time_ns.min()), int(lines.time_ns.max()))
        thread = self._threads(lines)
        codes = lines.event.indices.to_numpy()
        counts, found = np.bincount(codes), []
        for code, text in enumerate(lines.event.dictionary.to_pylist()):
            name = word[1].decode() if (word := _EVENT_NAME.match(text)) else "unknown"
            self.trace.count(name, int(counts[code]))
            if name in TRACEPOINTS:
                found.append(self._of_one_kind(name, lines, np.flatnonzero(codes == code), thread))
        return joined(found)

    def _threads(self, lines: _Lines) -> Ints:
        """Each line's thread, or -1. Notes the threads' names, and when each CPU is first seen."""
        codes = lines.task.indices.to_numpy()
        tasks = [_parse_task(text[-_LONGEST_TASK:]) for text in lines.task.dictionary.to_pylist()]
        # Codes are given in the order of first appearance.
        first = np.searchsorted(np.maximum.accumulate(codes), np.arange(len(tasks)))
        for task, time_ns in zip(tasks, lines.time_ns[first].tolist(), strict=True):
            if task is not None:
                self._first_ns.setdefault(task.cpu, time_ns)
                if task.name:
                    self.trace.thread_names[task.thread] = task.name
                if task.pid:
                    self.trace.process_of_thread[task.thread] = task.pid
        thread: Ints = np.array([task.thread if task else -1 for task in tasks])[codes]
        return thread

    def _of_one_kind(self, name: str, lines: _Lines, rows: Ints, thread: Ints) -> Events:
        point = TRACEPOINTS[name]
        found = pc.extract_regex(lines.fields(rows), point.pattern)
        whole = found.is_valid().to_numpy(zero_copy_only=False) & (thread[rows] >= 0)
        self.trace.unreadable[name] += int((~whole).sum())
        found, rows = found.filter(pa.array(whole)), rows[whole]
        parts = {f.name: self._part(f.name, found.field(f.name), point.by_address) for f in found.type}
        return make_events(point, lines.time_ns[rows], thread[rows], parts)

    def _part(self, part: str, text: pa.Array, by_address: bool) -> NDArray[Any]:
        if part in ("ring", "device"):
            return (self.trace.rings if part == "ring" else self.trace.devices).encode(text)
        digits = pc.binary_join_element_wise(b"0x", text, b"") if by_address else text
        return np.asarray(digits.view(pa.string()).cast(pa.uint64()))

    def _account(self) -> None:
        if self._overwritten != 0:
            self.trace.covered_from_ns += self._first_ns.values()
        lost = (self._overwritten or 0) + self._dropped
        self._source.lost = lost or (0 if self._overwritten == 0 and not self._gaps else None)
        self.trace.gaps = self._gaps


@functools.lru_cache(1 << 16)
def _parse_task(text: bytes) -> _Task | None:
    if not (found := _TASK.match(text)):
        return None
    name = found["name"].strip().decode(errors="replace")
    return _Task(
        name=None if name == "<...>" else name,
        thread=int(found["thread"]),
        pid=int(found["pid"]) if found["pid"] else None,
        cpu=int(found["cpu"]),
    )


def _split_lines(block: bytes) -> _Lines:
    """Cuts whole lines into columns. They stay bytes, since a thread's name need not be UTF-8."""
    letters = np.frombuffer(block, np.uint8)
    end = np.flatnonzero(letters == ord("\n"))
    start = np.r_[0, end[:-1] + 1]
    lines = _pieces(block, np.r_[0, end + 1])
    column = pc.find_substring_regex(lines, _TIME).to_numpy()
    is_event = (column > 0) & (letters[start] != ord("#"))
    start, time_at, end = start[is_event], (start + column + 1)[is_event], end[is_event]
    time_ns, time_end = _read_times(letters, time_at)
    colons = np.append(np.flatnonzero(letters == ord(":")), len(block))
    name_end = np.minimum(colons[np.searchsorted(colons, time_end, side="right")], end)
    pieces = _pieces(block, np.stack([start, time_at, time_end + 2, name_end, end], axis=1).ravel())
    first = _PIECES * np.arange(len(start))
    return _Lines(
        task=pieces.take(first).dictionary_encode(),
        time_ns=time_ns,
        event=pieces.take(first + 2).dictionary_encode(),
        pieces=pieces,
        others=lines.filter(pa.array(~is_event)),
    )


def _pieces(block: bytes, cuts: Ints) -> pa.Array:
    """The bytes between each cut and the next, as an Arrow array that shares the block's memory."""
    offsets = pa.py_buffer(cuts.astype(np.int32) if len(cuts) else np.zeros(1, np.int32))
    return pa.Array.from_buffers(pa.binary(), max(0, len(cuts) - 1), [None, offsets, pa.py_buffer(block)])


def _read_times(letters: np.ndarray, at: Ints) -> tuple[Ints, Ints]:
    """Exact nanoseconds from seconds with a fraction, and where each number ends."""
    seconds, point = _read_digits(letters, at)
    fraction, end = _read_digits(letters, point + 1)
    # No real clock gets past the year 2116, and differences of the rest cannot overflow.
    seconds = np.minimum(seconds, (1 << 62) // 10**_NS_DIGITS)
    return seconds * 10**_NS_DIGITS + fraction * 10 ** (_NS_DIGITS - (end - point - 1)), end


def _read_digits(letters: np.ndarray, at: Ints) -> tuple[Ints, Ints]:
    value = np.zeros(len(at), np.int64)
    while (going := (digit := letters[at] - np.uint8(ord("0"))) < 10).any():
        value = np.where(going, value * 10 + digit, value)
        at = at + going
    return value, at
