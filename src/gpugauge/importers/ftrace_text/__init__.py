"""ftrace as text: the kernel's `trace` and `trace_pipe` files, and what `trace-cmd report` prints."""

import re
from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile, head_text
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

_SIGNS = re.compile(
    r"^# tracer: \w|\Acpus=\d+$"
    r"|^.{1,64}-\d{1,9} +(\( *[-\d]+\) +)?(\[\d+\]( +\S{4,6})?|\d+[.\w]{3,6}) +\d+(\.\d+)?: +\w+:",
    re.MULTILINE,
)


def recognises(head: bytes) -> bool:
    return bool(_SIGNS.search(head_text(head[: 1 << 14])))


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.ftrace_text.reader import read_text

    with file.open() as stream:
        yield from read_text(stream, file.head, source)
