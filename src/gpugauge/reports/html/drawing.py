"""Draws a document's blocks as HTML, with the macros of templates/blocks.html.j2, and makes their links."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from urllib.parse import urlencode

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
from gpugauge.reports.html.page import assets, macros, pack_json
from gpugauge.reports.text import printable_fields

_MOST_UNFOLDED = 4
# A page has a limit of size, so there even a whole table may be cut.
_FEWEST_OF_A_WHOLE_TABLE = 100


def notebook_html(document: Document) -> str:
    """A document as HTML without scripts, since notebooks may not run them."""
    drawing = Drawing(MOST_BRIEF_ROWS, scripted=False)
    body = drawing.blocks(brief_blocks(document.blocks), document.source)
    return str(macros("blocks").notebook(document, body, assets("blocks.css", "notebook.css")))


@dataclass
class Drawing:
    """Draws the blocks of one page. It numbers the tables and folding parts, so that a link can name them."""

    most_rows: int
    scripted: bool = True
    has_timeline: bool = False
    most_rows_in_details: int = MOST_BRIEF_ROWS  # of the tables in a folding part
    chart_kinds: set[str] = field(default_factory=set)  # of the charts drawn so far
    _tables: int = 0
    _folding_parts: int = 0
    _measurement: int | None = None  # the number of the folding part that is being drawn

    def blocks(self, blocks: Iterable[Block], source: SourceText | None, under: str = "") -> Markup:
        """The blocks as HTML. Source text needs a `source`, and no table repeats the heading `under`."""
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
        panel = macros("blocks").panel
        return Markup(panel(f"table-{self._tables}", table, title, cut, grid) if self.scripted else grid)

    def _address(self, place: Place | None) -> str | None:
        link = _address(place, self._measurement) if self.scripted else None
        return None if link and link.startswith("#show=timeline") and not self.has_timeline else link


def name_key(full_name: str) -> str:
    """A short hash that stands for a kernel's name in a link, since C++ names run to kilobytes."""
    return hashlib.blake2b(full_name.encode(errors="replace"), digest_size=6).hexdigest()


def _address(place: Place | None, measurement: int | None = None) -> str | None:
    """The link to a place, as assets/common/address.js reads it. It may stand in a `measurement`."""
    if place is None or place == Place():
        return None
    if place.measurement is not None:
        return f"#show=measurement-{place.measurement}"
    if place.dispatch is not None:
        view = f"kernels-{measurement}"
        return None if measurement is None else f"#show={view}&{view}={place.dispatch}"
    has_times = place.start_ns is not None and place.end_ns is not None
    fields = {
        "show": "timeline",
        "work": None if place.work is None else name_key(place.work),
        "kind": place.kind,
        "scope": place.scope,
        "line": place.location,
        "function": place.location.function if place.location and place.location.line is None else None,
        "module": place.module,
        "queue": place.queue,
        "pid": place.pid,
        "rank": place.rank,
        "collective": place.collective,
        "range": f"{place.start_ns},{place.end_ns}" if has_times else None,
    }
    return f"#{urlencode(printable_fields(fields))}"
