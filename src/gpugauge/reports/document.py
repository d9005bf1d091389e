"""What there is to say about a result, apart from how it is drawn.

A view in `views/` builds a `Document`. The terminal, Markdown, notebooks and the page each draw it, in the
room that they have. All text in it is plain text, which the one who draws it escapes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple

from gpugauge.model.locations import Location
from gpugauge.model.units import UNKNOWN, duration, percent

# The rows of a table that the terminal, Markdown and notebooks show unless they are told otherwise.
MOST_BRIEF_ROWS = 10
Tone = Literal["good", "bad", "warn", "faint"]
# Gives the text of a line of source, or None if it is not at hand.
SourceText = Callable[[Location], str | None]


@dataclass(frozen=True, kw_only=True)
class Place:
    """Where a link on the page leads.

    In the timeline, it marks the slices that agree with every field given from `work` to `rank`. Times, on
    the summary's axis, select a range and bring it into view.
    """

    start_ns: int | None = None
    end_ns: int | None = None
    work: str | None = None  # the full name
    kind: str | None = None  # of work, or of a call
    scope: str | None = None  # a path, with all that lies in it
    location: Location | None = None  # work, calls and samples whose stacks pass through this line
    module: str | None = None  # the same, for an nn.Module
    queue: str | None = None
    pid: int | None = None
    rank: int | None = None
    collective: int | None = None  # its place among the page's collectives
    measurement: int | None = None  # its place among the capture's measurements
    dispatch: int | None = None  # its index in the measurement that the link stands in


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None  # to sort by; a column with values is aligned right
    _: KW_ONLY
    detail: str | None = None  # shown on hover, such as a whole C++ name
    bar: float | None = None  # from 0 to 1
    tone: Tone | None = None
    depth: int = 0  # of nesting under the rows above
    source_of: Location | None = None  # the cell is to show this line's text


@dataclass(frozen=True)
class Column:
    heading: str
    cell: Callable[[Any], Cell]
    _: KW_ONLY
    minor: bool = False  # HTML has room for it; the terminal and Markdown leave it out
    help: str | None = None  # by default, what `terms.py` says of the heading


class Row(NamedTuple):
    cells: list[Cell]
    importance: int  # 0 for the most important
    item: Any


class Cut(NamedTuple):
    """The part of a table that is drawn: its first rows, and the columns that hold anything."""

    columns: list[Column]
    numeric: list[bool]
    rows: list[Row]
    left_out: str | None  # as in "and 12 more"


@dataclass(frozen=True)
class Table:
    """A row for each of `items`, which come with the most important first, since a cut keeps the first.

    Cells are made only for the rows that are drawn. A column in which nothing is known is left out, and so
    is a table without items.
    """

    title: str  # shown only on the page
    items: Sequence[Any]
    columns: Sequence[Column]
    _: KW_ONLY
    order: Callable[[Any], Any] | None = None  # sorts the rows that were kept, as by launch order
    link: Callable[[Any], Place | None] | None = None
    rest: Callable[[Sequence[Any]], str] | None = None  # words the items left out; by default "N more"
    rest_in: str = "--top N or --json"  # where the reader of a terminal finds them
    whole: bool = False  # the terminal and Markdown show every row
    minor: bool = False  # only the page has room for it

    def cut(self, most_rows: int, minor_columns: bool, source: SourceText | None = None) -> Cut | None:
        """The first `most_rows` rows as cells, or None if there is nothing to show."""
        kept = list(enumerate(self.items[:most_rows]))
        if order := self.order:
            kept.sort(key=lambda pair: order(pair[1]))
        columns, cells = [], []
        for column in self.columns:
            if minor_columns or not column.minor:
                made = [_with_source(column.cell(item), source) for _, item in kept]
                if any(cell.text not in (UNKNOWN, "") for cell in made):
                    columns.append(column)
                    cells.append(made)
        if not columns:
            return None
        rows = [Row(list(row), *pair) for pair, row in zip(kept, zip(*cells, strict=True), strict=True)]
        numeric = [any(cell.value is not None for cell in made) for made in cells]
        if (more := len(self.items) - len(kept)) == 0:
            return Cut(columns, numeric, rows, None)
        rest = self.rest(self.items[most_rows:]) if self.rest else f"{more:,} more"
        return Cut(columns, numeric, rows, f"and {rest}")


def _with_source(cell: Cell, source: SourceText | None) -> Cell:
    line = source(cell.source_of) if source and cell.source_of else None
    return replace(cell, text=line) if line else cell


@dataclass(frozen=True)
class Paragraph:
    """A "warning" is about the data, and a "note" about a result. "good" and "bad" state an outcome."""

    text: str
    style: Literal["plain", "faint", "warning", "note", "good", "bad", "heading", "item"] = "plain"
    badge: Cell | None = None  # a word before the text


@dataclass(frozen=True)
class Facts:
    """A few named values, side by side or, if `listed`, one under the other."""

    values: Mapping[str, str]
    listed: bool = False


@dataclass(frozen=True, kw_only=True)
class Advice:
    """A finding of a trace, or a cause in a kernel."""

    title: str
    evidence: str
    next_step: str
    at_stake_ns: float | None = None
    share: float | None = None
    location: Location | None = None  # drawn with the line's text, where the document has a source
    link: Place | None = None

    @property
    def function_text(self) -> str:
        """As in " in forward", to follow the location, or nothing."""
        return f" in {self.location.function}" if self.location and self.location.function else ""

    @property
    def stake_text(self) -> str:
        """As in " (662.7 ms at stake, 77.0%)", or nothing."""
        of_all = "" if self.share is None else f", {percent(self.share)}"
        return "" if self.at_stake_ns is None else f" ({duration(self.at_stake_ns)} at stake{of_all})"


@dataclass(frozen=True)
class Chart:
    """Drawn on the page, by the function that html/assets/charts/charts.js has for its `kind`."""

    kind: str
    title: str
    data: dict[str, Any]
    note: str | None = None


@dataclass(frozen=True)
class Section:
    """A card of the page, with an entry in its menu. Elsewhere only its blocks are drawn."""

    id: str
    title: str
    blocks: Sequence["Block"]


@dataclass(frozen=True)
class Document:
    """A heading and its blocks. The heading reads "title: lead, lead  badge".

    A document inside another becomes a part of the page that folds.
    """

    title: str
    blocks: Sequence["Block"]
    _: KW_ONLY
    lead: Sequence[str] = ()
    badge: Cell | None = None
    # The terminal and notebooks show source text, a page only when asked to, and Markdown never.
    source: SourceText | None = None

    @property
    def heading(self) -> str:
        return f"{self.title}: {', '.join(self.lead)}" if self.lead else self.title


Block = Paragraph | Facts | Advice | Table | Chart | Section | Document


def brief_blocks(blocks: Sequence[Block]) -> Iterator[Paragraph | Facts | Advice | Table | Chart | Document]:
    """The blocks for the terminal, Markdown and notebooks: without sections around them, or minor tables."""
    for block in blocks:
        if isinstance(block, Section):
            yield from brief_blocks(block.blocks)
        elif not (isinstance(block, Table) and block.minor):
            yield block


def text(value: object, detail: str | None = None) -> Cell:
    return Cell(UNKNOWN if value is None else str(value), detail=None if detail == value else detail)


def time(ns: float | None) -> Cell:
    return Cell(duration(ns), ns)


def number(value: float | None, decimals: int = 0) -> Cell:
    return Cell(UNKNOWN if value is None else f"{value:,.{decimals}f}", value)


def share(value: float | None) -> Cell:
    return Cell(percent(value), value, bar=None if value is None else min(max(value, 0), 1))


def source_line(location: Location | None) -> Cell:
    """The text of that line, where the document has a source and it may be shown."""
    return Cell(UNKNOWN, source_of=location)
