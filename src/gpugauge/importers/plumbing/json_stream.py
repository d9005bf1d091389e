"""Reads a JSON document of any size forwards, handing long arrays to msgspec a piece at a time."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.importers.plumbing.text import utf8_blocks
from gpugauge.importers.protocol import TraceFile, mark_incomplete
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source

T = TypeVar("T")
Repair = Callable[[bytearray], bytes]

# The objects made from one piece still fit the processor's cache.
PIECE_BYTES = 1 << 19
LONGEST_VALUE_BYTES = 1 << 26
_FIRST_LOOK_BYTES = 1 << 11
_BLANK = re.compile(rb"[ \t\r\n]*")
_BETWEEN_OBJECTS = re.compile(rb"\}[ \t\r\n]*(,)[ \t\r\n]*\{")

# Real traces nest about 10 deep.
_DEEPEST = 200

_IS_STRUCTURE = bytes(byte in b'"[]{},:' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)

_GOOD_ESCAPE = r'\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
_NOT_A_NUMBER = r"-?(?:(?i:nan|inf(?:inity)?)|N/A)(?:\(ind\))?"
# Passes over all that is sound in one match, so that Python runs only once for each flaw.
_UP_TO_A_FLAW = re.compile(
    rf'(?P<sound>(?:"(?:[^"\\\x00-\x1f]++|{_GOOD_ESCAPE})*+"|[^"nNiI,-]++|,(?!\s*[\]}}])'
    rf'|(?!{_NOT_A_NUMBER})[^",])*+)'
    rf'(?:"(?P<text>(?:[^"\\]++|\\.)*+)"|(?P<number>{_NOT_A_NUMBER})|,|(?P<rest>.*))',
    re.DOTALL,
)
_BACKSLASH = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\')


class _CutShortError(Exception):
    """The file ended inside a value."""


@contextmanager
def open_json(file: TraceFile, source: Source, repair: Repair | None = None) -> Iterator["JsonStream"]:
    """The file's JSON. If it is cut short, the `with` block ends early and `source` says so.

    `repair` is given the bytes of array elements that did not decode, and mends a known flaw of their writer.
    """
    with file.open() as stream:
        document = JsonStream(utf8_blocks(stream, file.head, PIECE_BYTES), file.name, repair)
        try:
            yield document
            document.expect_end()
        except _CutShortError:
            mark_incomplete(
                source,
                f"{file.name} is cut short, as a killed job leaves it. The records that are whole were read.",
            )
        except (_TooDeepError, RecursionError):
            raise InputError(
                f"{file.name} nests JSON more than {_DEEPEST} levels deep, which no profiler does. "
                "Check that it is the trace that you meant."
            ) from None


@functools.cache
def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    # Not strict: tools that save a trace again write 12 as 12.0 or "12".
    return msgspec.json.Decoder(kind, strict=False)


def decode_all(values: list[msgspec.Raw], kind: type[T]) -> list[T]:
    """Decode values that were left raw, in one call."""
    data = b"[%b]" % b",".join(values)
    try:
        return _decode(data, list[kind])  # type: ignore[valid-type,no-any-return]
    except msgspec.ValidationError as error:
        raise InputError(f"A record holds a value that its profiler never writes: {_cause(error)}.") from None


def _decode(data: bytes | bytearray, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):
        return _decoder(kind).decode(mend(data))


def _cause(error: Exception) -> str:
    # Positions in msgspec's messages count from the piece, not from the file.
    return re.sub(r" \(byte \d+\)|\$\[\d+\]\.|^JSON is malformed: ", "", str(error))


class JsonStream:
    """A cursor in a JSON document. Each method reads the value at the cursor and moves past it."""

    def __init__(self, blocks: Iterator[bytes], name: str, repair: Repair | None = None) -> None:
        self._blocks, self._repair = blocks, repair
        self._name = name
        self._unread = bytearray()
        self._offset = 0

    def at_array(self) -> bool:
        return self._peek() == b"["

    def keys(self) -> Iterator[str]:
        """The keys of an object. The caller consumes each one's value before asking for the next."""
        for _ in self._items(b"{", b"}"):
            key = self.value(str)
            self._expect(b":")
            yield key

    def elements(self) -> Iterator[None]:
        """Stops at each element of an array, for the caller to consume."""
        return self._items(b"[", b"]")

    def value(self, kind: Any) -> Any:
        self._peek()
        between, closing = self._look_ahead()
        end = int(between[0]) if len(between) else closing or 0
        value = self._decoded(self._unread[:end], kind)
        self._drop(end)
        return value

    def skip(self) -> None:
        if self.at_array():
            for _ in self.pieces(msgspec.Raw):
                pass
        else:
            self.value(msgspec.Raw)

    def pieces(self, kind: type[T], usual: Any = None) -> Iterator[list[T]]:
        """The elements of an array, in lists of about PIECE_BYTES.

        `usual` is a narrower type that is quicker to decode. A piece comes as that if all of it fits.
        """
        listed = list[kind]  # type: ignore[valid-type]
        self._expect(b"[")
        while self._peek() != b"]":
            self._fill(PIECE_BYTES)
            quick = usual and self._guessed_piece(list[usual])
            if not (piece := quick or self._guessed_piece(listed)) and self._repair:
                self._fill(2 * PIECE_BYTES)  # the flawed element may end beyond the piece
                self._unread = bytearray(self._repair(self._unread))
            yield piece or self._measured_piece(listed)
        self._drop(1)

    def expect_end(self) -> None:
        while not self._unread.strip(b" \t\r\n\0"):
            self._drop(len(self._unread))
            if not self._fill(1):
                return
        self._peek()
        raise self._damaged("more text follows the document")

    def _guessed_piece(self, kind: Any) -> Any:
        """Decodes up to the last "},{" in the buffer, or gives None.

        Those bytes could lie inside a string or an element, but then the piece is no valid JSON.
        """
        tail = max(0, len(self._unread) - 4 * _FIRST_LOOK_BYTES)
        cut = max((gap.start(1) for gap in _BETWEEN_OBJECTS.finditer(self._unread, tail)), default=0)
        try:
            elements = _decoder(kind).decode(self._as_array(cut))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        self._drop(cut + 1 if elements else 0)
        return elements

    def _measured_piece(self, kind: Any) -> Any:
        """Decodes up to an element's end that is found by counting quotes and brackets. It is slower."""
        between, closing = self._look_ahead(enough_bytes=PIECE_BYTES)
        cut = int(between[-1]) if closing is None else closing
        elements = self._decoded(self._as_array(cut), kind)
        self._drop(cut)
        if self._unread and not self._unread.startswith(b"]"):
            self._expect(b",")
        return elements

    def _as_array(self, size: int) -> bytes:
        with memoryview(self._unread) as unread:
            return b"".join((b"[", unread[:size], b"]"))

    def _look_ahead(self, enough_bytes: int = 0) -> tuple[Ints, int | None]:
        """Reads on until `_delimiters` finds a comma or colon at this level, or the closing bracket."""
        size = _FIRST_LOOK_BYTES
        while True:
            more = self._fill(size)
            between, closing = _delimiters(self._unread[:size])
            if closing is not None or (len(between) and (size >= enough_bytes or not more)):
                return between, closing
            if not more:
                return self._end_of_file()
            if size >= LONGEST_VALUE_BYTES:
                raise self._damaged(f"a value runs on for more than {LONGEST_VALUE_BYTES >> 20} MiB")
            size = size * 16 if size < PIECE_BYTES else size * 2

    def _end_of_file(self) -> tuple[Ints, int | None]:
        # A writer that was killed between two records leaves the last one whole, but without its comma.
        last = self._unread.rstrip(b" \t\r\n\0")
        between, _ = _delimiters(last + b",")
        if not (len(between) and last.endswith((b"}", b"]"))):
            raise _CutShortError
        self._unread = last
        return between, None

    def _items(self, opening: bytes, closing: bytes) -> Iterator[None]:
        self._expect(opening)
        while self._peek() != closing:
            yield
            if self._peek() != closing:
                self._expect(b",")
        self._drop(1)

    def _decoded(self, data: bytes | bytearray, kind: Any) -> Any:
        try:
            return _decode(data, kind)
        except msgspec.DecodeError as error:
            raise self._damaged(_cause(error), _flaw_offset(data, error)) from None

    def _peek(self) -> bytes:
        while self._fill(1):
            self._drop(_BLANK.match(self._unread).end())  # type: ignore[union-attr]
            if self._unread.startswith(b"\0"):
                break  # a file system pads with zeros what a crashed host never wrote
            if self._unread:
                return bytes(self._unread[:1])
        raise _CutShortError

    def _expect(self, mark: bytes) -> None:
        if self._peek() != mark:
            raise self._damaged(f"expected {mark.decode()!r}")
        self._drop(1)

    def _fill(self, size: int) -> bool:
        while len(self._unread) < size and (block := next(self._blocks, b"")):
            self._unread += block
        return len(self._unread) >= size

    def _drop(self, size: int) -> None:
        del self._unread[:size]
        self._offset += size

    def _damaged(self, cause: str, ahead: int = 0) -> InputError:
        near = self._unread[max(0, ahead - 40) : ahead + 40].decode(errors="replace")
        return InputError(
            f"{self._name} cannot be read as JSON from about byte {self._offset + ahead:,}: {cause}, near "
            f"{' '.join(near.split())!r}. Mend that place, or export the trace again."
        )


def _flaw_offset(data: bytes | bytearray, error: Exception) -> int:
    if byte := re.search(r"\(byte (\d+)\)", str(error)):
        return int(byte[1])
    if element := re.search(r"`\$\[([1-9]\d*)\]", str(error)):
        return int(_delimiters(data[1:])[0][int(element[1]) - 1]) + 40
    return 0


class _TooDeepError(ValueError):
    """The nesting is deeper than DEEPEST."""


def _delimiters(data: bytes | bytearray) -> tuple[Ints, int | None]:
    """Where the items of an array or object are divided, in data that starts between two of them.

    Gives the positions of the commas and colons at that level, and that of the closing bracket or None.
    """
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    at = np.flatnonzero(np.frombuffer(data.translate(_IS_STRUCTURE), np.bool_))
    marks = np.frombuffer(data, np.uint8)[at]
    quotes = marks == ord('"')
    outside = ~(np.logical_xor.accumulate(quotes) | quotes)
    at, change = at[outside], _DEPTH_CHANGE[marks[outside]]
    depth = np.cumsum(change, dtype=np.int32)
    closings = np.flatnonzero(depth < 0)
    inside = slice(closings[0] if len(closings) else None)
    if depth[inside].max(initial=0) > _DEEPEST:
        raise _TooDeepError
    between = at[inside][(depth[inside] == 0) & (change[inside] == 0)]
    return between, int(at[closings[0]]) if len(closings) else None


def mend(data: bytes | bytearray) -> bytes:
    """Makes valid JSON of what profilers write when they print names and numbers without escaping them.

    Raw control characters and stray backslashes are escaped, invalid UTF-8 is replaced, `nan` and `inf`
    become null, and a comma before a closing bracket goes.
    """
    return _UP_TO_A_FLAW.sub(_mended, data.decode(errors="replace")).encode(errors="replace")


def _mended(match: re.Match[str]) -> str:
    if match["text"] is None:
        return match["sound"] + ("null" if match["number"] else match["rest"] or "")
    escaped = _BACKSLASH.sub(lambda found: found[1] or "\\\\", match["text"])
    return match["sound"] + json.dumps(json.loads(f'"{escaped}"', strict=False), ensure_ascii=False)
