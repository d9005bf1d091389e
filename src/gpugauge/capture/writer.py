"""Writes one source into a capture. It owns its files, so writers share a capture without locks."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.capture import layout
from gpugauge.columns.arrow import column, same_label
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, Batch, conform

# Large enough to compress well, and small enough that a buffered part stays near 60 MB.
PART_ROWS = 1 << 18
_RISING = {"id", "correlation", "submission_id", "queue_sequence", "iteration"}


class SourceWriter:
    """Buffers batches into parts. The source stays marked incomplete until `close`.

    As a context manager it closes on success and leaves the source incomplete on an error.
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
        self._parts: Counter[str] = Counter()
        layout.write_source(self.root, self.source)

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
        for table in list(self._pending):
            self._write_part(table)
        layout.write_source(self.root, self.source)

    def close(self, complete: bool = True) -> None:
        for table in list(self._pending):
            self._write_part(table)
        self.source.complete = complete
        layout.write_source(self.root, self.source)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()

    def _write_part(self, table: str) -> None:
        # Parquet gives up on a dictionary that changes within a column, hence the unifying.
        rows = pa.concat_tables(self._pending[table]).unify_dictionaries()
        rows = rows.set_column(0, "source", same_label(self.source.id, len(rows)))
        rising = [name for name in rows.column_names if name.endswith("_ns") or name in _RISING]
        repeating = [
            f"{f.name}.list.element" if pa.types.is_list(f.type) else f.name
            for f in rows.schema
            if f.name not in rising
        ]
        path = layout.part_path(self.root, table, self.source.id, self._parts[table])
        path.parent.mkdir(exist_ok=True)
        with layout.atomically(path) as partial:
            pq.write_table(
                rows,
                partial,
                compression="zstd",
                row_group_size=PART_ROWS,
                use_dictionary=repeating,
                column_encoding=dict.fromkeys(rising, "DELTA_BINARY_PACKED"),
                write_statistics=rising,
                write_page_checksum=True,
                store_schema=False,
            )
        self._parts[table] += 1
        del self._pending[table], self._pending_rows[table]
