"""The finding of what sets the pace of a graphics program's frames."""

from collections.abc import Sequence

from gpugauge.analysis.results import Finding, FrameSummary, Limit, WorkSummary
from gpugauge.model.names import process_name
from gpugauge.model.units import duration, percent

_LONGEST = 100
_TITLES: dict[Limit, str] = {
    "gpu": "The GPU sets the pace of {}",
    "cpu": "The CPU sets the pace of {}",
    "display": "The display sets the pace of {}",
    "both": "The CPU and the GPU take turns in {}",
}
_STEPS: dict[Limit, str] = {
    "gpu": "Make the longest passes cheaper. A lower resolution shows whether their pixels are the cost.",
    "cpu": "Profile the thread that presents: a faster GPU would not help. A sleeping limiter looks alike.",
    "display": "Frames are ready early and wait to be shown. To see how fast they can be, turn vsync off.",
    "both": "Keep two frames in flight: do not wait for a frame's work before preparing the next.",
}


def frame_rate_finding(streams: Sequence[FrameSummary], work: Sequence[WorkSummary]) -> Finding | None:
    """That of a recorded program's stream with most frames. `work` comes with the longest first."""
    stream = max(streams, key=lambda stream: stream.count, default=None)
    is_graphics = any(one.kind in ("submission", "pass", "range") for one in work[:_LONGEST])
    if not is_graphics or stream is None or stream.limit is None or stream.gpu_busy is None:
        return None
    time_ns, gpu_ns, cpu_ns = stream.time.median_ns, stream.gpu_busy.median_ns, stream.cpu_busy_ns
    evidence = f"A frame takes {duration(time_ns)}, and the GPU works for {duration(gpu_ns)} on it"
    evidence += "." if cpu_ns is None else f", the CPU for {duration(cpu_ns)}."
    longest = next((one for one in work if one.kind == "pass"), None)
    if stream.limit == "gpu" and longest and len(streams) == 1:
        evidence += f' The longest pass, "{longest.name}", has {percent(longest.share)} of the GPU\'s time.'
    # Only where they take turns is it known what mending would save.
    saving_ns = None
    if stream.limit == "both" and cpu_ns is not None:
        saving_ns = max(time_ns - max(gpu_ns, cpu_ns), 0)
    return Finding(
        kind="frame_rate",
        title=_TITLES[stream.limit].format(process_name(stream.process, stream.pid)),
        at_stake_ns=saving_ns and saving_ns * stream.count,
        share=saving_ns and saving_ns / time_ns,
        evidence=evidence,
        next_step=_STEPS[stream.limit],
        rank=stream.rank,
    )
