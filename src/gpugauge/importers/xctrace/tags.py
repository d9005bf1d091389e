"""Finds the tags of xctrace's XML with numpy. A parser that makes an object for each is several times slower.

Nothing is expanded or fetched: a document type, which could declare entities, is refused.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.importers.plumbing.arrays import Bytes, padded, words
from gpugauge.importers.plumbing.text import utf8_blocks, whole_rows
from gpugauge.importers.protocol import TraceFile, mark_incomplete
from gpugauge.model.source import Source

BLOCK_BYTES = 1 << 20
LONGEST_ROW_BYTES = 1 << 26
# Real exports nest about 7 deep.
DEEPEST = 200
_ROW_END = b"</row>"
_LAST_TAG = re.compile(rb"(</trace-[a-z-]+\s*>|<trace-[a-z-]+\s*/>)[\s\0]*$")
_COMMENT_OR_CDATA = re.compile(rb"<!(?:--.*?(?:-->|\Z)|\[CDATA\[(.*?)(?:\]\]>|\Z))", re.DOTALL)
_TAG = re.compile(rb"""<(?:[^<>"']++|"[^<"]*+"|'[^<']*+')*+>""")
_ID, _REF = (int.from_bytes(mark, "little") for mark in (b" id=", b"ref="))
_MOST_DIGITS = 18


class DamageError(ValueError):
    """The text is not XML as xctrace writes it. The message says why."""


@dataclass(frozen=True)
class Elements:
    """The elements that begin in one block of text, in order."""

    text: bytes
    data: Bytes
    start: Ints  # of the opening tag
    content: Ints  # where its content begins
    content_end: Ints  # where the next tag begins; the same as `content` for an empty element
    level: Ints  # 0 for the root
    has_children: Bools
    id: Ints  # -1 where it has none
    ref: Ints

    def begin_with(self, prefix: bytes) -> Bools:
        """Which have a name that begins so. The prefix has at most 8 bytes."""
        head = words(self.data, "<u8")[self.start + 1] & np.uint64((1 << 8 * len(prefix)) - 1)
        found: Bools = head == np.uint64(int.from_bytes(prefix, "little"))
        return found

    def opening_tag(self, element: int) -> str:
        return self.text[self.start[element] : self.content[element]].decode(errors="replace")


def elements(file: TraceFile, source: Source) -> Iterator[Elements]:
    """The file's elements, in blocks that each end with a row."""
    level, too_long = 0, DamageError(f"a row runs on for more than {LONGEST_ROW_BYTES >> 20} MiB")
    with file.open() as stream:
        for block in whole_rows(
            utf8_blocks(stream, file.head, BLOCK_BYTES), _end_of_rows, LONGEST_ROW_BYTES, too_long
        ):
            text = _without_comments(block)
            if block.endswith(_ROW_END) or _LAST_TAG.search(text.rstrip(b" \t\r\n\0")[-64:]):
                found, level = _elements(text, level)
                yield found
            else:
                mark_incomplete(source, f"{file.name} is cut short. The rows that are whole were read.")


def _end_of_rows(text: bytes) -> int:
    return text.rfind(_ROW_END) + len(_ROW_END) if _ROW_END in text else 0


def _without_comments(text: bytes) -> bytes:
    if b"!" not in text or b"<!" not in text:
        return text
    text = _COMMENT_OR_CDATA.sub(
        lambda found: html.escape((found[1] or b"").decode(errors="replace")).encode(), text
    )
    if b"<!" in text:
        raise DamageError("it declares a document type or entities, which xctrace never does")
    return text


def _elements(text: bytes, level: int) -> tuple[Elements, int]:
    """The elements in the text. It takes the number of elements open before it, and gives that after it."""
    data = padded(text)
    start, end = np.flatnonzero(data == ord("<")), np.flatnonzero(data == ord(">"))
    if len(start) != len(end) or (end < start).any() or (start[1:] < end[:-1]).any():
        end = _tag_ends(text, start, end)
    first = data.take(start + 1)
    closing, instruction, empty = first == ord("/"), first == ord("?"), data.take(end - 1) == ord("/")
    opening = ~(closing | instruction)
    after = level + np.cumsum((opening & ~empty).view(np.int8) - closing.view(np.int8))
    if after.min(initial=0) < 0:
        raise DamageError("it closes an element that is not open")
    if after.max(initial=0) > DEEPEST:
        raise DamageError(f"it nests more than {DEEPEST} levels deep")
    tags = np.flatnonzero(opening)
    following, empty = np.minimum(tags + 1, len(start) - 1), empty[tags]
    content, has_children = end[tags] + 1, opening[following] & ~empty
    content_end = np.where(empty | has_children, content, start[following])
    start = start[tags]
    levels, ids = after[tags] - ~empty, _ids(data, start, content)
    found = Elements(text, data, start, content, content_end, levels, has_children, *ids)
    return found, int(after[-1]) if len(after) else level


def _tag_ends(text: bytes, start: Ints, marks: Ints) -> Ints:
    """Where each tag ends, in a text that also has `>` within attributes or between tags."""
    first = np.searchsorted(marks, np.append(start, len(text)))
    end: Ints = np.append(marks, 0)[first[:-1]]
    for at in np.flatnonzero(np.diff(first) != 1).tolist():
        if not (tag := _TAG.match(text, start[at])):
            raise DamageError(
                f"a tag has no end, near {text[start[at] : start[at] + 60].decode(errors='replace')!r}"
            )
        end[at] = tag.end() - 1
    return end


def _ids(data: Bytes, start: Ints, content: Ints) -> tuple[Ints, Ints]:
    """The `id` and the `ref` of each opening tag."""
    ids, refs = np.full((2, len(start)), -1)
    if not len(start):
        return ids, refs
    equals = np.flatnonzero(data[4:] == ord("="))
    mark, before = words(data, "<u4")[equals + 1], np.append(-4, equals[:-1]) + 4
    for wanted, found in ((_ID, ids), (_REF, refs)):
        marked = np.flatnonzero(mark == wanted)
        at = equals[marked]
        tag = (np.searchsorted(start, at, side="right") - 1).clip(min=0)
        # An attribute is its tag's first, or follows the quote that ends another. The rest lie in labels.
        own = (before[marked] < start[tag]) | (data.take(at) == ord('"'))
        own &= at < content[tag]
        found[tag[own]] = _numbers(data, at[own] + 6)
    ids[refs >= 0] = -1
    return ids, refs


def _numbers(data: Bytes, at: Ints) -> Ints:
    """The decimal numbers that begin at these places, or -1."""
    digit = data.take(at) - np.uint8(ord("0"))
    going = digit < 10
    value = np.where(going, digit.astype(np.int64), -1)
    for place in range(1, _MOST_DIGITS):
        digit = data.take(at + place) - np.uint8(ord("0"))
        going &= digit < 10
        if not going.any():
            break
        value = np.where(going, value * 10 + digit, value)
    return value
