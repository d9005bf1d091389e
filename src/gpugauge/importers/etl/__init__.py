"""Windows event traces (.etl): the GPU scheduler's packets, presents and vsyncs."""

from collections.abc import Iterator

from gpugauge.importers.etl.header import recognises
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

__all__ = ["read", "recognises"]


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    # Every imported file is shown to `recognises`; only a Windows trace pays for loading the decoders.
    from gpugauge.importers.etl.timeline import read_timeline

    return read_timeline(file, source)
