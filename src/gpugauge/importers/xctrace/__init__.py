"""What `xctrace export` writes of Apple's Metal System Trace: one table, or a folder of them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from gpugauge.importers.protocol import TraceFile, head_text
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

INTERVALS = "metal-gpu-intervals"
ENCODERS = "metal-application-encoders-list"
COUNTERS = "metal-gpu-counter-intervals"
HOW_TO_EXPORT = (
    "Export the GPU's work with: xctrace export --input RECORDING.trace --output intervals.xml "
    f"""--xpath '/trace-toc/run[@number="1"]/data/table[@schema="{INTERVALS}"]'"""
)

_ROOT = re.compile(r"\s*(<[?!].*)?<trace-(query-result|toc)\b", re.DOTALL)
_SCHEMA = re.compile(r"""<schema\s+name=["']([\w.-]+)""")


def recognises(head: bytes) -> bool:
    return bool(_ROOT.match(head_text(head[:4096])))


def is_companion(file: TraceFile) -> bool:
    """Any table but that of the intervals, except a counter table that has no intervals to go with."""
    schema = _schema(file)
    if schema == COUNTERS:
        return any(
            file.name in {other.name for other in companions(each)} for each in _tables(file, INTERVALS)
        )
    return schema != INTERVALS and not _holds_several(file)


def companions(intervals: TraceFile) -> list[TraceFile]:
    """The tables of encoders and counters that were exported from the same recording."""
    alone, found = not _tables(intervals, INTERVALS), []
    for schema in (ENCODERS, COUNTERS):
        tables = _tables(intervals, schema)
        named_alike = [table for table in tables if _run(table, schema) == _run(intervals, INTERVALS)]
        found += named_alike[:1] or (tables if alone and len(tables) == 1 else [])
    return found


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.xctrace.metal import read_recording

    return read_recording(file, companions(file) if _schema(file) == INTERVALS else [], source)


def _schema(file: TraceFile) -> str | None:
    """The name of the file's first table."""
    head = file.head
    found = recognises(head) and _SCHEMA.search(head_text(head[:4096]))
    return found[1] if found else None


def _holds_several(file: TraceFile) -> bool:
    """Whether the intervals follow another table in this file, as a wide XPath exports them."""
    mark, last = f'"{INTERVALS}"'.encode(), b""
    if _schema(file) is None:
        return False
    with file.open() as stream:
        while block := stream.read(1 << 20):
            if mark in last[-len(mark) :] + block:
                return True
            last = block
    return False


def _tables(file: TraceFile, schema: str) -> list[TraceFile]:
    """The other files in the folder that begin with this table."""
    found = []
    for other in file.neighbours():
        # A file that has nothing to do with the recording must not stop it from being read.
        with suppress(InputError, OSError):
            if ".xml" in other.name.lower() and _schema(other) == schema:
                found.append(other)
    return found


def _run(file: TraceFile, schema: str) -> str:
    return PurePath(file.name).name.removesuffix(".gz").replace(schema, "")
