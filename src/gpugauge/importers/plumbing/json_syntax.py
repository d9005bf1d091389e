"""Where JSON values end, and how to mend the flaws that profilers write into them."""

import json
import re

import numpy as np

from gpugauge.columns.arrays import Ints

# Real traces nest about 10 deep.
DEEPEST = 200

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


class TooDeepError(ValueError):
    """The nesting is deeper than DEEPEST."""


def delimiters(data: bytes | bytearray) -> tuple[Ints, int | None]:
    """For data that starts between the items of an array or object: where those items are divided.

    Gives the positions of the commas and colons at that level, and of the closing bracket if it is there.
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
    if depth[inside].max(initial=0) > DEEPEST:
        raise TooDeepError
    between = at[inside][(depth[inside] == 0) & (change[inside] == 0)]
    return between, int(at[closings[0]]) if len(closings) else None


def mend(data: bytes | bytearray) -> bytes:
    """Valid JSON from the nearly valid: profilers print names and numbers without escaping them.

    Raw control characters and stray backslashes are escaped, invalid UTF-8 is replaced, `nan` and `inf`
    become null, and a comma before a closing bracket goes.
    """
    return _UP_TO_A_FLAW.sub(_mended, data.decode(errors="replace")).encode(errors="replace")


def _mended(match: re.Match[str]) -> str:
    if match["text"] is None:
        return match["sound"] + ("null" if match["number"] else match["rest"] or "")
    escaped = _BACKSLASH.sub(lambda found: found[1] or "\\\\", match["text"])
    return match["sound"] + json.dumps(json.loads(f'"{escaped}"', strict=False), ensure_ascii=False)
