"""The rocpd database, which rocprofv3 writes by default from ROCm 7 on."""

from collections.abc import Iterator

from gpugauge.importers.protocol import SQLITE, TraceFile
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch


def recognises(head: bytes) -> bool:
    return head.startswith(SQLITE) and b"rocpd_" in head and b"CUPTI_ACTIVITY" not in head


def read(file: TraceFile, source: Source) -> Iterator[Batch | Source]:
    from gpugauge.importers.rocpd.tables import read_database

    return read_database(file, source)
