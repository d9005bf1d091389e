"""One table of a capture as CSV, in which no text is a formula to a spreadsheet."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from gpugauge.capture.parts import read_parts, runs_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import compact
from gpugauge.model.tables import SCHEMAS, TIMED
from gpugauge.query.groups import shifts_ns
from gpugauge.query.scan import in_window, is_instant, time_columns
from gpugauge.query.selection import Selection
from gpugauge.reports.exports.pieces import Chunks, write_encoded

# Spreadsheets skip white space before they look for a formula's first sign.
_FORMULA = r"^([\t\r\n]|\s*[-=+@])"
_BATCH_ROWS = 1 << 15


def csv_rows(capture: CaptureReader, table: str, window: Selection | None) -> Iterator[pa.RecordBatch]:
    """The table as it is stored, and after its columns the source's rank and each row's duration."""
    shifts = shifts_ns(capture.sources)
    for source in capture.sources:
        parts, shift_ns = capture.parts(table, source.id), shifts[source.id]
        if window is not None:
            parts = [
                p
                for p in parts
                if p.first_ns + shift_ns < window.to_ns and p.last_ns + shift_ns >= window.from_ns
            ]
        for run in runs_of(parts, _BATCH_ROWS):
            rows = read_parts(run, SCHEMAS[table])
            if window is not None:
                start, end = (rows[name] for name in time_columns(table))
                start_ns, end_ns = (integers(column) + shift_ns for column in (start, end))
                known = pc.and_(start.is_valid(), end.is_valid())
                rows = rows.filter(pc.and_(known, in_window(start_ns, end_ns, window)))
            rows = rows.append_column("rank", pa.repeat(pa.scalar(source.rank, pa.int64()), len(rows)))
            if table in TIMED and not is_instant(table):
                first, last = time_columns(table)
                rows = rows.append_column("duration_ns", pc.subtract(rows[last], rows[first]))
            yield from (batch for batch in rows.to_batches(_BATCH_ROWS) if len(batch))


def write_csv(batches: Iterator[pa.RecordBatch], out: BinaryIO) -> None:
    write_encoded(_encode, enumerate(batches), out)


def _encode(numbered: tuple[int, pa.RecordBatch]) -> Chunks:
    number, rows = numbered
    cells, text = pa.table(list(map(_cells, rows.columns)), rows.column_names), pa.BufferOutputStream()
    csv.write_csv(cells, text, csv.WriteOptions(include_header=number == 0, batch_size=4096))
    return [memoryview(text.getvalue())]


def _cells(column: pa.Array) -> pa.Array:
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.int8())
    if pa.types.is_binary(column.type):
        return pa.array([None if report is None else f"0x{report.hex()}" for report in column.to_pylist()])
    if column.type == pa.list_(pa.string()):
        return _inert(pc.binary_join(column, " "))
    if pa.types.is_primitive(column.type):
        return column
    used = compact(column)
    return _inert(used.dictionary).take(used.indices)


def _inert(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, _FORMULA, r"'\1")
