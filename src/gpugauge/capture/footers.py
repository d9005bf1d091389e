"""How many rows a part has and which times they cover, from its footer."""

import os
import re
import struct

import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.capture.parts import Part, naming_damage, read_parts
from gpugauge.columns.arrow import integers
from gpugauge.model.errors import InputError
from gpugauge.model.tables import FOREVER, SCHEMAS, TABLES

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


def _time_columns(table: str) -> list[str]:
    """A row's start and end, and its submit if the table has one."""
    span = TABLES[table].span
    return [*span, *(["submit_ns"] if "submit_ns" in SCHEMAS[table].names else [])] if span else []


class Footers:
    """Fills in the parts of one table.

    Arrow takes 100 µs for a footer, and a day of small parts has 400,000. So a footer that is laid out as
    ours are is searched for the few numbers that are needed, and only others are left to Arrow.
    """

    def __init__(self, table: str) -> None:
        self._names = _time_columns(table)
        self._heads = [_INT64 + bytes([len(name)]) + name.encode() for name in self._names]

    def describe(self, part: Part) -> None:
        """Raises FileNotFoundError if the part has gone. Any other fault is noted in it."""
        try:
            if not (self._heads and self._search(part, _tail(part.path))):
                self._parse(part)
        except InputError as error:
            os.stat(part.path)  # noqa: PTH116
            part.fault, part.rows = str(error), 0
            part.submitted_ns, part.first_ns, part.last_ns = -FOREVER, -FOREVER, FOREVER

    def _search(self, part: Part, tail: bytes) -> bool:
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
