"""SQL over a capture, through DuckDB."""

import re
import sys
import tempfile
import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from gpugauge.capture.parts import Part, check_part, read_parts, runs_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import LABEL, SCHEMAS, plain

_SCALARS = {
    msgspec.inspect.BoolType: pa.bool_(),
    msgspec.inspect.IntType: pa.int64(),
    msgspec.inspect.StrType: pa.string(),
    msgspec.inspect.DictType: pa.string(),  # as JSON text
}
_CONFIG = {"autoinstall_known_extensions": False, "python_enable_replacements": False}
_RUN_ROWS = 1 << 16
_JOINED_FILES_KEPT = 8
# Earlier ones crash on the empty dictionary of a label that is always null. They get text, which is slower.
_TAKES_DICTIONARIES = [*map(int, re.findall(r"\d+", duckdb.__version__))] >= [1, 5, 1]
# A look at a table's first rows. Arrow would read on to the end after DuckDB has had enough.
_FIRST_ROWS = re.compile(
    r"\s*(select\s((?!from|distinct)[\w\s,*])+)?from\s+\w+\s+limit\s+(?P<rows>\d{1,9})[\s;]*", re.I
)


def query(capture: CaptureReader, text: str) -> pa.Table:
    """The result of the text's last statement. It runs on a thread of its own, so that Ctrl+C can stop it."""
    with (
        tempfile.TemporaryDirectory(prefix="gpugauge-", ignore_cleanup_errors=True) as scratch,
        duckdb.connect(config=dict(_CONFIG)) as connection,
        ThreadPoolExecutor(1) as thread,
    ):
        first = _FIRST_ROWS.fullmatch(text)
        files = _Files(capture, Path(scratch), int(first["rows"]) if first else sys.maxsize)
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
    """Gives Arrow one file for each run of parts: a large part itself, or small ones joined when asked for.

    DuckDB's own reader would take a path for a glob and skip checksums. Given every part, it and Arrow's
    would hold all their footers in memory, and lose those that a live recording merges meanwhile.
    """

    def __init__(self, capture: CaptureReader, scratch: Path, most_rows: int) -> None:
        self.fault: InputError | None = None
        self._capture, self._scratch, self._most_rows = capture, scratch, most_rows
        self._runs: list[tuple[list[Part], pa.Schema]] = []
        self._joined: deque[Path] = deque()
        self._reading = threading.Lock()

    def paths(self, table: str, columns: set[str]) -> list[str]:
        """The files for one scan of a table, which have at least these columns."""
        schema = pa.schema([f for f in SCHEMAS[table] if f.name in columns] or [SCHEMAS[table][0]])
        parts = self._capture.parts(table)
        needed = bisect_left(list(accumulate(part.rows for part in parts)), self._most_rows) + 1
        with self._reading:
            first = len(self._runs)
            self._runs += [(run, schema) for run in runs_of(parts[:needed], _RUN_ROWS)]
            return list(map(str, range(first, len(self._runs))))

    def open_input_file(self, path: str) -> pa.NativeFile:
        with self._reading:
            try:
                if self.fault is None:
                    return self._open(path, *self._runs[int(path)])
            except InputError as error:
                self.fault = error
        raise OSError("The query was stopped.")

    def close(self) -> None:
        with self._reading:
            self.fault = self.fault or InputError("The query was stopped.")

    def get_type_name(self) -> str:
        return "capture"

    def _open(self, name: str, run: list[Part], schema: pa.Schema) -> pa.NativeFile:
        if len(run) == 1 and run[0].rows >= _RUN_ROWS:
            check_part(run[0], schema)
            with suppress(FileNotFoundError):
                return pa.OSFile(run[0].path)
        # In memory, Arrow would read the whole table before it gave DuckDB a row.
        joined = self._scratch / name
        rows = read_parts(run, schema).unify_dictionaries()
        pq.write_table(
            rows,
            joined,
            compression="none",
            use_dictionary=_labels(schema),
            write_statistics=False,
            store_schema=False,
        )
        self._joined.append(joined)
        if len(self._joined) > _JOINED_FILES_KEPT:
            with suppress(OSError):  # Windows refuses if a slow scan still has it open
                self._joined.popleft().unlink()
        return pa.OSFile(str(joined))


_Files.__abstractmethods__ = frozenset()  # a dataset only opens files


class _Table(ds.FileSystemDataset):  # type: ignore[misc]
    """A table whose files are chosen when a scan begins, since they depend on its columns."""

    def __init__(self, files: _Files, table: str) -> None:
        self._files, self._table = files, table
        self._wanted: set[str] = set()
        self._choosing = threading.Lock()
        self._hold(["no scan has begun"])

    def _hold(self, paths: Sequence[str]) -> None:
        table = self._table
        schema = SCHEMAS[table] if _TAKES_DICTIONARIES else plain(SCHEMAS[table])
        system = fs.PyFileSystem(self._files)
        form = ds.ParquetFileFormat(
            pre_buffer=False, page_checksum_verification=True, dictionary_columns=_labels(schema)
        )
        super().__init__([form.make_fragment(path, system) for path in paths], schema, form, system)

    def _scanner_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """DuckDB makes the scanner, so this hook is the only way to learn its columns and set its options."""
        # Scans may begin at once and then get one another's files, so those have the columns of all so far.
        with self._choosing:
            self._wanted.update(options.get("columns") or self.schema.names)
            self._wanted.update(re.findall(r"\w+", str(options.get("filter"))))
            self._hold(self._files.paths(self._table, self._wanted))
        # Left to itself, Arrow reads a gigabyte ahead.
        frugal = {"batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}
        return {**super()._scanner_options(options), **frugal}


def _labels(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.type == LABEL]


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
