"""The Linux kernel's events about GPU jobs, and the facts about a trace that both ftrace readers gather."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.codes import Numbering, map_rows
from gpugauge.importers.protocol import AMD, gpu, mark_incomplete
from gpugauge.model.errors import InputError
from gpugauge.model.source import Clock, Device, Process, Source

SUBMIT, RUN, END, VBLANK = range(4)

EVENT = np.dtype(
    [
        ("time_ns", np.int64),
        ("key", np.uint64),  # a `_fence_key`, a fence's address, or for VBLANK the display
        ("thread", np.int32),
        ("ring", np.int32),  # a code in Names, or -1
        ("device", np.int32),  # likewise
        ("stage", np.int8),
        ("by_address", np.bool_),
    ],
    align=True,
)
Events = NDArray[np.void]

_EVENTS_NAMED = 5
# A kernel has some 3,000 kinds of event, but its function tracer has a name for every function.
_MAX_KINDS = 1 << 12
_HOW_TO_RECORD = (
    "Record one with: sudo trace-cmd record --cmdlines-size 32768 -e gpu_scheduler -- sleep 10\n"
    "For amdgpu on a kernel without the drm_run_job event, use: "
    "-e amdgpu_cs_ioctl -e amdgpu_sched_run_job -e dma_fence_signaled"
)


@dataclass(frozen=True)
class Tracepoint:
    """Where one kind of kernel event holds the parts of an EVENT.

    The parts are `context` and `seqno`, or else `key`; then `ring` and `device` where it has them.
    `fields` gives each part's name in a binary record, and `pattern` finds each in a line of text.
    """

    stage: int
    fields: dict[str, str]
    pattern: str
    by_address: bool = False


_NUMBER = r"\d{1,19}"
_FENCE = rf"(?:context|fence)=(?P<context>{_NUMBER})(?:,? +seqno=|:)(?P<seqno>{_NUMBER})\b"
_ADDRESS = r"fence=(?:0x)?(?P<key>[0-9a-f]{1,16})\b"
_RING = r", ring=(?P<ring>[^,]+),"

_AMDGPU = (
    {"context": "context", "seqno": "seqno", "ring": "timeline"},
    rf"timeline=(?P<ring>[^, ]+),? +{_FENCE}",
)
_SIGNALED = {"context": "context", "seqno": "seqno"}, _FENCE
_OLD_JOB = {"key": "fence", "ring": "name"}, _ADDRESS + _RING
_NEW_FENCE = {"context": "fence_context", "seqno": "fence_seqno"}
_NEW_JOB = _NEW_FENCE | {"ring": "name", "device": "dev"}, rf"dev=(?P<device>[^,]+), {_FENCE}{_RING}"

TRACEPOINTS = {
    "amdgpu_cs_ioctl": Tracepoint(SUBMIT, *_AMDGPU),
    "amdgpu_sched_run_job": Tracepoint(RUN, *_AMDGPU),
    "dma_fence_signaled": Tracepoint(END, *_SIGNALED),
    "fence_signaled": Tracepoint(END, *_SIGNALED),  # its name before Linux 4.10
    # The DRM scheduler before Linux 6.17.
    "drm_sched_job": Tracepoint(SUBMIT, *_OLD_JOB, by_address=True),
    "drm_run_job": Tracepoint(RUN, *_OLD_JOB, by_address=True),
    "drm_sched_process_job": Tracepoint(END, {"key": "fence"}, _ADDRESS, by_address=True),
    # From 6.17. These name the same fence as amdgpu's events, so a job that has both is still one job.
    "drm_sched_job_queue": Tracepoint(SUBMIT, *_NEW_JOB),
    "drm_sched_job_run": Tracepoint(RUN, *_NEW_JOB),
    "drm_sched_job_done": Tracepoint(END, _NEW_FENCE, _FENCE),
    "drm_vblank_event": Tracepoint(VBLANK, {"key": "crtc"}, r"crtc=(?P<key>\d{1,4})\b"),
}

# In older kernels a binary record has only the address of its ring's name.
UNNAMED_RING = "ring at "
# Intel's Xe driver has a ring for each context, so there can be thousands.
_MAX_NAMES = 1 << 16


class Names(Numbering[str]):
    """Numbers the rings, or the devices, of a trace."""

    def encode(self, names: pa.Array) -> NDArray[np.int32]:
        """The number of each name, which is given as a C string or, for want of one, as its address."""
        codes = map_rows(lambda name: self.number(_decoded(name)), names)
        if len(self) > _MAX_NAMES:
            raise InputError(f"It names over {_MAX_NAMES:,} GPU rings or devices, so it must be damaged.")
        return codes


def _decoded(name: bytes | int) -> str:
    if isinstance(name, int):
        return f"{UNNAMED_RING}{name % 2**64:x}"
    return name.partition(b"\0")[0].decode(errors="replace")


def make_events(
    point: Tracepoint, time_ns: NDArray[Any], thread: NDArray[Any], parts: dict[str, Any]
) -> Events:
    events = np.empty(len(time_ns), EVENT)
    events["time_ns"], events["thread"] = time_ns, thread
    events["stage"], events["by_address"] = point.stage, point.by_address
    events["key"] = parts["key"] if "key" in parts else _fence_key(parts["context"], parts["seqno"])
    events["ring"], events["device"] = parts.get("ring", -1), parts.get("device", -1)
    return events


def _fence_key(context: NDArray[Any], seqno: NDArray[Any]) -> NDArray[np.uint64]:
    """One number for each fence. The context is part of it, since a job's two fences share a seqno.

    Only the low 32 bits of each are used, because some events log no more.
    """
    key: NDArray[np.uint64] = context.astype(np.uint64) << np.uint64(32) | seqno.astype(np.uint32)
    return key


def joined(chunks: list[Events]) -> Events:
    # As bytes, numpy copies whole records and not one field at a time.
    return np.concatenate([chunk.view(np.uint8) for chunk in (np.empty(0, EVENT), *chunks)]).view(EVENT)


def where(events: Events, keep: NDArray[np.bool_]) -> Events:
    return events.take(np.flatnonzero(keep))


@dataclass
class Trace:
    """What a reader learns about the whole trace while it reads the events."""

    rings: Names = field(default_factory=Names)
    devices: Names = field(default_factory=Names)
    thread_names: dict[int, str] = field(default_factory=dict)
    process_of_thread: dict[int, int] = field(default_factory=dict)
    event_counts: Counter[str] = field(default_factory=Counter)
    unreadable: Counter[str] = field(default_factory=Counter)  # GPU events in a layout that is not known
    gaps: int = 0  # places in mid-trace where the kernel dropped events

    # Times are the trace's own. The origin is set before the first events are handed on.
    origin_ns: int | None = None
    last_ns: int | None = None
    # A CPU's buffer overwrites its oldest events. These are the first and the last times of the buffers
    # that may have lost some, and the trace is whole only between them.
    covered_from_ns: list[int] = field(default_factory=list)
    covered_to_ns: list[int] = field(default_factory=list)

    def count(self, event: str, times: int) -> None:
        fits = event in self.event_counts or event in TRACEPOINTS or len(self.event_counts) < _MAX_KINDS
        self.event_counts[event if fits else "other"] += times

    def saw(self, first_ns: int, last_ns: int) -> None:
        self.origin_ns = first_ns if self.origin_ns is None else self.origin_ns
        self.last_ns = max(last_ns, self.last_ns or last_ns)


def describe(trace: Trace, pids: set[int], source: Source) -> None:
    source.os = source.os or "Linux"
    source.records = trace.event_counts.total()
    source.details["events"] = dict(trace.event_counts.most_common())
    source.processes = [Process(pid, trace.thread_names.get(pid)) for pid in sorted(pids)]
    source.devices = _devices(trace)
    if trace.origin_ns is not None and trace.last_ns is not None:
        source.clock = Clock(origin_ns=trace.origin_ns, frequency_hz=10**9)
        start_ns = max([trace.origin_ns, *trace.covered_from_ns])
        end_ns = max(start_ns, min([trace.last_ns, *trace.covered_to_ns]))
        source.window_start_ns, source.window_end_ns = start_ns - trace.origin_ns, end_ns - trace.origin_ns
    if trace.gaps:
        source.warnings.append(
            f"The kernel dropped events at {trace.gaps:,} places, so jobs may be missing. "
            "Record again with larger buffers: trace-cmd record -b 65536"
        )
    for name, count in (+trace.unreadable).items():
        mark_incomplete(
            source,
            f"{count:,} {name} events were left out: they are damaged, or of a version that is not known.",
        )


def why_no_work(trace: Trace) -> str:
    counts = trace.event_counts
    of_jobs = [name for name in counts if name in TRACEPOINTS and "vblank" not in name]
    names = ", ".join(of_jobs or [name for name, _ in counts.most_common(_EVENTS_NAMED)])
    lack = "no job has both its run and its end event" if of_jobs else "none from the GPU scheduler"
    holds = f"It holds {counts.total():,} events ({names}), but {lack}." if counts else "It holds no events."
    if any(name.startswith("i915_") for name in counts):
        holds += " The i915 driver has a scheduler of its own, whose events gpugauge does not read."
    return f"{holds}\n{_HOW_TO_RECORD}"


def _devices(trace: Trace) -> list[Device]:
    if len(trace.devices) <= 1 and any(name.startswith("amdgpu_") for name in trace.event_counts):
        return [gpu(AMD, name=next(iter(trace.devices.keys), None))]
    named = [Device(index=index, name=name) for index, name in enumerate(trace.devices.keys)]
    return named or ([Device()] if trace.rings else [])
