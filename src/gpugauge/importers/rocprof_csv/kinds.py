"""The kinds of CSV file that one run of rocprof leaves, and which of them belong together."""

import re
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from gpugauge.importers.plumbing.csv_cells import Header
from gpugauge.importers.plumbing.csv_table import find_header, read_cells
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source


class Kind(Enum):
    KERNELS = "kernels"
    CALLS = "API calls"
    COPIES = "memory copies"
    AGENTS = "descriptions of CPUs and GPUs"
    OTHER = "counters or statistics"


class Part(NamedTuple):
    file: TraceFile
    kind: Kind
    header: Header


_DISPATCH_SIGNS = {"kernelname", "queueid", "agentid", "gpuid", "dispatchid", "beginns", "starttimestamp"}
# What rocprofv3 and `rocpd convert` put after the name of the run.
_SUFFIXES = ("hip_api_trace", "marker_api_trace", "regions_trace", "memory_copy_trace", "agent_info")


def kind_of(head: bytes) -> tuple[Kind, Header] | None:
    header = find_header(head, lambda keys: _kind(keys) is not None)
    kind = header and _kind(set(header.keys))
    return (kind, header) if kind and header else None


def _kind(keys: set[str]) -> Kind | None:
    if {"domain", "function", "correlationid"} <= keys:
        return Kind.CALLS
    if {"direction", "sourceagentid"} <= keys:
        return Kind.COPIES
    if {"nodeid", "agenttype"} <= keys:
        return Kind.AGENTS
    # A counter collection repeats each dispatch for each counter.
    if {"countername", "dispatchid"} <= keys or {"name", "calls", "totaldurationns"} <= keys:
        return Kind.OTHER
    return Kind.KERNELS if len(keys & _DISPATCH_SIGNS) >= 3 else None


def companions(kernels: TraceFile, header: Header) -> list[Part]:
    """The other files of the same run."""
    # The same file may lie there both plain and packed.
    nearby = {_base(file): file for file in kernels.neighbours() if _base(file).endswith(".csv")}
    run, found, tail = _base(kernels).rpartition("kernel_trace")
    named = [nearby[name] for suffix in _SUFFIXES if found and (name := run + suffix + tail) in nearby]
    parts = [part for part in map(_part, named) if part and part.kind is not Kind.KERNELS]
    return parts or _renamed_calls(Part(kernels, Kind.KERNELS, header), nearby.values())


def _renamed_calls(kernels: Part, nearby: Iterable[TraceFile]) -> list[Part]:
    """The one file of calls that shares a thread with these kernels, if the folder has no other run."""
    calls = []
    for file in nearby:
        # A file that has nothing to do with the run must not stop it from being read.
        with suppress(InputError, OSError):
            part = _part(file)
            if part and part.kind is Kind.KERNELS:
                return []
            if part and part.kind is Kind.CALLS and _first_threads(part) & _first_threads(kernels):
                calls.append(part)
    return calls if len(calls) == 1 else []


def _part(file: TraceFile) -> Part | None:
    found = kind_of(file.head)
    return Part(file, *found) if found else None


def _first_threads(part: Part) -> set[int]:
    for cells in read_cells(part.file, part.header, {"threadid", "correlationid"}, Source()):
        return set(cells.integers("threadid").drop_null().unique().to_pylist())
    return set()


def _base(file: TraceFile) -> str:
    return re.split(r"[/\\!:]", file.name)[-1].lower().removesuffix(".gz")
