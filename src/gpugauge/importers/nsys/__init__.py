"""Nsight Systems' SQLite exports."""

import shlex
from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

_SQLITE = b"SQLite format 3\0"
# An .nsys-rep or .qdrep begins with the name of the product that Nsight Systems grew out of.
_REPORT = b"NVIDIA Tegra Profiler Report"


def recognises(head: bytes) -> bool:
    return head.startswith((_SQLITE, _REPORT))


def is_companion(head: bytes) -> bool:
    """A report lies beside its export."""
    return head.startswith(_REPORT)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    if is_companion(file.head):
        raise InputError(
            f"{file.name} is an Nsight Systems report, which only Nsight Systems can read. Export it, then "
            f"open the .sqlite file: nsys export --type sqlite {shlex.quote(file.name)}"
        )
    from gpugauge.importers.nsys.export import read_export

    return read_export(file, source)
