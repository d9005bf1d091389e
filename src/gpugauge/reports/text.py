"""Text and JSON that are safe to print, whatever names the user's program chose."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress

import msgspec

# What JSON lets pass although a terminal acts on it: C1 controls, and the marks that break or reorder text.
_CONTROLS_IN_JSON = "\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_RAW_IN_JSON = re.compile(f"[{_CONTROLS_IN_JSON}]")
_UNPRINTABLE = re.compile(f"[\x00-\x1f{_CONTROLS_IN_JSON}\ud800-\udfff]")
# A tooltip has room for no more, and some C++ names run to many kilobytes.
_LONGEST_TEXT = 500


def printable(text: str, keep_lines: bool = False) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda m: m[0] if keep_lines and m[0] == "\n" else ascii(m[0])[1:-1], text)


def printable_fields(fields: Mapping[str, object]) -> dict[str, str]:
    """The fields that are known, each as printable text."""
    return {name: printable(str(value)) for name, value in fields.items() if value is not None}


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def tell(message: str) -> None:
    """Messages go to stderr, which leaves stdout to the data. One that cannot be written stops nothing."""
    with suppress(OSError):
        print(printable(message, keep_lines=True), file=sys.stderr)


_ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def to_json(value: object, indent: int | None = None) -> bytes:
    """JSON that is safe to print: it parses to the same text, with every control character escaped."""
    encoded = _ENCODER.encode(value)
    return _escaped(encoded if indent is None else msgspec.json.format(encoded, indent=indent))


def to_json_each(values: list[object]) -> list[bytes]:
    """`to_json` of each value, only faster."""
    return _escaped(_ENCODER.encode_lines(values)).split(b"\n")[:-1]


def _escaped(encoded: bytes) -> bytes:
    if encoded.isascii() and b"\x7f" not in encoded:
        return encoded
    return _RAW_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", encoded.decode()).encode()


def print_json(value: object) -> None:
    """Print structs, dataclasses and plain values. NaN and infinity become null."""
    sys.stdout.flush()
    sys.stdout.buffer.write(to_json(value, indent=2) + b"\n")
    sys.stdout.buffer.flush()
