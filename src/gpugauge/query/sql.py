"""SQL over a capture, through DuckDB."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.dataset as ds

from gpugauge.capture.parts import Part, read_parts, runs_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, conform, plain

_SCALARS = {
    msgspec.inspect.BoolType: pa.bool_(),
    msgspec.inspect.IntType: pa.int64(),
    msgspec.inspect.StrType: pa.string(),
    msgspec.inspect.DictType: pa.string(),  # as JSON text
}
_CONFIG = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
_RUN_ROWS = 1 << 16
# Earlier ones crash on the empty dictionary of a label that is always null. They get text, which is slower.
_TAKES_DICTIONARIES = [*map(int, re.findall(r"\d+", duckdb.__version__))] >= [1, 5, 1]


def query(capture: CaptureReader, text: str) -> pa.Table:
    """The result of the text's last statement. It runs on a thread of its own, so that Ctrl+C can stop it."""
    faults: list[InputError] = []
    with duckdb.connect(config=dict(_CONFIG)) as connection, ThreadPoolExecutor(1) as thread:
        for table in SCHEMAS:
            connection.register(table, _Table(capture.parts(table), SCHEMAS[table], faults))
        connection.register("sources", sources_table(capture.sources))
        running = thread.submit(_run, connection, text)
        try:
            while not wait([running], timeout=0.1).done:
                pass
            return running.result()
        except (duckdb.Error, pa.ArrowException, OSError, InputError) as error:
            failed = f"The query failed. {error}\nThe tables are: {', '.join(SCHEMAS)}, sources."
            raise faults[0] if faults else InputError(failed) from None
        finally:
            faults.append(InputError("The query was stopped."))
            while not running.done():
                connection.interrupt()
                wait([running], timeout=0.05)


def _run(connection: duckdb.DuckDBPyConnection, text: str) -> pa.Table:
    connection.execute("set enable_progress_bar = false")
    result = connection.sql(text)
    return pa.table({}) if result is None else pa.table(result)


class _Table(ds.InMemoryDataset):  # type: ignore[misc]
    """A table that is read only as far as a query needs. Its faults go into `faults`, and any there stops it.

    DuckDB's own reader would take a path for a glob and skip checksums. Given every part, it and Arrow's
    would hold all their footers in memory, and lose those that a live recording merges meanwhile.
    """

    def __init__(self, parts: list[Part], schema: pa.Schema, faults: list[InputError]) -> None:
        super().__init__([], schema if _TAKES_DICTIONARIES else plain(schema))
        self._parts, self._stored, self._faults = parts, schema, faults

    def scanner(self, columns: list[str] | None = None, filter: ds.Expression | None = None) -> Any:
        """DuckDB asks for this at each scan. Arrow's own scanner would read on after a LIMIT is reached."""
        schema = pa.schema([self.schema.field(name) for name in columns or self.schema.names])
        reader = pa.RecordBatchReader.from_batches(schema, self._batches(schema, filter))
        return SimpleNamespace(to_reader=lambda: reader)

    def _batches(self, schema: pa.Schema, filter: ds.Expression | None) -> Iterator[pa.RecordBatch]:
        names = {*schema.names, *re.findall(r"\w+", str(filter))}
        stored = pa.schema([field for field in self._stored if field.name in names])
        try:
            for run in runs_of((part for part in self._parts if self._may_match(part, filter)), _RUN_ROWS):
                if self._faults:
                    raise self._faults[0]
                rows = read_parts(run, stored)
                rows = rows if _TAKES_DICTIONARIES else conform(rows, plain(stored))
                yield from (rows if filter is None else rows.filter(filter)).select(schema.names).to_batches()
        except InputError as error:
            self._faults.append(error)
            raise

    def _may_match(self, part: Part, filter: ds.Expression | None) -> bool:
        """False if a large part's statistics show that none of its rows passes the filter."""
        if filter is not None and part.rows >= _RUN_ROWS:
            with suppress(pa.ArrowException, OSError), pa.OSFile(part.path) as file:
                return bool(ds.ParquetFileFormat().make_fragment(file).subset(filter, self.schema).row_groups)
        return True


def sources_table(sources: list[Source]) -> pa.Table:
    """One row for each source. `source` repeats `id`, so that joins can say USING (source)."""
    rows = [
        msgspec.to_builtins(s) | {"source": s.id, "details": msgspec.json.encode(s.details).decode()}
        for s in sources
    ]
    fields = _arrow_type(msgspec.inspect.type_info(Source))
    return pa.Table.from_pylist(rows, pa.schema([("source", pa.string()), *fields]))


def _arrow_type(info: msgspec.inspect.Type) -> pa.DataType:
    match info:
        case msgspec.inspect.UnionType(types=(first, *_)):
            return _arrow_type(first)
        case msgspec.inspect.ListType(item_type=item) | msgspec.inspect.TupleType(item_types=(item, *_)):
            return pa.list_(_arrow_type(item))
        case msgspec.inspect.StructType(fields=fields):
            return pa.struct({field.name: _arrow_type(field.type) for field in fields})
    return _SCALARS[type(info)]
