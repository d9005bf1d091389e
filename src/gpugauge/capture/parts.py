"""Reads one Parquet part, which may be damaged or a bomb."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.columns.arrow import integers
from gpugauge.model.errors import InputError
from gpugauge.model.expansion import ALLOWANCE_BYTES, MAX_EXPANSION
from gpugauge.model.tables import LABEL, SCHEMAS, conform

_ROWS_WORTH_THREADS = 50_000
# A row of `work` in memory. The columns that a part lacks take their room too.
_ROW_BYTES = 256


def check_part(part: Path) -> None:
    """Refuse a bomb before another reader gets it. Text that is no label has to be read for that."""
    spelt_out = [f for f in SCHEMAS[part.parent.name] if f.type in (pa.binary(), pa.list_(pa.string()))]
    read_part(part, pa.schema(spelt_out))


def read_extent(part: Path) -> tuple[int, int, int] | None:
    """The first start, the last end and the number of rows, if the footer has them."""
    with _opened(part) as handle:
        footer = pq.read_metadata(handle)
        names = _schema(footer).names
        if not ("start_ns" in names and "end_ns" in names and footer.num_rows):
            return None
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        starts = [group.column(names.index("start_ns")).statistics for group in groups]
        ends = [group.column(names.index("end_ns")).statistics for group in groups]
        if not all(known and known.has_min_max and type(known.min) is int for known in starts + ends):
            return None
        return min(known.min for known in starts), max(known.max for known in ends), footer.num_rows


def read_part(part: Path, schema: pa.Schema) -> pa.Table:
    with _opened(part) as handle:
        footer = _footer(part, handle)
        leaves = {leaf.path.partition(".")[0]: leaf for leaf in _schema(footer)}
        wanted = [name for name in schema.names if name in leaves]
        texts = [name for name in wanted if leaves[name].physical_type == "BYTE_ARRAY"]
        file = pq.ParquetFile(
            handle,
            metadata=footer,
            read_dictionary=[leaves[name].path for name in texts],
            pre_buffer=False,
            page_checksum_verification=True,
        )
        rows = file.read(wanted, use_threads=footer.num_rows > _ROWS_WORTH_THREADS)
        # Labels stay as dictionaries. Other texts are about to be written out for each row.
        spelt_out = (rows[name] for name in texts if schema.field(name).type != LABEL)
        _check_size(part, handle, sum(map(_text_bytes, spelt_out)))
        rows = conform(rows, schema)
        for name in texts:
            rows[name].validate(full=True)  # Parquet does not check that text is UTF-8
        return rows


@contextmanager
def _opened(part: Path) -> Iterator[pa.NativeFile]:
    try:
        with pa.OSFile(str(part)) as handle:
            yield handle
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{part} is damaged: {error}") from None


def _schema(footer: pq.FileMetaData) -> pq.ParquetSchema:
    # `footer.schema` makes a cycle, and the collector does not know how much memory that holds.
    return pq.ParquetSchema(footer)


def _footer(part: Path, handle: pa.NativeFile) -> pq.FileMetaData:
    footer = pq.read_metadata(handle)
    _check_columns(_schema(footer).to_arrow_schema(), SCHEMAS[part.parent.name])
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    if footer.num_rows != sum(abs(group.num_rows) for group in groups):
        raise pa.ArrowInvalid("its counts of rows differ.")
    values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
    page_bytes = sum(group.total_byte_size for group in groups)
    _check_size(part, handle, max(page_bytes, 8 * values, _ROW_BYTES * footer.num_rows))
    return footer


def _check_columns(stored: pa.Schema, known: pa.Schema) -> None:
    types = dict(zip(stored.names, stored.types, strict=True))
    if len(types) < len(stored):
        raise pa.ArrowInvalid("two columns have one name.")
    for name, expected in zip(known.names, known.types, strict=True):
        found = types.get(name, expected)
        if found != expected and _kind(found) not in ("null", kind := _kind(expected)):
            raise pa.ArrowInvalid(f"its column {name} holds {found}, and not {kind}.")


@functools.cache
def _kind(of: pa.DataType) -> str:
    """A tool that rewrites a part may choose other widths, and pandas turns integers with nulls to floats."""
    if pa.types.is_dictionary(of):
        return _kind(of.value_type)
    if pa.types.is_list(of) or pa.types.is_large_list(of):
        return "lists"
    if pa.types.is_integer(of) or pa.types.is_floating(of):
        return "numbers"
    return str(of).removeprefix("large_").removesuffix("_view")


def _check_size(part: Path, handle: pa.NativeFile, unpacked_bytes: int) -> None:
    if unpacked_bytes > ALLOWANCE_BYTES + MAX_EXPANSION * handle.size():
        raise InputError(
            f"{part} unpacks to {unpacked_bytes >> 20:,} MiB, over {MAX_EXPANSION} times its size, "
            "which real captures do not. If you trust it, read it with DuckDB."
        )


def _text_bytes(column: pa.ChunkedArray) -> int:
    total = 0
    for chunk in column.chunks:
        values = chunk.values if pa.types.is_list(chunk.type) else chunk
        if pa.types.is_dictionary(values.type):
            lengths = [len(text.as_buffer()) for text in values.dictionary]
            total += int(np.array([*lengths, 0])[integers(values.indices)].sum())
    return total
