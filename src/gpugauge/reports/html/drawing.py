"""Draws a document's blocks as HTML, with the macros of templates/blocks.html.j2."""

from collections.abc import Iterable
from dataclasses import dataclass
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
    Section,
    SourceText,
    Table,
    brief_blocks,
)
from gpugauge.reports.html.packing import pack_json
from gpugauge.reports.html.templating import assets, macros

_MOST_UNFOLDED = 4


def notebook_html(document: Document) -> str:
    """Notebooks may not run scripts, so this has none."""
    drawing = Drawing(MOST_BRIEF_ROWS, document.source, scripted=False)
    body = drawing.blocks(brief_blocks(document.blocks))
    return str(macros("blocks").notebook(document, body, assets("tables.css", "notebook.css")))


@dataclass
class Drawing:
    most_rows: int
    source: SourceText | None = None
    scripted: bool = True
    has_charts: bool = False

    def section(self, section: Section) -> Markup:
        """Nothing, if the section has nothing to show."""
        body = self.blocks(section.blocks)
        return macros("blocks").section(section, body) if body else Markup()

    def blocks(self, blocks: Iterable[Block]) -> Markup:
        drawn: list[Markup] = []
        for kind, same in groupby(blocks, type):
            run = list(same)
            parts = [
                self._block(block, at == 0 or len(run) <= _MOST_UNFOLDED) for at, block in enumerate(run)
            ]
            drawn += [macros("blocks").charts(parts)] if kind is Chart else parts
        return Markup().join(drawn)

    def _block(self, block: Block, unfolded: bool) -> Markup:
        draw, drawn = macros("blocks"), Markup()
        match block:
            case Section():
                drawn = self.section(block)
            case Document():
                drawn = draw.folding(block, self.blocks(block.blocks), unfolded)
            case Paragraph() if block.text:
                drawn = draw.paragraph(block)
            case Facts():
                drawn = draw.facts(block)
            case Advice():
                drawn = draw.advice(block, self.source and block.location and self.source(block.location))
            case Table():
                most_rows = len(block.items) if block.whole and not self.scripted else self.most_rows
                if cut := block.cut(most_rows, True, self.source):
                    drawn = draw.panel(block, cut) if self.scripted else draw.grid(cut)
            case Chart() if self.scripted:
                self.has_charts = True
                drawn = draw.chart(block, pack_json(block.data))
            case Chart(kind="distribution"):
                drawn = draw.histogram(block)
        return drawn
