"""Draws a document on the terminal, with Rich. Users' text is never read as markup."""

import io
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from gpugauge.reports.document import (
    MOST_BRIEF_ROWS,
    Advice,
    Block,
    Cell,
    Document,
    Facts,
    Paragraph,
    SourceText,
    Table,
    brief_blocks,
)
from gpugauge.reports.text import printable

# Off a terminal nothing limits a line, and folding one would break `grep`.
_PIPED_WIDTH = 200
_TONES = {None: "", "good": "green", "bad": "red", "warn": "yellow", "faint": "dim"}
# For each style of paragraph: whether an empty line comes first, what its text starts with, and its colour.
_PARAGRAPHS = {
    "plain": (False, "", ""),
    "faint": (False, "", "dim"),
    "warning": (False, "warning: ", "yellow"),
    "note": (False, "  note: ", "yellow"),
    "good": (True, "", "bold green"),
    "bad": (True, "", "bold red"),
    "heading": (True, "", "bold"),
    "item": (False, "  ", ""),
}


def show(*blocks: Block, most_rows: int = MOST_BRIEF_ROWS) -> None:
    """Print to stdout, in colour on a terminal."""
    if not sys.stdout.isatty():
        print(render(*blocks, most_rows=most_rows), flush=True)
        return
    console = Console(markup=False, highlight=False, emoji=False)
    for part in _parts(blocks, most_rows, None):
        console.print(part)


@contextmanager
def redrawing() -> Iterator[Callable[[Sequence[Block]], None]]:
    """Gives a function that draws in place of what it drew before. Off a terminal, it prints below that."""
    if not sys.stdout.isatty():
        yield lambda blocks: print(render(*blocks), end="\n\n", flush=True)
        return
    with Live(console=Console(markup=False, highlight=False, emoji=False), auto_refresh=False) as live:
        yield lambda blocks: live.update(Group(*_parts(blocks, MOST_BRIEF_ROWS, None)), refresh=True)


def render(*blocks: Block, most_rows: int = MOST_BRIEF_ROWS) -> str:
    """What `show` prints, as plain text."""
    out = io.StringIO()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH
    console = Console(
        file=out, width=width, color_system=None, markup=False, emoji=False, force_jupyter=False
    )
    for part in _parts(blocks, most_rows, None):
        console.print(part, soft_wrap=isinstance(part, Text))
    return _encodable("\n".join(line.rstrip() for line in out.getvalue().splitlines()))


def _encodable(rendered: str) -> str:
    """The text with only characters that stdout can encode, which are few for a file on Windows."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if encoding.lower().startswith("utf"):
        return rendered
    return rendered.replace("─", "-").replace("≤", "<").encode(encoding, "replace").decode(encoding)


def _parts(blocks: Sequence[Block], most_rows: int, source: SourceText | None) -> Iterator[RenderableType]:
    advised = 0
    for block in brief_blocks(blocks):
        match block:
            case Document():
                yield _title(block)
                yield from _parts(block.blocks, most_rows, block.source or source)
            case Paragraph():
                yield from _paragraph(block)
            case Facts():
                yield from _facts(block)
            case Advice():
                advised += 1
                yield from _advice(block, advised, source)
            case Table():
                yield from _table(block, most_rows, source)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _cell(cell: Cell) -> Text:
    return _text("  " * cell.depth + cell.text, _TONES[cell.tone])


def _title(document: Document) -> Text:
    title = _text(document.heading, "bold")
    return Text.assemble(title, "  ", _cell(document.badge)) if document.badge else title


def _paragraph(paragraph: Paragraph) -> Iterator[RenderableType]:
    apart, start, style = _PARAGRAPHS[paragraph.style]
    if apart:
        yield ""
    badge = (_cell(paragraph.badge), "  ") if paragraph.badge else ()
    yield Text.assemble((start, style), *badge, _text(paragraph.text, style))


def _facts(facts: Facts) -> Iterator[RenderableType]:
    if not facts.listed:
        yield _text("  " + ", ".join(f"{label} {value}" for label, value in facts.values.items()))
        return
    grid = RichTable.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in facts.values.items():
        grid.add_row(_text(label, "dim"), _text(value))
    yield from ("", grid)


def _advice(advice: Advice, number: int, source: SourceText | None) -> Iterator[RenderableType]:
    yield ""
    yield Text.assemble(_text(f"{number}. {advice.title}", "bold"), advice.stake_text)
    lines = [_text(advice.evidence), Text.assemble(("Next: ", "cyan"), _text(advice.next_step))]
    if location := advice.location:
        code = source and source(location)
        where = _text(f"{location}{advice.function_text}", "cyan")
        lines[:0] = [Text.assemble(where, _text(f":  {code}" * bool(code)))]
    yield from (Padding.indent(line, 3) for line in lines)


def _table(table: Table, most_rows: int, source: SourceText | None) -> Iterator[RenderableType]:
    cut = table.cut(len(table.items) if table.whole else most_rows, False, source)
    if cut is None:
        return
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, numeric in zip(cut.columns, cut.numeric, strict=True):
        drawn.add_column(
            _text(column.heading), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in cut.rows:
        drawn.add_row(*map(_cell, row.cells))
    yield from ("", drawn)
    if cut.left_out:
        yield _text(f"{cut.left_out} ({table.rest_in})", "dim")
