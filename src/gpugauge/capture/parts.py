"""Writes and reads a table's Parquet files. A part may be damaged, be a bomb, or have just been merged."""

import functools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.capture import layout
from gpugauge.columns.arrow import integers
from gpugauge.model.errors import InputError
from gpugauge.model.expansion import ALLOWANCE_BYTES, MAX_EXPANSION
from gpugauge.model.tables import FOREVER, LABEL, SCHEMAS, conform

# In a merged part's footer: a JSON list of how many rows it has of each part that it replaces.
ROWS_OF_EACH = b"gpugauge.rows_of_each"
_ROWS_WORTH_THREADS = 50_000
# A row of `work` in memory. The columns that a part lacks take their room too.
_ROW_BYTES = 256
_PARTS_IN_A_RUN, _PARTS_FOR_A_THREAD = 512, 128

# Large enough to compress well, and small enough that a buffered part stays near 60 MB.
PART_ROWS = 1 << 18
_RISING = {"id", "correlation", "submission_id", "queue_sequence", "iteration"}


@dataclass(slots=True)
class Part:
    """One file of a table. Times are its source's own, and without any `first_ns` is after `last_ns`."""

    path: str  # not a Path, which for 100,000 parts takes a second
    table: str
    numbers: range  # of the parts that it holds: one, or several if it was merged. Empty if it has no number.
    rows: int = 0
    first_ns: int = FOREVER  # the earliest start
    last_ns: int = -FOREVER  # the latest end
    submitted_ns: int = FOREVER  # the earliest start or submit
    fault: str | None = None  # why its footer could not be read

    def __fspath__(self) -> str:
        return self.path


def runs_of(parts: Iterable[Part], rows: int) -> Iterator[list[Part]]:
    """The parts in order, in lists of about this many rows, so that small ones are read together."""
    run: list[Part] = []
    held = 0
    for part in parts:
        run.append(part)
        held += part.rows
        if held >= rows or len(run) >= _PARTS_IN_A_RUN:
            yield run
            run, held = [], 0
    if run:
        yield run


def read_parts(parts: Sequence[Part], schema: pa.Schema) -> pa.Table:
    """These columns of the parts' rows, in the types of `schema`."""
    shares = [parts[at : at + _PARTS_FOR_A_THREAD] for at in range(0, len(parts), _PARTS_FOR_A_THREAD)]
    if len(shares) < 2:
        return _read_in_turn(parts, schema)
    # Arrow spends 100 to 300 µs on a file however small it is, and most of that without the GIL.
    with ThreadPoolExecutor(min(pa.cpu_count(), _PARTS_IN_A_RUN // _PARTS_FOR_A_THREAD)) as threads:
        return pa.concat_tables(threads.map(_read_in_turn, shares, [schema] * len(shares)))


def read_columns(parts: Sequence[Part], table: str, columns: Iterable[str]) -> pa.Table:
    """The same for columns of a table, by name."""
    return read_parts(parts, pa.schema([SCHEMAS[table].field(name) for name in columns]))


def _read_in_turn(parts: Sequence[Part], schema: pa.Schema) -> pa.Table:
    """Parts that follow one another with the same columns are converted together, which is far quicker."""
    tables: list[pa.Table] = []
    alike: list[pa.Table] = []
    columns: _Columns | None = None
    for part in parts:
        with naming_damage(part):
            earlier, (rows, columns) = columns, _read(part, schema, columns)
            if alike and columns is not earlier:
                tables, alike = [*tables, _conformed(alike, schema, parts)], []
            alike.append(rows)
    return pa.concat_tables([*tables, _conformed(alike, schema, parts)]) if alike else schema.empty_table()


@contextmanager
def naming_damage(part: Part) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{part.path} is damaged: {error}") from None


def where_now(part: Part) -> Part:
    """The part, or else the one that a live recording has merged it into."""
    folder, name = os.path.split(part.path)
    source = layout.parse_part_name(name)[0]
    for other in sorted(os.listdir(folder), key=lambda other: other != name):  # noqa: PTH208
        owner, numbers = layout.parse_part_name(other)
        if owner == source and numbers and layout.holds(numbers, part.numbers):
            return replace(part, path=os.path.join(folder, other), numbers=numbers)  # noqa: PTH118
    raise InputError(
        f"{part.path} has gone since the capture was opened. A recording with --keep drops its oldest rows "
        "as it goes: open it again, or save a copy to work on."
    )


class _Columns:
    """Where the wanted columns lie in parts of one Parquet schema."""

    def __init__(self, footer: pq.FileMetaData, table: str, wanted: pa.Schema) -> None:
        # `footer.schema` makes a cycle, and the collector does not know how much memory that holds.
        self.stored = pq.ParquetSchema(footer)
        _check_columns(self.stored.to_arrow_schema(), SCHEMAS[table])
        leaves = [(at, leaf.path.partition(".")[0], leaf) for at, leaf in enumerate(self.stored)]
        leaves = [found for found in leaves if found[1] in wanted.names]
        self.places = [at for at, _, _ in leaves]
        texts = [(at, name) for at, name, leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
        self.text_places = [at for at, _ in texts]
        # Labels stay as dictionaries. Other texts are written out for each row.
        self.spelt_out = [name for _, name in texts if wanted.field(name).type != LABEL]


def _read(part: Part, schema: pa.Schema, columns: _Columns | None) -> tuple[pa.Table, _Columns]:
    """`columns` are those of the part before, which as a rule fit this one too."""
    if part.fault:
        raise InputError(part.fault)
    try:
        file = pa.OSFile(part.path)
    except FileNotFoundError:
        return _read_merged(part, schema, columns)
    with file:
        size = file.size()
        # A small file is read in one go, and not in one for each column.
        handle = pa.BufferReader(file.read_buffer()) if size < 1 << 16 else file
        reader = _reader(handle, None, columns)
        footer = reader.metadata
        if columns is None or not columns.stored.equals(pq.ParquetSchema(footer)):
            columns = _Columns(footer, part.table, schema)
            reader = _reader(handle, footer, columns)
        _check_size(part, size, _unpacked_bytes(footer, columns))
        rows = reader.read_all(columns.places, use_threads=footer.num_rows > _ROWS_WORTH_THREADS)
    if columns.spelt_out:
        _check_size(part, size, sum(_text_bytes(rows[name]) for name in columns.spelt_out))
    return rows, columns


def _read_merged(part: Part, schema: pa.Schema, columns: _Columns | None) -> tuple[pa.Table, _Columns]:
    """The rows of a part that has gone, out of the part that it was merged into."""
    while True:
        merged = where_now(part)
        try:
            stated = (pq.read_metadata(merged.path).metadata or {})[ROWS_OF_EACH]
            before = sum(json.loads(stated)[: part.numbers.start - merged.numbers.start])
        except FileNotFoundError:  # it has been merged again just now
            continue
        except (KeyError, ValueError, TypeError):
            raise pa.ArrowInvalid(
                f"it has gone, and {merged.path} does not say where its rows are."
            ) from None
        rows, columns = _read(merged, schema, columns)
        return rows.slice(before, part.rows), columns


def _reader(
    handle: pa.NativeFile, footer: pq.FileMetaData | None, columns: _Columns | None
) -> pq.ParquetReader:
    reader = pq.ParquetReader()
    texts = columns and columns.text_places
    reader.open(
        handle, metadata=footer, read_dictionary=texts, pre_buffer=False, page_checksum_verification=True
    )
    return reader


def _conformed(alike: list[pa.Table], schema: pa.Schema, parts: Sequence[Part]) -> pa.Table:
    with naming_damage(
        parts[0] if len(parts) == 1 else replace(parts[0], path=f"{parts[0].path} or a later part")
    ):
        rows = pa.concat_tables(alike, promote_options="default") if len(alike) > 1 else alike[0]
        texts = [
            f.name for f in rows.schema if not (pa.types.is_integer(f.type) or pa.types.is_floating(f.type))
        ]
        rows = conform(rows.combine_chunks() if len(alike) > 8 else rows, schema)
        for name in texts:
            rows[name].validate(full=True)  # Parquet does not check that text is UTF-8
        return rows


def _unpacked_bytes(footer: pq.FileMetaData, columns: _Columns) -> int:
    """How much memory reading these columns will take, by what the footer says."""
    rows = values = page_bytes = 0
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        rows += abs(group.num_rows)
        page_bytes += group.total_byte_size
        values += sum([group.column(at).num_values for at in columns.places])
    if rows != footer.num_rows:
        raise pa.ArrowInvalid("its counts of rows differ.")
    return max(page_bytes, 8 * values, _ROW_BYTES * rows)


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


def _check_size(part: Part, file_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > ALLOWANCE_BYTES + MAX_EXPANSION * file_bytes:
        raise InputError(
            f"{part.path} unpacks to {unpacked_bytes >> 20:,} MiB, over {MAX_EXPANSION} times its size, "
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
