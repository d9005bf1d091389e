"""Which parts a capture holds, their rows and times, and whether they are all that its sources wrote."""

import os
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.capture import layout
from gpugauge.capture.parts import Part, naming_damage, read_parts
from gpugauge.columns.arrow import integers
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source, StoredTable
from gpugauge.model.tables import FOREVER, SCHEMAS, TABLES
from gpugauge.model.units import counted, duration, listed

# From when until when a source's rows are missing, in its own times.
Hole = tuple[int, int]
_EVERYWHERE = (-FOREVER, FOREVER)
# The window of such an import ends when its last work does.
_ENDING_WITH_THEIR_WORK = ("kineto", "nsys", "rocprof_csv", "rocprof_json")
# With more files than this, reading them takes seconds longer than reading their rows.
_MANY_PARTS = 10_000

_TAIL_BYTES = 1 << 14
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0)
# A ColumnMetaData in Thrift's compact encoding, from after its name: the codec, the number of values, two
# sizes and an offset, and then statistics that begin with the largest and the smallest value.
_NUMBER = rb"[\x80-\xff]*[\x00-\x7f]"
_STATISTICS = re.compile(
    rb"\x15.\x16(%s)\x16%s\x16%s&%s<(?:\x18\x08(.{8})\x18\x08(.{8})|6(%s)\x00)" % ((_NUMBER,) * 5), re.DOTALL
)
# What stands before its name if it is a delta-encoded int64, as all our times are.
_INT64 = b"\x15\x04\x19%\x06\n\x19\x18"
_INTEGERS = [("INT64", "NONE"), ("INT64", "INT")]
_TIME = struct.Struct("<q").unpack


def file_names(folder: Path, suffix: str) -> list[str]:
    """The files of a capture's folder. "._x" files are macOS litter, and other hidden ones are unfinished."""
    if folder.is_symlink():
        raise InputError(f"{folder} is a link, and a capture is read only from its own folder. Copy it in.")
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        files = [entry for entry in entries if entry.name.endswith(suffix) and not entry.name.startswith(".")]
    for file in files:
        if file.is_symlink():
            raise InputError(
                f"{file.path} is a link, and a capture is read only from its own folder. Copy it in."
            )
        if not file.is_file():  # opening a pipe would wait for ever
            raise InputError(f"{file.path} is not a plain file. Take it out of the capture.")
    return [file.name for file in files]


def list_parts(root: Path, table: str, sources: Mapping[str, Source]) -> dict[str, list[Part]]:
    """A table's parts in order, by the id of their source. Raises FileNotFoundError if one goes.

    Parts that were merged or dropped are left out. They are there until their writer has deleted them.
    """
    folder, footers = f"{root / table}{os.sep}", Footers(table)
    named: defaultdict[str, list[Part]] = defaultdict(list)
    for name in sorted(file_names(root / table, ".parquet")):
        source_id, numbers = layout.parse_part_name(name)
        named[source_id].append(Part(folder + name, table, numbers))
    for source_id, parts in named.items():
        parts.sort(key=lambda part: (part.numbers.start, -part.numbers.stop))
        reached, kept = _stated(sources.get(source_id), table).dropped_parts, []
        for part in parts:
            if part.numbers.stop > reached or not part.numbers:
                if part.numbers and part.numbers.start < reached:
                    raise InputError(
                        f"{part.path} repeats rows of another part. Copy the whole folder again."
                    )
                footers.describe(part)
                kept.append(part)
                reached = max(reached, part.numbers.stop)
        named[source_id] = kept
    return dict(named)


def audit(source: Source, parts: Mapping[str, list[Part]]) -> tuple[list[str], list[Hole]]:
    """Which rows are missing, and when. If any are, it marks the source incomplete and adds a warning."""
    holes, lacking = [], []
    for table, own in parts.items():
        found = list(_missing(source, table, own))
        lacking += [what for what, _ in found]
        if table in ("work", "frames"):
            holes += [hole for _, hole in found]
    if not lacking and _lacks_last_parts(source, parts):
        lacking.append("its last parts")
        holes += [_between(source, parts["work"][-1:], [])]
    if lacking:
        source.complete = False
        idle = " Time that those rows may have covered is not counted as idle." * bool(holes)
        source.warnings.append(
            f"The capture is damaged: it lacks {listed(lacking, 4)}.{idle} Copy the whole folder again."
        )
    source.warnings += _remarks(source, sum(map(len, parts.values())))
    return lacking, holes


def _stated(source: Source | None, table: str) -> StoredTable:
    stated = (each for each in (source and source.tables) or () if each.name == table)
    return next(stated, StoredTable(name=table))


def _missing(source: Source, table: str, parts: list[Part]) -> Iterator[tuple[str, Hole]]:
    """Each stretch of a table that is missing or cannot be read: its name, and when it may have been."""
    stated = _stated(source, table)
    short = stated.rows - stated.dropped_rows - sum(part.rows for part in parts)
    if strays := [part for part in parts if not part.numbers]:
        if len(strays) < len(parts):
            raise InputError(
                f"{strays[0].path} is not a part that gpugauge wrote. Take it out of the capture."
            )
    else:  # a tool that rewrites a whole table names its files as it likes
        whole = [part for part in parts if not part.fault]
        last = max(stated.parts, parts[-1].numbers.stop if parts else 0)
        edges = [range(stated.dropped_parts), *(part.numbers for part in whole), range(last, last)]
        gaps = [(at, range(a.stop, b.start)) for at, (a, b) in enumerate(pairwise(edges)) if a.stop < b.start]
        for at, numbers in gaps:
            hole = _between(source, whole[max(at - 1, 0) : at], whole[at : at + 1])
            for part in parts if len(whole) < len(parts) else ():
                if part.fault and part.numbers.start in numbers:  # windows far from it still work
                    part.submitted_ns, part.first_ns, part.last_ns = hole[0], *hole
            name = f"part {numbers.start}" if len(numbers) == 1 else f"parts {numbers.start} to {numbers[-1]}"
            yield f"{name} of {table}", hole
        if gaps:
            return
    if short > 0:
        yield f"{counted(short, 'row')} of {table}", _EVERYWHERE


def _between(source: Source, before: list[Part], after: list[Part]) -> Hole:
    """The time between two parts, of which either may be absent. An import's are in no order of time."""
    if source.kind != "recording":
        return _EVERYWHERE
    return (before[0].last_ns if before else -FOREVER, after[0].first_ns if after else FOREVER)


def _lacks_last_parts(source: Source, parts: Mapping[str, list[Part]]) -> bool:
    """For a finished source that does not list its tables, and so has to be judged by its other figures."""
    if source.tables is not None or not source.complete:
        return False
    if source.kind == "recording":
        return (source.records or 0) > sum(part.rows for own in parts.values() for part in own)
    if source.format not in _ENDING_WITH_THEIR_WORK or source.window_end_ns is None:
        return False
    return source.window_end_ns > max((part.last_ns for part in parts["work"]), default=-FOREVER)


def _remarks(source: Source, parts: int) -> Iterator[str]:
    """Warnings of what --keep dropped, and of a recording whose parts were never merged."""
    keeps = f"The recording keeps only its latest {duration(source.keep_ns)} (--keep). It dropped"
    if dropped := [each for each in source.tables or () if each.dropped_rows and each.name in TABLES]:
        rows = ", ".join(f"{counted(each.dropped_rows, 'row')} of {each.name}" for each in dropped)
        yield f"{keeps} what came before {duration(source.window_start_ns)}: {rows}."
    if count := source.dropped_sources:
        yield f"{keeps} {counted(count, 'earlier process or window', 'earlier processes or windows')}."
    if parts > _MANY_PARTS and source.tables is None:
        yield (
            f"The recording is stored in {parts:,} files, which are slow to read. "
            "`gpugauge import OLD.gauge -o NEW.gauge` makes a copy in which they are merged."
        )


class Footers:
    """Fills in the rows and times of one table's parts, from their footers.

    Arrow takes 100 µs for a footer, and a day of small parts has 400,000. So a footer that is laid out as
    ours are is searched for the few numbers that are needed, and only others are left to Arrow.
    """

    def __init__(self, table: str) -> None:
        span = TABLES[table].span or ()
        self._names = [*span, "submit_ns"] if "submit_ns" in SCHEMAS[table].names else [*span]
        self._heads = [_INT64 + bytes([len(name)]) + name.encode() for name in self._names]

    def describe(self, part: Part) -> None:
        """Fill in a part's rows and times, or its fault. Raises FileNotFoundError if it has gone."""
        try:
            if not (self._heads and self._search(part, _tail(part.path))):
                self._parse(part)
        except InputError as error:
            os.stat(part.path)  # noqa: PTH116
            part.fault, part.rows = str(error), 0
            part.submitted_ns, part.first_ns, part.last_ns = -FOREVER, -FOREVER, FOREVER

    def _search(self, part: Part, tail: bytes) -> bool:
        """Fill in the part from the last bytes of its file. Gives False if the footer is not as ours are."""
        begin = len(tail) - 8 - int.from_bytes(tail[-8:-4], "little")
        if begin < 0 or not tail.endswith(b"PAR1"):
            return False
        found = []
        for head in self._heads:
            at = tail.find(head, begin)
            if at < 0 or (match := _STATISTICS.match(tail, at + len(head))) is None:
                return False
            found.append(match)
        start, end, submit = found[0], found[1], found[-1]
        # A second row group would have the columns again.
        if not (start[2] and end[2]) or tail.find(self._heads[0], start.end()) >= 0:
            return False
        count = start[1]
        part.rows = (
            count[0] if len(count) == 1 else sum((b & 127) << 7 * n for n, b in enumerate(count))
        ) >> 1
        part.first_ns, part.last_ns = _TIME(start[3])[0], _TIME(end[2])[0]
        part.submitted_ns = min(part.first_ns, _TIME(submit[3] or start[3])[0])
        return True

    def _parse(self, part: Part) -> None:
        """Fill in the part from its footer, or from its rows where the footer has no statistics."""
        with naming_damage(part):
            footer = pq.read_metadata(part.path)
            part.rows = footer.num_rows
            stored = pq.ParquetSchema(footer).names
            extents = {
                name: _extent(footer, stored.index(name)) if name in stored else None for name in self._names
            }
        if unstated := [name for name, extent in extents.items() if extent is None]:
            rows = read_parts([part], pa.schema(dict.fromkeys(unstated, pa.int64())))
            for name in unstated:
                times = integers(rows[name].drop_null())
                extents[name] = int(times.min(initial=FOREVER)), int(times.max(initial=-FOREVER))
        if self._names:
            start, end, *submit = (extents.get(name) or (FOREVER, -FOREVER) for name in self._names)
            part.first_ns, part.last_ns = start[0], end[1]
            part.submitted_ns = min(first for first, _ in (start, *submit))


def _extent(footer: pq.FileMetaData, column: int) -> tuple[int, int] | None:
    first, last = FOREVER, -FOREVER
    for number in range(footer.num_row_groups):
        known = footer.row_group(number).column(column).statistics
        if known and known.has_min_max and (known.physical_type, known.logical_type.type) in _INTEGERS:
            first, last = min(first, known.min), max(last, known.max)
        elif not known or known.num_values:
            return None
    return first, last


def _tail(path: str) -> bytes:
    file = os.open(path, _READING)
    try:
        if len(data := os.read(file, _TAIL_BYTES)) < _TAIL_BYTES:
            return data
        os.lseek(file, -_TAIL_BYTES, os.SEEK_END)
        return os.read(file, _TAIL_BYTES)
    finally:
        os.close(file)
