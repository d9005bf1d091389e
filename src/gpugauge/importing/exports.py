"""Reads gpugauge's own Chrome export back into a capture, with the help of keys that viewers pass over."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from gpugauge.capture import layout
from gpugauge.capture.reader import CaptureReader
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import column, with_columns
from gpugauge.importers.plumbing.files import FoundFile
from gpugauge.importers.plumbing.json_stream import open_json
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, TABLES, Batch, plain

# The first key, with a list of `ExportedSource`.
SOURCES = "gpugauge"
# The last key, with the rows that are no events, in objects that have "source", "table" and "columns".
OTHER_ROWS = "gpugaugeRows"
# An event's key for the number of its source, and for the columns that its track and name stand for.
ROW = "row"
# Exports tell hosts apart without naming them. No real host's name has a space.
HOST_ALIAS = "host "
_REMEDY = "Open the capture, or export it again."
# An id names files, so the export does not get to choose just any.
_ID = re.compile(r"[0-9a-f]{1,64}")


class ExportedSource(Struct):
    source: Source
    shift_ns: int  # what was added to its times


class _Event(Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: float = 0
    dur: float = 0
    args: dict[str, Any] = {}
    row: dict[str, Any] | None = None  # None for the names of tracks and the starts of arrows


class _OtherRows(Struct):
    source: int
    table: str
    columns: dict[str, list[Any]]


def read_export(file: FoundFile, root: Path) -> CaptureReader:
    """Make a capture at `root` from the export's events, as they are after any editing."""
    layout.create_or_join(root)
    reading, sources = Source(complete=True), _Sources(root, file.name, next(_listed_sources(file), []))
    try:
        with open_json(file, reading) as document:
            for key in document.keys():  # noqa: SIM118
                if key == "traceEvents":
                    for events in document.pieces(_Event):
                        sources.add_events(events)
                elif key == OTHER_ROWS:
                    for _ in document.elements():
                        sources.add_other_rows(document.value(_OtherRows))
                else:
                    document.skip()
    except (pa.ArrowException, OverflowError, FloatingPointError, TypeError) as error:
        raise InputError(f"{file.name} holds a value that no export has: {error}. {_REMEDY}") from None
    sources.close(reading.complete and not file.cut_short, reading.warnings)
    return CaptureReader(root)


def _listed_sources(file: FoundFile) -> Iterator[list[ExportedSource]]:
    """Reads only as far as the sources. They come first, unless a tool has reordered the keys."""
    with open_json(file, Source()) as document:
        for key in document.keys():  # noqa: SIM118
            if key == SOURCES and document.at_array():
                yield [document.value(ExportedSource) for _ in document.elements()]
            else:
                document.skip()


class _Sources:
    """Writes an export's rows to the sources that they came from."""

    def __init__(self, root: Path, name: str, listed: list[ExportedSource]) -> None:
        self._name, self._listed = name, listed
        self._complete = [each.source.complete for each in listed]
        ids = set()
        for source in (each.source for each in listed):
            if not _ID.fullmatch(source.id) or source.id in ids:
                source.id = layout.new_id()
            source.keep_ns = None
            ids.add(source.id)
        self._writers = {number: SourceWriter(root, each.source) for number, each in enumerate(listed)}
        # Any other category is a kind of work.
        self._tables = {name.removesuffix("s"): name for name, table in TABLES.items() if table.track}

    def add_events(self, events: list[_Event]) -> None:
        alike = defaultdict(list)
        for event in events:
            if event.row is not None:
                event.args.update(event.row)
                alike[event.row.get("source", 0), self._tables.get(event.cat, "work")].append(event)
        for (number, table), own in alike.items():
            writer = self._writer(number)
            writer.write(Batch(table, _rows_of(own, table, self._listed[number].shift_ns)))

    def add_other_rows(self, rows: _OtherRows) -> None:
        if rows.table in SCHEMAS:  # else it is of a later release
            known = [field for field in plain(SCHEMAS[rows.table]) if field.name in rows.columns]
            self._writer(rows.source).write(Batch(rows.table, pa.table(rows.columns, pa.schema(known))))

    def close(self, complete: bool, warnings: list[str]) -> None:
        self._writer(0).source.warnings += warnings
        for writer, was_complete in zip(self._writers.values(), self._complete, strict=True):
            writer.close(complete and was_complete)

    def _writer(self, number: int) -> SourceWriter:
        if number not in self._writers:
            raise InputError(
                f"{self._name} is an export of gpugauge's, but lacks its sources (the key "
                f'"{SOURCES}"): it was cut short, edited or made by version 0.2. {_REMEDY}'
            )
        return self._writers[number]


def _rows_of(events: list[_Event], table: str, shift_ns: int) -> pa.Table:
    declared, arguments = TABLES[table], [event.args for event in events]
    present = set().union(*arguments) - {"source"}
    fields = [field for field in plain(declared.schema) if field.name in present]
    # A grid is written as in "128x1x1".
    written = pa.struct({f.name: pa.string() if pa.types.is_list(f.type) else f.type for f in fields})
    found, columns = pa.array(arguments, written), {}
    for field in fields:
        values = found.field(field.name)
        if pa.types.is_list(field.type):
            values = pc.split_pattern(values, "x").cast(field.type)
        columns[field.name] = pc.subtract(values, shift_ns) if field.name in declared.moments else values
    # A float holds three decimals of microseconds exactly for 50 days.
    with np.errstate(invalid="raise", over="raise"):
        start_ns, length_ns = np.rint(np.array([(e.ts, e.dur) for e in events]).T * 1000).astype(np.int64)
    assert declared.span
    first, last = declared.span
    columns |= {first: column(start_ns - shift_ns), last: column(start_ns + length_ns - shift_ns)}
    rows = pa.table(columns)
    if "name" in declared.schema.names:
        rows = with_columns(rows, name=_without("unnamed", [event.name for event in events]))
    return with_columns(rows, kind=_without("work", [e.cat for e in events])) if table == "work" else rows


def _without(placeholder: str, texts: list[str]) -> pa.Array:
    return pa.array([None if text == placeholder else text for text in texts], pa.string())
