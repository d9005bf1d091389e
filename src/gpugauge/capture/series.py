"""The parts that one source has of one table: writing them, merging small ones and dropping old ones."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.capture import layout
from gpugauge.capture.footers import Footers
from gpugauge.capture.parts import ROWS_OF_EACH, Part, read_parts
from gpugauge.model.source import StoredTable
from gpugauge.model.tables import SCHEMAS

# Large enough to compress well, and small enough that a buffered part stays near 60 MB.
PART_ROWS = 1 << 18
# So many parts of one size are merged into one. A row is then written at most three or four times.
_MERGED_AT_ONCE = 64
_FEWEST_WORTH_MERGING = 9
_RISING = {"id", "correlation", "submission_id", "queue_sequence", "iteration"}


def write_part(
    root: Path, table: str, source_id: str, numbers: range, rows: pa.Table, each: Sequence[int] = ()
) -> Part:
    """Store rows as one part. `each` has the rows of every part that it replaces, if it is a merged one."""
    # Parquet gives up on a dictionary that changes within a column.
    rows = rows.unify_dictionaries()
    rising = [name for name in rows.column_names if name.endswith("_ns") or name in _RISING]
    repeating = [
        f"{f.name}.list.element" if pa.types.is_list(f.type) else f.name
        for f in rows.schema
        if f.name not in rising
    ]
    path = layout.part_path(root, table, source_id, numbers)
    path.parent.mkdir(exist_ok=True)
    with layout.atomically(path) as partial:
        with pq.ParquetWriter(
            partial,
            rows.schema,
            compression="zstd",
            use_dictionary=repeating,
            column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
            write_statistics=rising,
            write_page_checksum=True,
            store_schema=False,
        ) as file:
            file.write_table(rows, row_group_size=PART_ROWS)
            if each:
                file.add_key_value_metadata({ROWS_OF_EACH: json.dumps(each, separators=(",", ":"))})
        if each:  # the only other copy of these rows is about to go, so this one must outlast a power cut
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
    return Part(str(path), table, numbers, len(rows))


def merge_parts(root: Path, source_id: str, parts: Sequence[Part], each: Sequence[int]) -> Part:
    """Write one part with the rows of parts that follow one another. Readers then ignore those."""
    table, numbers = parts[0].table, range(parts[0].numbers.start, parts[-1].numbers.stop)
    return write_part(root, table, source_id, numbers, read_parts(parts, SCHEMAS[table]), each)


@dataclass
class _Sealed:
    part: Part
    period: int


class Series:
    """Keeps the number of files near one for every PART_ROWS rows, however small the parts that it is given.

    Rows of different periods are never merged, so that all tables can be cut at the same moment.
    """

    def __init__(self, root: Path, table: str, source_id: str) -> None:
        self.stored = StoredTable(name=table)
        self._root, self._source_id, self._footers = root, source_id, Footers(table)
        self._sealed: list[_Sealed] = []
        self._loose: list[Part] = []  # the latest, which may still be merged
        self._loose_rows: list[int] = []  # for each of their numbers
        self._period = 0

    @property
    def is_empty(self) -> bool:
        return not (self._sealed or self._loose)

    def append(self, rows: pa.Table) -> None:
        stored = self.stored
        part = write_part(
            self._root, stored.name, self._source_id, range(stored.parts, stored.parts + 1), rows
        )
        stored.parts, stored.rows = stored.parts + 1, stored.rows + len(rows)
        self._loose.append(part)
        self._loose_rows.append(len(rows))
        if sum(part.rows for part in self._loose) >= PART_ROWS:
            self._seal()
        while len(latest := self._loose[-_MERGED_AT_ONCE:]) == _MERGED_AT_ONCE:
            if len(latest[0].numbers) != len(latest[-1].numbers):
                break
            self._merge(_MERGED_AT_ONCE)

    def begin_period(self, period: int) -> None:
        if period != self._period:
            self._seal()
            self._period = period

    def drop(self, before_period: int, before_ns: int) -> list[Part]:
        """Give up the oldest parts, as far as they are this old. The caller deletes their files."""
        dropped = []
        while self._sealed and self._sealed[0].period < before_period:
            self._footers.describe(part := self._sealed[0].part)
            if part.last_ns > before_ns:
                break
            dropped.append(self._sealed.pop(0).part)
            self.stored.dropped_parts = part.numbers.stop
            self.stored.dropped_rows += part.rows
        return dropped

    def _seal(self) -> None:
        if len(self._loose) >= _FEWEST_WORTH_MERGING:
            self._merge(len(self._loose))
        self._sealed += [_Sealed(part, self._period) for part in self._loose]
        self._loose, self._loose_rows = [], []

    def _merge(self, count: int) -> None:
        parts = self._loose[-count:]
        each = self._loose_rows[parts[0].numbers.start - self.stored.parts :]
        self._loose[-count:] = [merge_parts(self._root, self._source_id, parts, each)]
        for part in parts:
            delete(part)


def delete(part: Part) -> None:
    """Windows refuses while a reader has the file open. It is ignored from now on in any case."""
    with suppress(OSError):
        Path(part).unlink()
