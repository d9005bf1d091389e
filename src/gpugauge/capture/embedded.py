"""A capture carried inside its own Chrome export, so that the export opens again with the same figures.

The JSON's first key is MARK. Its last is KEY: a list of base64 texts, which make up a zip of the capture.
"""

import base64
import re
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO

MARK, KEY = "gpugauge", "gpugaugeCapture"
_CHUNK_BYTES = 3 << 18
# Either key, wherever a tool has put it, or the event that every export begins with.
_SIGN = re.compile(rf'^[^[]*"({MARK}|{KEY})"\s*:|"name":\s*"gpugauge",\s*"args":\s*\{{\}}')


def is_export(head: str) -> bool:
    return bool(_SIGN.search(head))


def write_embedded(root: Path, out: BinaryIO) -> None:
    """Write the capture at `root` as one key of a JSON object, with its value."""
    with tempfile.TemporaryFile() as packed:
        with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
            for path in sorted(root.rglob("*")):
                archive.write(path, path.relative_to(root))
        packed.seek(0)
        chunks = iter(lambda: packed.read(_CHUNK_BYTES), b"")
        out.write(f'"{KEY}":['.encode())
        for number, chunk in enumerate(chunks):
            out.write(b'%b\n"%b"' % (b"," * (number > 0), base64.b64encode(chunk)))
        out.write(b"]")
