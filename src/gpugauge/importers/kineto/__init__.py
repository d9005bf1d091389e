"""PyTorch profiler (Kineto) traces: Chrome JSON, from 2021 on, for NVIDIA, AMD, Intel and MTIA."""

import re
from collections.abc import Iterator

from gpugauge.importers.protocol import TraceFile, head_text
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

# A large job's distributedInfo can push traceEvents beyond the head.
_SIGN = re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:\s*[\[{]|"ph"\s*:\s*"[A-Za-z]"')


def recognises(head: bytes) -> bool:
    return bool(_SIGN.search(head_text(head)))


def read(file: TraceFile, source: Source) -> Iterator[Batch | Source]:
    from gpugauge.importers.kineto.document import read_document

    return read_document(file, source)
