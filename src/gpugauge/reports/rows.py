"""The result of a query, as aligned text or JSON. It may have millions of rows, which is beyond Rich."""

import itertools
import sys
from collections.abc import Callable
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.model.units import counted
from gpugauge.reports.exports.pieces import Piece, concatenate
from gpugauge.reports.text import printable, to_json, to_json_each

_BATCH_ROWS = 1 << 15
# A longer cell is printed whole, but pushes its row's other cells along instead of widening every row.
_WIDEST_COLUMN = 60
_NULL = "null"
# Turns values into one text each.
_Spell = Callable[[list[object]], list[str] | list[bytes]]


def print_rows(rows: pa.Table) -> None:
    if not rows.num_columns:
        return
    names = [printable(name) for name in rows.column_names]
    numeric = [_is_number(column.type) and column.null_count < len(column) for column in rows.columns]
    widths = [max(len(name), _width(column)) for name, column in zip(names, rows.columns, strict=True)]
    heading = [pa.array([name, "-" * width]) for name, width in zip(names, widths, strict=True)]
    _print_lines(heading, 2, widths, numeric)
    for batch in filter(len, rows.to_batches(_BATCH_ROWS)):
        _print_lines([_as_text(column) for column in batch.columns], len(batch), widths, numeric)


def print_json_rows(rows: pa.Table) -> None:
    """A list of objects, one a line. NaN and infinity become null."""
    keys = [to_json(name) + b":" for name in _distinct(rows.column_names)]
    out, first = sys.stdout.buffer, True
    for batch in filter(len, rows.to_batches(_BATCH_ROWS)):
        pieces: list[Piece] = []
        for key, column in zip(keys, batch.columns, strict=True):
            pieces += [b"," if pieces else b",\n{", key, _cells(column, to_json_each)]
        lines = _lines([*pieces, b"}"], len(batch))
        out.write(b"[" + lines[1:] if first else lines)
        first = False
    out.write(b"[]\n" if first else b"\n]\n")
    out.flush()


def _distinct(names: list[str]) -> list[str]:
    """Numbers repeated names. A join can give two columns one name, and an object has each key once."""
    chosen: list[str] = []
    for name in names:
        numbered = (f"{name}_{n}" for n in itertools.count(1) if f"{name}_{n}" not in names)
        chosen.append(next(option for option in itertools.chain([name], numbered) if option not in chosen))
    return chosen


def _width(column: pa.ChunkedArray) -> int:
    if pa.types.is_integer(column.type) and column.null_count < len(column):
        ends = pc.min_max(column).as_py().values()
        return max(len(_NULL) * bool(column.null_count), *(len(str(end)) for end in ends))
    widest = 0
    for first in range(0, len(column), _BATCH_ROWS):
        cells = _as_text(column[first : first + _BATCH_ROWS].combine_chunks())
        widest = max(
            widest, len(cells) if isinstance(cells, bytes) else pc.max(pc.utf8_length(cells)).as_py()
        )
        if widest >= _WIDEST_COLUMN:
            return _WIDEST_COLUMN
    return widest


def _print_lines(columns: list[Piece], rows: int, widths: list[int], numeric: list[bool]) -> None:
    pieces: list[Piece] = []
    for cells, width, right in zip(columns, widths, numeric, strict=True):
        pieces += [_padded(cells, width, right), b"  "]
    pieces[-2:] = [pieces[-2] if numeric[-1] else columns[-1], b"\n"]
    sys.stdout.write(str(_lines(pieces, rows), "utf-8"))


def _padded(cells: Piece, width: int, right: bool) -> Piece:
    if isinstance(cells, bytes):
        return cells.rjust(width) if right else cells.ljust(width)
    return (pc.utf8_lpad if right else pc.utf8_rpad)(cells, width)


def _lines(pieces: list[Piece], rows: int) -> bytes | memoryview:
    lines = concatenate(pieces)
    return lines * rows if isinstance(lines, bytes) else lines


def _as_text(column: pa.Array) -> Piece:
    if _is_number(column.type) and column.null_count < len(column):
        return column.cast(pa.string()).fill_null(_NULL)
    return _cells(column, lambda values: [_NULL if v is None else printable(str(v)) for v in values], ", ")


def _cells(column: pa.Array, spell: _Spell, comma: str = ",") -> Piece:
    """A column as text. Arrow converts numbers, and `spell` only distinct texts and rare types."""
    kind = column.type
    if column.null_count == len(column):
        return _NULL.encode()
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        cells = column.cast(pa.string())
    elif pa.types.is_list(kind) and pa.types.is_integer(kind.value_type) and not column.values.null_count:
        cells = pc.binary_join_element_wise(
            "[", pc.binary_join(column.cast(pa.list_(pa.string())), comma), "]", ""
        )
    elif pa.types.is_string(kind):
        encoded = column.dictionary_encode()
        cells = pa.array(spell(encoded.dictionary.to_pylist()), pa.large_string()).take(encoded.indices)
    else:
        cells = pa.array(spell(_values(column)), pa.large_string())
    return cells.fill_null(_NULL)


def _values(column: pa.Array) -> list[object]:
    try:
        values: list[object] = column.to_pylist()
    except (ValueError, OverflowError):  # Python has no nanoseconds, no year 10000, and maybe no time zones
        values = column.cast(_with_times_as_text(column.type)).to_pylist()
    return list(map(_with_intervals_as_text, values)) if "interval" in str(column.type) else values


def _with_intervals_as_text(value: object) -> object:
    """Each interval in the words that SQL reads, as in "2 days 0.0015 seconds"."""
    if isinstance(value, pa.MonthDayNano):
        whole = [counted(n, unit) for n, unit in ((value.months, "month"), (value.days, "day")) if n]
        seconds = f"{Decimal(value.nanoseconds).scaleb(-9).normalize():f} seconds"
        return " ".join(whole + [seconds] * bool(value.nanoseconds or not whole)).replace(",", "")
    if isinstance(value, dict):
        return {key: _with_intervals_as_text(each) for key, each in value.items()}
    return list(map(_with_intervals_as_text, value)) if isinstance(value, list | tuple) else value


def _with_times_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_map(kind):
        return pa.map_(_with_times_as_text(kind.key_type), _with_times_as_text(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_times_as_text(field.type) for field in kind})
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_with_times_as_text(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) and not pa.types.is_interval(kind) else kind


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))
