"""SQL over a capture, through DuckDB."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

import duckdb
import msgspec
import pyarrow as pa

from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, conform

_SCALARS = {
    msgspec.inspect.BoolType: pa.bool_(),
    msgspec.inspect.IntType: pa.int64(),
    msgspec.inspect.StrType: pa.string(),
    msgspec.inspect.DictType: pa.string(),  # as JSON text
}
_CONFIG = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
_BATCH_ROWS = 1 << 16


def query(capture: CaptureReader, text: str) -> pa.Table:
    """The result of the last statement. It runs on a thread of its own, so that Ctrl+C can stop it."""
    with duckdb.connect(config=dict(_CONFIG)) as connection, ThreadPoolExecutor(1) as thread:
        session = _Session(capture, connection)
        running = thread.submit(session.run, text)
        try:
            while not wait([running], timeout=0.1).done:
                pass
        except BaseException:
            session.stopped = True
            while not running.done():
                connection.interrupt()
                wait([running], timeout=0.05)
            raise
        try:
            return running.result()
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            tables = ", ".join(SCHEMAS)
            raise session.fault or InputError(
                f"The query failed. {error}\nThe tables are: {tables}, sources."
            ) from None


class _Session:
    """Streams the tables to DuckDB through our own reader.

    DuckDB's would take a path for a glob, skip checksums, hold every footer in memory, and lose a part
    that a live recording merges meanwhile.
    """

    def __init__(self, capture: CaptureReader, connection: duckdb.DuckDBPyConnection) -> None:
        self._capture, self._connection = capture, connection
        self._words: set[str] | None = None  # the names of the columns to read are among them; None for all
        self.stopped = False
        self.fault: InputError | None = None

    def run(self, text: str) -> pa.Table:
        for table in SCHEMAS:
            self._connection.register(table, _Stream(self, table))
        self._connection.register("sources", sources_table(self._capture.sources))
        self._connection.execute("set enable_progress_bar = false")
        result = pa.table({})
        for statement in self._connection.extract_statements(text):
            self._words = self._words_of_plan(statement.query)
            relation = self._connection.sql(statement)
            result = pa.table({}) if relation is None else pa.table(relation)
        return result

    def batches(self, table: str) -> Iterator[pa.RecordBatch]:
        schema = SCHEMAS[table]
        columns = [name for name in schema.names if self._words is None or name in self._words]
        try:
            for rows in self._capture.batches(table, columns or ["source"]):
                if self.stopped:
                    raise InputError("The query was stopped.")
                for first in range(0, len(rows), _BATCH_ROWS):
                    yield from conform(rows.slice(first, _BATCH_ROWS), schema).to_batches()
        except InputError as error:
            self.fault = error
            raise

    def _words_of_plan(self, statement: str) -> set[str] | None:
        """A stream cannot be told which columns are wanted, but the plan of the query names them."""
        try:
            plan = self._connection.execute(f"explain (format json) {statement}").fetchall()
        except duckdb.Error:  # running it will say what is wrong, if anything is
            return None
        return set(re.findall(r"\w+", str(plan)))


class _Stream:
    """A table in Arrow's PyCapsule interface."""

    def __init__(self, session: _Session, table: str) -> None:
        self._session, self._table = session, table

    def __arrow_c_schema__(self) -> object:
        return SCHEMAS[self._table].__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = pa.RecordBatchReader.from_batches(SCHEMAS[self._table], self._session.batches(self._table))
        return batches.__arrow_c_stream__()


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
