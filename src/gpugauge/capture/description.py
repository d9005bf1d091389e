"""What a capture says about itself, without reading its rows."""

from msgspec import Struct

from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS


class Info(Struct, frozen=True, kw_only=True):
    """Its fields are the keys of `info --json`."""

    name: str
    format: str
    version: int
    writer: str | None
    created: str | None
    rows: dict[str, int]  # in each table
    sources: list[Source]


def info_of(reader: CaptureReader) -> Info:
    header = reader.header
    return Info(
        name=reader.name,
        format=header.format,
        version=header.version,
        writer=header.writer,
        created=header.created,
        rows={table: _count_rows(reader, table) for table in SCHEMAS},
        sources=reader.sources,
    )


def _count_rows(reader: CaptureReader, table: str) -> int:
    parts = reader.parts(table)
    if fault := next((part.fault for part in parts if part.fault), None):
        raise InputError(fault)
    return sum(part.rows for part in parts)
