"""The kernel's events that tell of a GPU job, and the one form that both readers give them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.codes import Numbering
from gpugauge.model.errors import InputError

SUBMIT, RUN, END, VBLANK = range(4)

EVENT = np.dtype(
    [
        ("time_ns", np.int64),
        ("key", np.uint64),  # a `fence_key`, a fence's address, or for VBLANK the display
        ("thread", np.int32),
        ("ring", np.int32),  # a code in Names, or -1
        ("device", np.int32),  # likewise
        ("stage", np.int8),
        ("by_address", np.bool_),
    ],
    align=True,
)
Events = NDArray[np.void]


@dataclass(frozen=True)
class Tracepoint:
    """Where one event keeps what a timeline needs.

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
MAX_NAMES = 1 << 16


@dataclass
class Names:
    """Gives each name a code, in the order first seen."""

    codes: Numbering[str] = field(default_factory=Numbering)

    def encode(self, names: list[bytes], indices: NDArray[Any]) -> NDArray[np.int32]:
        """The code of `names[i]` for each of the indices."""
        codes = [self.codes.number(name.decode(errors="replace")) for name in names]
        if len(self.codes) > MAX_NAMES:
            raise InputError(f"It names over {MAX_NAMES:,} GPU rings or devices, so it must be damaged.")
        return np.array(codes, np.int32).take(indices)


def make_events(
    point: Tracepoint, time_ns: NDArray[Any], thread: NDArray[Any], parts: dict[str, Any]
) -> Events:
    events = np.empty(len(time_ns), EVENT)
    events["time_ns"], events["thread"] = time_ns, thread
    events["stage"], events["by_address"] = point.stage, point.by_address
    events["key"] = parts["key"] if "key" in parts else fence_key(parts["context"], parts["seqno"])
    events["ring"], events["device"] = parts.get("ring", -1), parts.get("device", -1)
    return events


def fence_key(context: NDArray[Any], seqno: NDArray[Any]) -> NDArray[np.uint64]:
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
