"""Draws a document's blocks as HTML, with the macros of templates/blocks.html.j2."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from markupsafe import Markup

from gpugauge.reports.document import (
    MOST_BRIEF_ROWS,
    Advice,
    Block,
    Chart,
    Document,
    Facts,
    Paragraph,
    Place,
    Section,
    SourceText,
    Table,
    brief_blocks,
)
from gpugauge.reports.html.links import address
from gpugauge.reports.html.packing import pack_json
from gpugauge.reports.html.templating import assets, macros

_MOST_UNFOLDED = 4
# A page has a limit of size, so there even a whole table may be cut.
_FEWEST_OF_A_WHOLE_TABLE = 100


def notebook_html(document: Document) -> str:
    """Notebooks may not run scripts, so this has none."""
    drawing = Drawing(MOST_BRIEF_ROWS, scripted=False)
    body = drawing.blocks(brief_blocks(document.blocks), document.source)
    return str(macros("blocks").notebook(document, body, assets("blocks.css", "notebook.css")))


@dataclass
class Drawing:
    """Numbers the tables and the folding parts as it draws them, so that an address can name them."""

    most_rows: int
    scripted: bool = True
    has_timeline: bool = False
    most_rows_in_details: int = MOST_BRIEF_ROWS  # of the tables in a folding part
    chart_kinds: set[str] = field(default_factory=set)  # of the charts drawn so far
    _tables: int = 0
    _folding_parts: int = 0
    _measurement: int | None = None  # the number of the folding part that is being drawn

    def blocks(self, blocks: Iterable[Block], source: SourceText | None, under: str = "") -> Markup:
        """Only with `source` is source text drawn. A table does not repeat the heading it is `under`."""
        drawn: list[Markup] = []
        for kind, same in groupby(blocks, type):
            run = list(same)
            parts = [
                self._block(block, source, under, at == 0 or len(run) <= _MOST_UNFOLDED)
                for at, block in enumerate(run)
            ]
            drawn += [macros("blocks").charts(parts)] if kind is Chart and any(parts) else parts
        return Markup().join(drawn)

    def _block(self, block: Block, source: SourceText | None, under: str, unfolded: bool) -> Markup:
        draw, drawn = macros("blocks"), Markup()
        match block:
            case Section():
                body = self.blocks(block.blocks, source, block.title)
                drawn = draw.section(block, body) if body else drawn
            case Document():
                self._measurement, self._folding_parts = self._folding_parts, self._folding_parts + 1
                drawn = draw.folding(block, self.blocks(block.blocks, source), self._measurement, unfolded)
                self._measurement = None
            case Paragraph() if block.text:
                drawn = draw.paragraph(block)
            case Facts():
                drawn = draw.facts(block)
            case Advice():
                code = source(block.location) if source and block.location else None
                drawn = draw.advice(block, code, self._address(block.link))
            case Table():
                drawn = self._table(block, source, under)
            case Chart(kind="budget" | "effects"):
                drawn = getattr(draw, block.kind)(block)
            case Chart() if self.scripted:
                self.chart_kinds.add(block.kind)
                drawn = draw.chart(block, pack_json(block.data), self._measurement)
            case Chart(kind="distribution"):
                drawn = draw.histogram(block)
        return drawn

    def _table(self, table: Table, source: SourceText | None, under: str) -> Markup:
        most_rows = self.most_rows if self._measurement is None else self.most_rows_in_details
        if table.whole:
            most_rows = max(most_rows, _FEWEST_OF_A_WHOLE_TABLE) if self.scripted else len(table.items)
        if (cut := table.cut(most_rows, True, source)) is None:
            return Markup()
        links = [self._address(table.link(row.item)) if table.link else None for row in cut.rows]
        # A row's link is on its name, which may follow a number.
        named = next((at for at, column in enumerate(cut.columns) if column.heading != "#"), 0)
        self._tables += 1
        grid = macros("blocks").grid(cut, links, named, self.scripted)
        title = None if under and table.title.startswith(under.removesuffix("s")) else table.title
        return Markup(
            macros("blocks").panel(f"table-{self._tables}", table, title, cut, grid)
            if self.scripted
            else grid
        )

    def _address(self, place: Place | None) -> str | None:
        link = address(place, self._measurement) if self.scripted else None
        return None if link and link.startswith("#show=timeline") and not self.has_timeline else link
