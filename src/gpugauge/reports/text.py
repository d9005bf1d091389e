"""Users' names as text that is safe to print."""

import re
import sys

import msgspec

# Control characters, and the marks that reorder text on a terminal.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A tooltip has room for no more, and some C++ names run to many kilobytes.
_LONGEST_TEXT = 500


def printable(text: str, keep_lines: bool = False) -> str:
    """The text with control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda m: m[0] if keep_lines and m[0] == "\n" else ascii(m[0])[1:-1], text)


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def tell(message: str) -> None:
    """Messages go to stderr, which leaves stdout to the data."""
    print(printable(message, keep_lines=True), file=sys.stderr)


ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


def print_json(value: object) -> None:
    """Print structs, dataclasses and plain values. NaN and infinity become null."""
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(ENCODER.encode(value)) + b"\n")
    sys.stdout.buffer.flush()
