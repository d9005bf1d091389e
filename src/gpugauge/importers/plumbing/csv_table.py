"""CSV as profilers write it and as spreadsheets save it again. The only place that knows about dialects."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TextIO

import pyarrow as pa

from gpugauge.importers.plumbing.csv_cells import Cells, Header
from gpugauge.importers.protocol import TraceFile, as_text, head_text
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source

_BLOCK_CHARACTERS = 1 << 22
_LONGEST_ROW = 1 << 24
_FEW_LINES = 1 << 16
_MOST_LINES_ABOVE = 100
_DELIMITERS = ",;\t|"


def find_header(head: bytes, fits: Callable[[set[str]], bool]) -> Header | None:
    """The first line of a file whose columns, as keys, are what the caller looks for."""
    for number, line in enumerate(head_text(head).split("\n", _MOST_LINES_ABOVE)[:_MOST_LINES_ABOVE]):
        delimiter = max(_DELIMITERS, key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        keys = tuple(re.sub("[^a-z0-9]", "", name.lower()) for name in names)
        if fits(set(keys)):
            return Header(number, delimiter, tuple(name.strip() for name in names), keys)
    return None


def without_tail(header: Header, first_keys: Collection[str], wanted: Collection[str]) -> Header:
    """The header up to the first of these columns, if no later one is wanted. Rows may then end early."""
    end = next((at for at, key in enumerate(header.keys) if key in first_keys), None)
    if end is None or any(key in wanted for key in header.keys[end:]):
        return header
    return replace(header, names=header.names[:end], keys=header.keys[:end], has_tail=True)


def read_cells(file: TraceFile, header: Header, wanted: Collection[str], source: Source) -> Iterator[Cells]:
    """The wanted columns that the file has, some rows at a time. Blank rows are passed over."""
    rows_before = 0
    with file.open() as stream:
        text = as_text(stream, file.head)
        for _ in range(header.lines_above + 1):
            text.readline()
        for block in _blocks(text, file.name):
            if not block.endswith(b"\n") and not _is_whole(block, header):
                source.complete = False
                source.warnings.append(
                    f"{file.name} ends in the middle of a row, as a killed job leaves it. The rest was read."
                )
            elif len(rows := _parse(_trimmed(block, header), header, wanted, file.name)):
                yield Cells(rows, header, file.name, rows_before)
                rows_before += len(rows)


def _blocks(text: TextIO, name: str) -> Iterator[bytes]:
    """Runs of whole lines, then whatever follows the last line end."""
    rest = b""
    while more := text.read(_BLOCK_CHARACTERS):
        data = rest + more.encode()
        end = _end_of_rows(data)
        rest = data[end:]
        if len(rest) > _LONGEST_ROW:
            raise InputError(f"{name} has a row of more than {_LONGEST_ROW >> 20} MiB. Is a quote left open?")
        if end:
            yield data[:end]
    if rest := rest.rstrip(b"\0 "):
        yield rest


def _end_of_rows(data: bytes) -> int:
    last = data.rfind(b"\n") + 1
    if data.count(b'"', 0, last) % 2 == 0:
        return last
    # The line end lies within quotes, unless a name holds a lone quote that its writer did not double.
    before = data.rfind(b"\n", 0, data.rfind(b'"', 0, last)) + 1
    return before if len(data) - before < _FEW_LINES else last


def _trimmed(block: bytes, header: Header) -> bytes:
    if not header.has_tail:
        return block
    delimiter = re.escape(header.delimiter)
    cell = rf'(?:"[^"\n]*+"|[^{delimiter}\n])*+'
    rows = re.compile(rf"^((?:{cell}{delimiter}){{{len(header.keys) - 1}}}{cell}).*".encode(), re.MULTILINE)
    return rows.sub(lambda row: row[1], block)


def _is_whole(last_row: bytes, header: Header) -> bool:
    unquoted = b"".join(last_row.split(b'"')[::2])
    return last_row.count(b'"') % 2 == 0 and unquoted.count(header.delimiter.encode()) + 1 >= len(header.keys)


def _parse(block: bytes, header: Header, wanted: Collection[str], name: str) -> pa.Table:
    import pyarrow.csv

    # Of two columns with one name, the first counts.
    columns = [key if key not in header.keys[:at] else f"_{at}" for at, key in enumerate(header.keys)]
    ragged: list[str] = []

    def note(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f'{_DELIMITERS}" \0') and not ragged:
            ragged.append(f"has {row.actual_columns} fields, not {row.expected_columns}: {row.text[:80]!r}")
        return "skip"

    try:
        rows = pyarrow.csv.read_csv(
            pa.BufferReader(block if block.endswith(b"\n") else block + b"\n"),
            pyarrow.csv.ReadOptions(column_names=columns, use_threads=False, block_size=len(block) + 2),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter, newlines_in_values=True, invalid_row_handler=note
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=[key for key in columns if key in wanted],
                column_types=dict.fromkeys(columns, pa.string()),
                null_values=["", "NA", "N/A", "n/a"],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{name} cannot be read as CSV ({str(error)[:120]}). Use the profiler's own file."
        ) from None
    if ragged:
        raise InputError(f"A row of {name} {ragged[0]}. Mend or delete that row.")
    return _without_blank_rows(rows)


def _without_blank_rows(rows: pa.Table) -> pa.Table:
    if not all(column.null_count for column in rows.columns):
        return rows
    return rows.filter(sum(column.is_valid().to_numpy() for column in rows.columns) > 0)
