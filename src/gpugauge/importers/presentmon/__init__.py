"""PresentMon CSV, in the column sets of 1.x, 2.0 and today. A row is a frame; there are no GPU jobs in it."""

from collections.abc import Iterator

from gpugauge.importers.plumbing.csv_cells import Header
from gpugauge.importers.plumbing.csv_table import find_header
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

_SIGNS = {"processid", "swapchainaddress", "presentmode", "presentflags", "syncinterval", "msbetweenpresents"}


def _header(head: bytes) -> Header | None:
    return find_header(head, lambda keys: len(keys & _SIGNS) >= 3)


def recognises(head: bytes) -> bool:
    return _header(head) is not None


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.presentmon.frames import read_frames

    header = _header(file.head)
    assert header is not None
    return read_frames(file, header, source)
