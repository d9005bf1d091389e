"""rocprof's CSV: version 1's results.csv, and version 3's kernel trace with the files beside it."""

from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile
from gpugauge.importers.rocprof_csv.kinds import Kind, kind_of
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch


def recognises(head: bytes) -> bool:
    return kind_of(head) is not None


def is_companion(file: TraceFile) -> bool:
    found = kind_of(file.head)
    return found is not None and found[0] is not Kind.KERNELS


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.rocprof_csv.tables import read_run

    return read_run(file, source)
