"""The JSON of rocprofv3."""

import re
from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile, head_text
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

_SIGN = re.compile(r'"rocprofiler-sdk-tool"\s*:\s*\[')


def recognises(head: bytes) -> bool:
    return bool(_SIGN.search(head_text(head)))


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.rocprof_json.document import read_document

    return read_document(file, source)
