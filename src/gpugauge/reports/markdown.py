"""Draws a document as GitHub's Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable, Iterator

from gpugauge.reports.document import (
    MOST_BRIEF_ROWS,
    Advice,
    Cell,
    Document,
    Facts,
    Paragraph,
    Table,
    brief_blocks,
)
from gpugauge.reports.text import printable

# What starts emphasis, code, a link, a tag, an entity, mathematics or a cell. With a colon, a dot or an @
# escaped, an address is not made a link.
_MARKUP = re.compile(r"[\\`*_~\[\]<>&|$#@]|:(?=\S)|(?<=www)\.", re.IGNORECASE)
# A backslash does not stop a forge from notifying @name, but a word joiner does.
_MENTION = re.compile(r"@(?=\w)")
_PARAGRAPHS = {
    "warning": "> warning: {}",
    "note": "> note: {}",
    "good": "**{}**",
    "bad": "**{}**",
    "heading": "#### {}",
    "item": "- {}",
}


def markdown(document: Document, most_rows: int = MOST_BRIEF_ROWS) -> str:
    return "\n\n".join(filter(None, _paragraphs(document, most_rows)))


def _paragraphs(document: Document, most_rows: int) -> Iterator[str]:
    yield f"### {_line(document.heading)}" + (f" ({_escaped(document.badge.text)})" if document.badge else "")
    for block in brief_blocks(document.blocks):
        match block:
            case Document():
                yield from _paragraphs(block, most_rows)
            case Paragraph():
                words = f"{block.badge.text}: {block.text}" if block.badge else block.text
                yield _PARAGRAPHS.get(block.style, "{}").format(_line(words))
            case Facts():
                yield "\n".join(f"- {_line(f'{label}: {value}')}" for label, value in block.values.items())
            case Advice():
                yield from _advice(block)
            case Table():
                yield from _table(block, most_rows)


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", _MENTION.sub("@\u2060", printable(text)))


def _line(text: str) -> str:
    # At the start of a line, a name could also begin a list.
    return re.sub(r"^(\d*)([-+.)])(?=\s|-)", r"\1\\\2", _escaped(text).strip())


def _advice(advice: Advice) -> Iterator[str]:
    where = f", at {_escaped(str(advice.location) + advice.function_text)}" if advice.location else ""
    yield f"**{_line(advice.title)}**{advice.stake_text}{where}"
    yield _line(f"{advice.evidence} Next: {advice.next_step}")


def _table(table: Table, most_rows: int) -> Iterator[str]:
    def row(texts: Iterable[str]) -> str:
        return f"| {' | '.join(texts)} |"

    if cut := table.cut(len(table.items) if table.whole else most_rows, False):
        headings = row(_escaped(column.heading) for column in cut.columns)
        alignment = row("--:" if numeric else ":--" for numeric in cut.numeric)
        yield "\n".join([headings, alignment, *(row(map(_cell, one.cells)) for one in cut.rows)])
        if cut.left_out:
            yield _line(f"{cut.left_out} ({table.rest_in})")


def _cell(cell: Cell) -> str:
    return "↳ " * cell.depth + ("**{}**" if cell.tone == "bad" else "{}").format(_escaped(cell.text))
