"""trace-cmd's binary files, versions 6 and 7."""

from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

MAGIC = b"\x17\x08\x44tracing"


def recognises(head: bytes) -> bool:
    return head.startswith(MAGIC)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.ftrace_dat.reader import read_dat

    with file.on_disk() as path, path.open("rb") as stream:
        stream.seek(len(MAGIC))
        yield from read_dat(stream, source)
