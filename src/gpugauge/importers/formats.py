"""The one table of importers. A format is told by a file's first bytes, never by its name."""

import functools
import re
from importlib import import_module
from typing import cast

from gpugauge.importers.protocol import Importer, TraceFile, head_text

# Each is the module gpugauge.importers.NAME. The first to recognise a file reads it, and the rest are
# never loaded. Those with a magic number come first, since they cannot mistake a file.
FORMATS = {
    "etl": "Windows ETL",
    "ftrace_dat": "trace-cmd .dat",
    "gpa": "Intel GPA streams",
    "torch_snapshot": "PyTorch memory snapshots",
    "rocpd": "rocpd (ROCm 7)",
    "nsys": "Nsight Systems and nvprof SQLite",
    "xplane": "JAX and TensorFlow .xplane.pb",
    "xctrace": "Apple's xctrace XML",
    "rocprof_json": "rocprof JSON",
    "kineto": "PyTorch (Kineto) JSON",
    "rocprof_csv": "rocprof CSV",
    "presentmon": "PresentMon CSV",
    "ftrace_text": "ftrace text",
}
# An export's first key, or the event that it begins with.
_EXPORT = re.compile(r'^[^[]*"gpugauge"\s*:|"name":\s*"gpugauge",\s*"args":\s*\{\}')


@functools.cache
def importer(name: str) -> Importer:
    return cast(Importer, import_module(f"gpugauge.importers.{name}"))


def format_of(head: bytes) -> str | None:
    """The name of the importer for a file that begins so."""
    return next((name for name in FORMATS if importer(name).recognises(head)), None)


def is_export(head: bytes) -> bool:
    """Whether a file that begins so is our own Chrome export, which `format_of` takes for PyTorch's."""
    return bool(_EXPORT.search(head_text(head[:256])))


def is_companion(name: str, file: TraceFile) -> bool:
    """Whether the file only goes with a trace of this format, as rocprof's API calls go with its kernels.

    An importer says so through an optional function of the same name.
    """
    check = getattr(importer(name), "is_companion", None)
    return bool(check and check(file))
