"""Bytes to text, for every importer of a text format: UTF-8, -16 or -32, with or without a BOM."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import BinaryIO


def head_text(head: bytes) -> str:
    """The start of a file as text, with every kind of line end as a line feed."""
    return as_text(io.BytesIO(head), head).read()


def as_text(stream: BinaryIO, head: bytes) -> io.TextIOWrapper:
    """The text of a stream that begins with `head`. Bytes that are not valid become U+FFFD."""
    return io.TextIOWrapper(stream, json.detect_encoding(head), errors="replace")


def utf8_blocks(stream: BinaryIO, head: bytes, size: int) -> Iterator[bytes]:
    """The same as UTF-8, for a parser that checks it: what is UTF-8 already passes through unread."""
    blocks = iter(lambda: stream.read(size), b"")
    encoding = json.detect_encoding(head)
    if encoding == "utf-8":
        return blocks
    return (text.encode() for text in codecs.iterdecode(blocks, encoding, errors="replace"))
