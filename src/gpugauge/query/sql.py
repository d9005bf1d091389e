"""SQL over a capture, through DuckDB."""

from pathlib import Path

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow.fs import LocalFileSystem

from gpugauge.capture.parts import check_part
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import LABEL, SCHEMAS

_SCALARS = {
    msgspec.inspect.BoolType: pa.bool_(),
    msgspec.inspect.IntType: pa.int64(),
    msgspec.inspect.StrType: pa.string(),
    msgspec.inspect.DictType: pa.string(),  # as JSON text
}


class _Parts(ds.FileSystemDataset):  # type: ignore[misc]
    """Left to itself, Arrow reads a gigabyte ahead, and may still be at it when the process exits."""

    def _scanner_options(self, options: dict[str, object]) -> dict[str, object]:
        # DuckDB makes the scanner, so this hook is the only way to its options.
        frugal = {"batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}
        return {**super()._scanner_options(options), **frugal}


def query(capture: CaptureReader, text: str) -> pa.Table:
    with duckdb.connect(
        config={"autoinstall_known_extensions": False, "python_enable_replacements": False}
    ) as connection:
        # DuckDB would read a path as a glob and skip checksums, so it gets the files through Arrow.
        for table, schema in SCHEMAS.items():
            parts = capture.parts(table)
            for part in parts if table in text.lower() else ():
                check_part(part)
            connection.register(table, _dataset(parts, schema))
        connection.register("sources", sources_table(capture.sources))
        try:
            connection.execute("set enable_progress_bar = false")
            result = connection.sql(text)
            return pa.table({}) if result is None else pa.table(result)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise InputError(
                f"The query failed. {error}\nThe tables are: {', '.join(SCHEMAS)}, sources."
            ) from None


def _dataset(parts: list[Path], schema: pa.Schema) -> _Parts:
    labels = [field.name for field in schema if field.type == LABEL]
    form = ds.ParquetFileFormat(pre_buffer=False, page_checksum_verification=True, dictionary_columns=labels)
    disk = LocalFileSystem()
    return _Parts([form.make_fragment(str(part), disk) for part in parts], schema, form, disk)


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
