"""Facts about a whole trace, such as its threads and losses, and how they fill in its source."""

from collections import Counter
from dataclasses import dataclass, field

from gpugauge.importers.drm.events import TRACEPOINTS, Names
from gpugauge.model.source import VENDORS, Clock, Device, Process, Source

_AMD = 0x1002
_EVENTS_NAMED = 5
# A kernel has some 3,000 kinds of event, but its function tracer has a name for every function.
_MAX_KINDS = 1 << 12
HOW_TO_RECORD = (
    "Record one with: sudo trace-cmd record --cmdlines-size 32768 -e gpu_scheduler -- sleep 10\n"
    "For amdgpu on a kernel without the drm_run_job event, use: "
    "-e amdgpu_cs_ioctl -e amdgpu_sched_run_job -e dma_fence_signaled"
)


@dataclass
class Trace:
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
    # A CPU's buffer overwrites its oldest events, so each covers only from its first that is left.
    # A reader lists here those that it cannot show to be whole.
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
        source.complete = False
        source.warnings.append(
            f"{count:,} {name} events were left out: they are damaged, or of a version that is not known."
        )


def why_no_work(trace: Trace) -> str:
    counts = trace.event_counts
    gpu = [name for name in counts if name in TRACEPOINTS and "vblank" not in name]
    names = ", ".join(gpu or [name for name, _ in counts.most_common(_EVENTS_NAMED)])
    lack = "no job has both its run and its end event" if gpu else "none from the GPU scheduler"
    holds = f"It holds {counts.total():,} events ({names}), but {lack}." if counts else "It holds no events."
    if any(name.startswith("i915_") for name in counts):
        holds += " The i915 driver has a scheduler of its own, whose events gpugauge does not read."
    return f"{holds}\n{HOW_TO_RECORD}"


def _devices(trace: Trace) -> list[Device]:
    if len(trace.devices.codes) <= 1 and any(name.startswith("amdgpu_") for name in trace.event_counts):
        return [Device(name=next(iter(trace.devices.codes.keys), None), vendor=VENDORS[_AMD], vendor_id=_AMD)]
    named = [Device(index=index, name=name) for index, name in enumerate(trace.devices.codes.keys)]
    return named or ([Device()] if trace.rings.codes else [])
