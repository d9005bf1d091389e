"""Reads CSV as profilers write it and as spreadsheets save it again.

Cells are read as text and converted on request, so that an error can name the row and the column.
"""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Floats
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import relabelled
from gpugauge.importers.plumbing.text import LARGEST, as_text, head_text, scaled, whole_rows
from gpugauge.importers.protocol import TraceFile, mark_incomplete
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source

_WITH_EXPONENT = r"^(?P<mantissa>[0-9.,]+)[eE]\+?0*(?P<exponent>[0-9]{1,2})$"
# A spreadsheet shows longer whole numbers with an exponent, and saves what it shows.
_LONGEST_SHOWN = 11
_SPREADSHEET_DIGITS = 15

_BLOCK_CHARACTERS = 1 << 22
_LONGEST_ROW = 1 << 24
_FEW_LINES = 1 << 16
_MOST_LINES_ABOVE = 100
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Header:
    lines_above: int
    delimiter: str
    names: tuple[str, ...]  # as written
    keys: tuple[str, ...]  # lower-case letters and digits: Start_Timestamp is "starttimestamp"
    has_tail: bool = False  # rows may go on with cells that are not read


@dataclass(frozen=True)
class Cells:
    """Some rows of a file, as text. Columns go by their keys, and one that the file lacks is all null."""

    rows: pa.Table
    header: Header
    file: str
    rows_before: int

    def __len__(self) -> int:
        return len(self.rows)

    def first_of(self, *keys: str) -> str:
        """The first of these keys that the file has. With none, the first key, which reads as null."""
        return next((key for key in keys if key in self.header.keys), keys[0])

    def text(self, key: str) -> pa.StringArray:
        if key not in self.rows.column_names:
            return pa.nulls(len(self), pa.string())
        return self.rows[key].combine_chunks()

    def require(self, *keys: str) -> None:
        """Raise InputError if any cell of these columns is empty."""
        for key in keys:
            if self.text(key).null_count:
                raise self.refusal(key, pc.index(self.text(key).is_null(), True).as_py(), "filled in")

    def labels(self, key: str, label: Callable[[str], str | None] = str) -> pa.DictionaryArray:
        return relabelled(self.text(key), lambda text: label(text.strip()))

    def floats(self, key: str) -> Floats:
        """A column as floats, with NaN where a cell is empty, NA or not finite."""
        values = self.converted(key, lambda text: text.cast(pa.float64())).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(values), values, np.nan)

    def integers(self, key: str) -> pa.Int64Array:
        return self.converted(key, _whole_numbers, "a whole number")

    def timestamps(self, key: str) -> pa.Int64Array:
        """A column of clock readings as integers. Raises InputError if a spreadsheet has rounded them."""
        try:
            values = _plain_integers(self.text(key))
        except pa.ArrowInvalid:
            self._refuse_shortened(key)
            values = self.integers(key)
        # Formatted as a number, a long value keeps its length but ends in zeros.
        long = np.unique(integers(values)[integers(values) >= 10 ** (_SPREADSHEET_DIGITS + 1)])
        if len(long) >= 3 and not (long % 100).any():
            raise self._ruined(key, str(long[0]))
        return values

    def converted(
        self, key: str, convert: Callable[[pa.Array], pa.Array], what: str = "a number"
    ) -> pa.Array:
        """A column passed through `convert`, which raises ArrowInvalid for a cell that is not `what`.

        It is tried again without spaces and decimal commas. If it still fails, the error names the cell.
        """
        text = self.text(key)
        try:
            return convert(text)
        except pa.ArrowInvalid:
            tidy = self._tidied(text)
        try:
            return convert(tidy)
        except pa.ArrowInvalid:
            row = _first_refused(tidy, convert)
        raise self.refusal(key, row, what)

    def refusal(self, key: str, row: int, expected: str) -> InputError:
        found = self.text(key)[row].as_py()
        return InputError(
            f"In {self.file}, {self._name(key)} of data row {self.rows_before + row + 1:,} should be "
            f"{expected}, but is {repr(found[:60]) if found else 'empty'}. Use the profiler's own file, or "
            "save this one with plain numbers, no thousands separators and no added rows."
        )

    def _tidied(self, text: pa.Array) -> pa.Array:
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.is_in(text, pa.array(["", "NA", "Error"])), pa.scalar(None, pa.string()), text)
        # Beside decimal commas, a point can only group thousands.
        if self.header.delimiter != "," and not pc.any(pc.match_substring(text, ".")).as_py():
            return pc.replace_substring(text, ",", ".")
        return text

    def _refuse_shortened(self, key: str) -> None:
        text = pc.utf8_trim_whitespace(self.text(key))
        parts = pc.extract_regex(text, _WITH_EXPONENT)
        shown = parts.drop_null()
        if len(shown):
            kept = pc.max(pc.utf8_length(shown.field("mantissa"))).as_py() - 1
            needed = pc.max(shown.field("exponent").cast(pa.int64())).as_py() + 1
            # An exact number may still lack a zero or two at its end.
            if needed > _LONGEST_SHOWN and kept < needed - 2 * (len(shown) < 10):
                raise self._ruined(key, text.filter(parts.is_valid())[0].as_py())

    def _ruined(self, key: str, example: str) -> InputError:
        return InputError(
            f"The times in {self.file} have lost their last digits: {self._name(key)} holds values such as "
            f"{example}. A spreadsheet rounds long numbers when it saves them, and they cannot be restored. "
            "Use the file that the profiler wrote, or record again."
        )

    def _name(self, key: str) -> str:
        return self.header.names[self.header.keys.index(key)]


def _plain_integers(text: pa.Array) -> pa.Array:
    values = text.cast(pa.int64())
    if (np.abs(integers(values).astype(np.float64)) >= LARGEST).any():
        raise pa.ArrowInvalid("too large")
    return values


def _whole_numbers(text: pa.Array) -> pa.Array:
    try:
        return _plain_integers(text)
    except pa.ArrowInvalid:
        floats = text.cast(pa.float64())
    values = scaled(text)
    if values.null_count > text.null_count or pc.any(pc.not_equal(floats, pc.floor(floats))).as_py():
        raise pa.ArrowInvalid("not whole")
    return values


def _first_refused(text: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> int:
    """The first row that `convert` fails on, found by bisection."""
    good, bad = 0, len(text)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(text[good:middle])
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good


def find_header(head: bytes, fits: Callable[[set[str]], bool]) -> Header | None:
    """The first line whose column keys satisfy `fits`. Lines above it, such as a title, are passed over."""
    for number, line in enumerate(head_text(head).split("\n", _MOST_LINES_ABOVE)[:_MOST_LINES_ABOVE]):
        delimiter = max(_DELIMITERS, key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        keys = tuple(re.sub("[^a-z0-9]", "", name.lower()) for name in names)
        if fits(set(keys)):
            return Header(number, delimiter, tuple(name.strip() for name in names), keys)
    return None


def without_tail(header: Header, first_keys: Collection[str], wanted: Collection[str]) -> Header:
    """The header cut off at the first of `first_keys`, so that rows may lack that column and all later ones.

    It is left whole if one of those columns is `wanted`.
    """
    end = next((at for at, key in enumerate(header.keys) if key in first_keys), None)
    if end is None or any(key in wanted for key in header.keys[end:]):
        return header
    return replace(header, names=header.names[:end], keys=header.keys[:end], has_tail=True)


def read_cells(file: TraceFile, header: Header, wanted: Collection[str], source: Source) -> Iterator[Cells]:
    """The wanted columns that the file has, some rows at a time. Blank rows are passed over."""
    rows_before = 0
    too_long = f"{file.name} has a row of more than {_LONGEST_ROW >> 20} MiB. Is a quote left open?"
    with file.open() as stream:
        text = as_text(stream, file.head)
        for _ in range(header.lines_above + 1):
            text.readline()
        blocks = iter(lambda: text.read(_BLOCK_CHARACTERS).encode(), b"")
        for block in whole_rows(blocks, _end_of_rows, _LONGEST_ROW, InputError(too_long)):
            block = block.rstrip(b"\0 ")
            if block and not block.endswith(b"\n") and not _is_whole(block, header):
                mark_incomplete(
                    source,
                    f"{file.name} ends in the middle of a row, as a killed job leaves it. The rest was read.",
                )
            elif block and len(rows := _parse(_trimmed(block, header), header, wanted, file.name)):
                yield Cells(rows, header, file.name, rows_before)
                rows_before += len(rows)


def _end_of_rows(data: bytes) -> int:
    last = data.rfind(b"\n") + 1
    if data.count(b'"', 0, last) % 2 == 0:
        return last
    # The line end lies within quotes, unless a name holds a lone quote that its writer did not double.
    before = data.rfind(b"\n", 0, data.rfind(b'"', 0, last)) + 1
    return before if len(data) - before < _FEW_LINES else last


def _trimmed(block: bytes, header: Header) -> bytes:
    """The rows without the cells that lie beyond a header which was cut by `without_tail`."""
    if not header.has_tail:
        return block
    delimiter = re.escape(header.delimiter)
    cell = rf'(?:"[^"]*+")*+[^{delimiter}\n]*+'
    row = rf"^((?:{cell}{delimiter}){{{len(header.keys) - 1}}}{cell})(?:{delimiter}{cell})*+"
    return re.sub(row.encode(), lambda found: found[1], block, flags=re.MULTILINE)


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
