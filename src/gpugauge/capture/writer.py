"""Writes one source into a capture. It owns its files, so writers share a capture without locks."""

import shutil
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from gpugauge.capture import layout
from gpugauge.capture.inventory import Footers, file_names
from gpugauge.capture.parts import PART_ROWS, Part, merge_parts, runs_of, where_now, write_part
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import column, same_label
from gpugauge.model.source import Source, StoredTable
from gpugauge.model.tables import FOREVER, SCHEMAS, TIMED, Batch, conform

# With `keep_ns`, rows are dropped in this many steps for each window.
_PERIODS_KEPT = 16
# Dropped files stay for a quarter of the window, within these bounds, for readers that have just begun.
_LEAST_GRACE_NS, _MOST_GRACE_NS = 2 * 10**9, 60 * 10**9
_MANY_SMALL_PARTS = 128
# So many parts of one size are merged into one. A row is then written at most three or four times.
_MERGED_AT_ONCE = 64
_FEWEST_WORTH_MERGING = 9


class SourceWriter:
    """Buffers batches into parts. The source stays marked incomplete until `close`.

    As a context manager it closes on success and leaves the source incomplete on an error.
    If the source has a `keep_ns`, each flush drops the rows that lie that far before its `window_end_ns`.
    """

    def __init__(self, root: Path, source: Source) -> None:
        layout.create_or_join(root)
        source.id = source.id or layout.new_id()
        source.complete = False
        self.root = root
        self.source = source
        self.rows_written: Counter[str] = Counter()
        self._pending: defaultdict[str, list[pa.Table]] = defaultdict(list)
        self._pending_rows: Counter[str] = Counter()
        self._tables = {table: _TableWriter(root, table, source.id) for table in SCHEMAS}
        self._dropped: deque[tuple[int, Part]] = deque()  # each with the time at which to delete it
        self._write_source()

    def write(self, batch: Batch) -> None:
        """Add rows. Those without an `id` are numbered, in the tables that have one."""
        table, rows = batch
        schema = SCHEMAS[table]
        if unknown := set(rows.column_names) - set(schema.names):
            raise KeyError(f"The table {table} has no column {sorted(unknown)}.")
        if not len(rows):
            return
        if "id" in schema.names and "id" not in rows.column_names:
            rows = rows.append_column("id", column(np.arange(len(rows)) + self.rows_written[table]))
        self.rows_written[table] += len(rows)
        self._pending_rows[table] += len(rows)
        self._pending[table].append(conform(rows, schema))
        if self._pending_rows[table] >= PART_ROWS:
            self._write_part(table)

    def flush(self) -> None:
        """Put everything so far on disk, with the source as it stands."""
        self._write_pending()
        self._write_source()
        self._delete_dropped(self.source.window_end_ns or 0)

    def close(self, complete: bool = True) -> None:
        self._write_pending()
        self.source.complete = complete
        self._write_source()
        self._delete_dropped(FOREVER)

    def expire(self, now_ns: int) -> bool:
        """After `close`, go on dropping rows as they grow old, and at last the source itself.

        Gives whether it has gone.
        """
        dropped = len(self._dropped)
        for tables in (TIMED, SCHEMAS):  # stacks stay for as long as any row may name them
            self._drop_old_rows(tables, now_ns)
            if not all(self._tables[table].is_empty for table in tables):
                break
        if len(self._dropped) > dropped:
            self._write_source()
        self._delete_dropped(now_ns)
        if self._dropped or not all(table.is_empty for table in self._tables.values()):
            return False
        (self.root / layout.SOURCES / f"{self.source.id}.json").unlink(missing_ok=True)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()

    def _write_pending(self) -> None:
        # Stacks go first, so that a kill leaves no row without its stack.
        for table in sorted(self._pending, key=TIMED.__contains__):
            self._write_part(table)
        if self.source.window_end_ns is not None:
            self._drop_old_rows(TIMED, self.source.window_end_ns)

    def _write_part(self, table: str) -> None:
        rows = pa.concat_tables(self._pending.pop(table))
        del self._pending_rows[table]
        self._tables[table].append(rows.set_column(0, "source", same_label(self.source.id, len(rows))))

    def _write_source(self) -> None:
        self.source.tables = [table.stored for table in self._tables.values() if table.stored.parts]
        layout.write_source(self.root, self.source)

    def _drop_old_rows(self, tables: Iterable[str], now_ns: int) -> None:
        if keep_ns := self.source.keep_ns:
            delete_at_ns = now_ns + min(max(keep_ns // 4, _LEAST_GRACE_NS), _MOST_GRACE_NS)
            for part in (part for table in tables for part in self._tables[table].drop(now_ns, keep_ns)):
                self.source.window_start_ns = max(self.source.window_start_ns or 0, part.last_ns)
                self._dropped.append((delete_at_ns, part))

    def _delete_dropped(self, now_ns: int) -> None:
        while self._dropped and self._dropped[0][0] <= now_ns:
            _delete(self._dropped.popleft()[1])


def copy_source(
    reader: CaptureReader, source: Source, root: Path, send: Callable[[str, Path], object] = shutil.copyfile
) -> None:
    """Put a source, as the reader saw it, into the capture at `root`. `send` copies or moves one file.

    Ids are random, so one that is there already is this very source, from another copy of its capture.
    The parts of both are kept, with the description of the one that has the latest.
    """
    description = root / layout.SOURCES / f"{source.id}.json"
    there = {table: _numbers_in(root / table, source.id) if description.exists() else [] for table in SCHEMAS}
    own = {table: reader.parts(table, source.id) for table in SCHEMAS}
    reached = {table: max((numbers.stop for numbers in held), default=0) for table, held in there.items()}
    is_later = any(parts[-1].numbers.stop > reached[table] for table, parts in own.items() if parts)
    if is_later or source.complete or not description.exists():
        with layout.atomically(description) as partial:
            partial.write_bytes(reader.descriptions[source.id])
    for table, parts in own.items():
        parts = [part for part in parts if not any(layout.holds(held, part.numbers) for held in there[table])]
        unmerged = source.tables is None and len(parts) > _MANY_SMALL_PARTS
        for run in _runs_to_merge(parts) if unmerged else ([part] for part in parts):
            (root / table).mkdir(exist_ok=True)
            if len(run) > 1:
                merge_parts(root, source.id, run, [part.rows for part in run])
            else:
                _send(run[0], root / table, send)


def _numbers_in(folder: Path, source_id: str) -> list[range]:
    named = map(layout.parse_part_name, file_names(folder, ".parquet"))
    return [numbers for owner, numbers in named if owner == source_id]


def _send(part: Part, folder: Path, send: Callable[[str, Path], object]) -> None:
    try:
        send(part.path, folder / Path(part.path).name)
    except FileNotFoundError:
        if (merged := where_now(part)).path == part.path:
            raise
        _send(merged, folder, send)


def _runs_to_merge(parts: list[Part]) -> list[list[Part]]:
    """A gap in the numbers stays a gap, so that the copy of a damaged capture is known to be damaged."""
    stretches: list[list[Part]] = []
    for part in parts:
        before = stretches[-1][-1].numbers if stretches else range(0)
        if not (len(before) == len(part.numbers) == 1 and before.stop == part.numbers.start):
            stretches.append([])
        stretches[-1].append(part)
    return [run for stretch in stretches for run in runs_of(stretch, PART_ROWS)]


class _TableWriter:
    """Writes one source's parts of one table, merges small ones and drops old ones.

    Parts are merged until they have PART_ROWS rows, and are then sealed. With `keep_ns`, time is divided into
    periods. Rows of different periods are never merged, so that all tables can be cut at the same moment.
    """

    def __init__(self, root: Path, table: str, source_id: str) -> None:
        self.stored = StoredTable(name=table)
        self._root, self._source_id, self._footers = root, source_id, Footers(table)
        self._sealed: deque[tuple[int, Part]] = deque()  # each with its period
        self._loose: list[Part] = []  # the latest, which may still be merged
        self._loose_rows: list[int] = []  # for each of their numbers
        self._period = 0

    @property
    def is_empty(self) -> bool:
        return not (self._sealed or self._loose)

    def append(self, rows: pa.Table) -> None:
        stored, number = self.stored, self.stored.parts
        part = write_part(self._root, stored.name, self._source_id, range(number, number + 1), rows)
        stored.parts, stored.rows = number + 1, stored.rows + len(rows)
        self._loose.append(part)
        self._loose_rows.append(len(rows))
        if sum(part.rows for part in self._loose) >= PART_ROWS:
            self._seal()
        while len(latest := self._loose[-_MERGED_AT_ONCE:]) == _MERGED_AT_ONCE:
            if len(latest[0].numbers) != len(latest[-1].numbers):
                break
            self._merge(_MERGED_AT_ONCE)

    def drop(self, now_ns: int, keep_ns: int) -> Iterator[Part]:
        """Give up the oldest parts, as far as they are older than `keep_ns`. The caller deletes the files."""
        period_ns, before_ns = max(keep_ns // _PERIODS_KEPT, 1), now_ns - keep_ns
        if now_ns // period_ns != self._period:
            self._seal()
            self._period = now_ns // period_ns
        while self._sealed and self._sealed[0][0] < before_ns // period_ns:
            self._footers.describe(part := self._sealed[0][1])
            if part.last_ns > before_ns:
                break
            self._sealed.popleft()
            self.stored.dropped_parts = part.numbers.stop
            self.stored.dropped_rows += part.rows
            yield part

    def _seal(self) -> None:
        if len(self._loose) >= _FEWEST_WORTH_MERGING:
            self._merge(len(self._loose))
        self._sealed += [(self._period, part) for part in self._loose]
        self._loose, self._loose_rows = [], []

    def _merge(self, count: int) -> None:
        parts = self._loose[-count:]
        each = self._loose_rows[parts[0].numbers.start - self.stored.parts :]
        self._loose[-count:] = [merge_parts(self._root, self._source_id, parts, each)]
        for part in parts:
            _delete(part)


def _delete(part: Part) -> None:
    """Windows refuses while a reader has the file open. It is ignored from now on in any case."""
    with suppress(OSError):
        Path(part.path).unlink()
