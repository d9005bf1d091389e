"""SQL over a capture, through DuckDB."""

import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs

from gpugauge.capture.parts import read_parts, runs_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import labels
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import LABEL, SCHEMAS

_SCALARS = {
    msgspec.inspect.BoolType: pa.bool_(),
    msgspec.inspect.IntType: pa.int64(),
    msgspec.inspect.StrType: pa.string(),
    msgspec.inspect.DictType: pa.string(),  # as JSON text
}
_CONFIG = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
_RUN_ROWS = 1 << 16


def query(capture: CaptureReader, text: str) -> pa.Table:
    """The result of the last statement. It runs on a thread of its own, so that Ctrl+C can stop it."""
    files = _Files(capture)
    with duckdb.connect(config=dict(_CONFIG)) as connection, ThreadPoolExecutor(1) as thread:
        for table in SCHEMAS:
            connection.register(table, _Table(files, table))
        connection.register("sources", sources_table(capture.sources))
        running = thread.submit(_run, connection, text)
        try:
            while not wait([running], timeout=0.1).done:
                pass
            return running.result()
        except (duckdb.Error, pa.ArrowException, OSError, InputError) as error:
            failed = f"The query failed. {error}\nThe tables are: {', '.join(SCHEMAS)}, sources."
            raise files.fault or InputError(failed) from None
        finally:
            files.close()
            while not running.done():
                connection.interrupt()
                wait([running], timeout=0.05)


def _run(connection: duckdb.DuckDBPyConnection, text: str) -> pa.Table:
    connection.execute("set enable_progress_bar = false")
    result = connection.sql(text)
    return pa.table({}) if result is None else pa.table(result)


class _Files(fs.FileSystemHandler):  # type: ignore[misc]
    """Offers each run of parts as an Arrow file "TABLE/NUMBER", which our reader fills when it is opened.

    DuckDB's own reader would take a path for a glob and skip checksums. It and Arrow's would both hold every
    footer in memory, and lose a part that a live recording merges meanwhile.
    """

    def __init__(self, capture: CaptureReader) -> None:
        self.runs = {table: list(runs_of(capture.parts(table), _RUN_ROWS)) for table in SCHEMAS}
        self.wanted: dict[str, frozenset[str]] = dict.fromkeys(SCHEMAS, frozenset())
        self.fault: InputError | None = None
        self._reading = threading.Lock()
        self._content = functools.lru_cache(maxsize=4)(self._read)  # Arrow opens each file twice

    def open_input_file(self, path: str) -> pa.NativeFile:
        table, _, number = path.partition("/")
        with self._reading:
            try:
                if self.fault is None:
                    return pa.BufferReader(self._content(table, int(number), self.wanted[table]))
            except InputError as error:
                self.fault = error
        raise OSError("The query was stopped.")

    def close(self) -> None:
        with self._reading:
            self.fault = self.fault or InputError("The query was stopped.")
            self._content.cache_clear()

    def _read(self, table: str, number: int, wanted: frozenset[str]) -> pa.Buffer:
        schema = SCHEMAS[table]
        rows = read_parts(
            self.runs[table][number], pa.schema([f for f in schema if f.name in wanted] or [schema[0]])
        )
        # The others keep their places, since a second scan may want more between two openings.
        others = pa.nulls(len(rows))
        rows = pa.table({name: _safe(rows[name]) if name in wanted else others for name in schema.names})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, rows.schema) as file:
            file.write_table(rows.unify_dictionaries(), _RUN_ROWS)
        return sink.getvalue()

    def get_type_name(self) -> str:
        return "capture"


_Files.__abstractmethods__ = frozenset()  # a dataset only opens files


def _safe(values: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    """DuckDB before 1.5.1 can crash on a dictionary that is empty."""
    unused = values.type == LABEL and values.null_count == len(values)
    return labels(np.full(len(values), -1), [""]) if unused else values


class _Table(ds.FileSystemDataset):  # type: ignore[misc]
    def __init__(self, files: _Files, table: str) -> None:
        self._files, self._table = files, table
        form, system = ds.IpcFileFormat(), fs.PyFileSystem(files)
        fragments = [form.make_fragment(f"{table}/{at}", system) for at in range(len(files.runs[table]))]
        super().__init__(fragments, SCHEMAS[table], form, system)

    def _scanner_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """DuckDB makes the scanner, so this hook is the only way to learn its columns and set its options."""
        columns = options.get("columns") or SCHEMAS[self._table].names
        self._files.wanted[self._table] |= {*columns, *re.findall(r"\w+", str(options.get("filter")))}
        # Left to itself, Arrow reads a gigabyte ahead.
        frugal = {"batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}
        return {**super()._scanner_options(options), **frugal}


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
