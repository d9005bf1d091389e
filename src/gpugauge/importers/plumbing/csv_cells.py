"""The cells of a CSV file as numbers and labels, or an error that names the cell."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Floats
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import relabelled
from gpugauge.importers.plumbing.decimals import LARGEST, scaled
from gpugauge.model.errors import InputError

_WITH_EXPONENT = r"^(?P<mantissa>[0-9.,]+)[eE]\+?0*(?P<exponent>[0-9]{1,2})$"
# A spreadsheet shows longer whole numbers with an exponent, and saves what it shows.
_LONGEST_SHOWN = 11
_SPREADSHEET_DIGITS = 15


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
        """The first of these columns that the file has, or else the first."""
        return next((key for key in keys if key in self.header.keys), keys[0])

    def text(self, key: str) -> pa.StringArray:
        if key not in self.rows.column_names:
            return pa.nulls(len(self), pa.string())
        return self.rows[key].combine_chunks()

    def require(self, *keys: str) -> None:
        """These columns have a value in every row that the profiler wrote."""
        for key in keys:
            if self.text(key).null_count:
                raise self.refusal(key, pc.index(self.text(key).is_null(), True).as_py(), "filled in")

    def labels(self, key: str, label: Callable[[str], str | None] = str) -> pa.DictionaryArray:
        return relabelled(self.text(key), lambda text: label(text.strip()))

    def floats(self, key: str) -> Floats:
        """NaN where a cell is empty, NA or not finite."""
        values = self.converted(key, lambda text: text.cast(pa.float64())).to_numpy(zero_copy_only=False)
        return np.where(np.isfinite(values), values, np.nan)

    def integers(self, key: str) -> pa.Int64Array:
        return self.converted(key, _whole_numbers, "a whole number")

    def timestamps(self, key: str) -> pa.Int64Array:
        """Readings of a counter, which have to keep all their digits."""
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
        """`convert` raises ArrowInvalid. It gets the text as it is and, failing that, tidied."""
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
    good, bad = 0, len(text)
    while bad - good > 1:
        middle = (good + bad) // 2
        try:
            convert(text[good:middle])
            good = middle
        except pa.ArrowInvalid:
            bad = middle
    return good
