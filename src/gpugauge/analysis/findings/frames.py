"""Findings of frames and steps: their stutters, and what sets the pace of a graphics program."""

from collections import Counter
from collections.abc import Sequence

from gpugauge.analysis.frames.results import Cause, FrameSummary, Limit, Stutter
from gpugauge.analysis.results import Finding, WorkSummary
from gpugauge.model.names import process_name
from gpugauge.model.tables import STEPS
from gpugauge.model.units import counted, duration, percent

_HELD_UP_BY: dict[Cause, str] = {
    "cpu": "the CPU",
    "gpu": "the GPU",
    "vsync": "vsync",
    "unknown": "something that the trace does not show",
}
_STUTTER_STEPS: dict[Cause, str] = {
    "cpu": "Profile the CPU at that time: look for loading, compiling, garbage collection or a lock.",
    "gpu": "See what ran on the GPU then, and what other programs did",
    "vsync": "The work was ready but waited for the display. Try another present mode, one more buffer or a "
    "variable refresh rate.",
    "unknown": "Record the GPU's work as well as the frames, to see what it did then.",
}

# A graphics program has a submission, a pass or a range among this many of its longest names.
_LONGEST = 100
_SHORTEST_REFRESH_NS = 1_000_000
_TITLES: dict[Limit, str] = {
    "gpu": "The GPU sets the pace of {}",
    "cpu": "The CPU sets the pace of {}",
    "sleep": "Neither the CPU nor the GPU sets the pace of {}",
    "display": "The display sets the pace of {}",
    "both": "The CPU and the GPU take turns in {}",
}
_PACE_STEPS: dict[Limit, str] = {
    "gpu": "Make the longest passes cheaper. A lower resolution shows whether their pixels are the cost.",
    "cpu": "Profile the thread that presents: a faster GPU would not help.",
    "sleep": "Look for a frame limiter, or a wait for the window system, for input or for another process.",
    "display": "Frames are ready early and wait to be shown. To see how fast they can be, turn vsync off.",
    "both": "Keep two frames in flight: do not wait for a frame's work before preparing the next.",
}


def stutter_finding(streams: Sequence[FrameSummary], others: Sequence[Finding]) -> Finding | None:
    """A slow step is reported only if the program marked its steps, and no other finding has its idle time.

    Among steps that were found, a slow one is as a rule an evaluation or a longer prompt.
    """
    explained = any(finding.start_ns is not None for finding in others)
    stuttering = [
        stream
        for stream in streams
        if stream.stutter_count
        and stream.origin == "marked"
        and not (stream.stream == STEPS and explained and stream.stutters[0].cause != "gpu")
    ]
    if not stuttering:
        return None
    stream = max(stuttering, key=lambda stream: stream.stutter_ns)
    worst, noun = stream.stutters[0], "step" if stream.stream == STEPS else "frame"
    causes = Counter(stutter.cause for stutter in stream.stutters).most_common()
    blame = f", held up by {_HELD_UP_BY[worst.cause]}"
    if len(causes) > 1:
        blame += ". In all: " + ", ".join(f"{count:,} by {_HELD_UP_BY[cause]}" for cause, count in causes)
    more = f" {counted(len(stuttering) - 1, 'other stream')} stuttered too." if len(stuttering) > 1 else ""
    step = _STUTTER_STEPS[worst.cause]
    if worst.cause == "gpu":
        step += f": --from {worst.start_ns / 1e6:.3f}ms --to {(worst.start_ns + worst.time_ns) / 1e6:.3f}ms."
    return Finding(
        kind="stutter",
        title=f"{process_name(stream.process, stream.pid)} stutters",
        at_stake_ns=stream.stutter_ns,
        share=min(1.0, stream.stutter_ns / max(1.0, stream.time.mean_ns * stream.time.count)),
        evidence=f"{stream.stutter_count:,} of {counted(stream.count, noun)} overran. "
        f"The worst, at {duration(worst.start_ns)}, took {duration(worst.time_ns)} where "
        f"{duration(worst.typical_ns)} is usual{blame}.{_growth(worst)}{_contenders(worst)}{more}",
        next_step=step,
        start_ns=worst.start_ns,
        end_ns=worst.start_ns + worst.time_ns,
        rank=stream.rank,
    )


def _growth(stutter: Stutter) -> str:
    if (grew := stutter.grew) is None:
        return ""
    usually = f"where {duration(grew.typical_ns)} is usual" if grew.typical_ns else "and usually does not run"
    return f' In it, "{grew.name}" took {duration(grew.time_ns)} on the GPU, {usually}.'


def _contenders(stutter: Stutter) -> str:
    listed = ", ".join(f"{process_name(r.name, r.pid)} for {duration(r.busy_ns)}" for r in stutter.others[:3])
    return f" Others had the GPU meanwhile: {listed}." if listed else ""


def frame_rate_finding(streams: Sequence[FrameSummary], work: Sequence[WorkSummary]) -> Finding | None:
    """What sets the pace of a graphics program's longest stream. `work` has the longest first."""
    stream = max(streams, key=lambda stream: stream.count, default=None)
    is_graphics = any(one.kind in ("submission", "pass", "range") for one in work[:_LONGEST])
    if not is_graphics or stream is None or stream.limit is None or stream.gpu_busy is None:
        return None
    time_ns, gpu_ns, cpu_ns = stream.time.median_ns, stream.gpu_busy.median_ns, stream.cpu_busy_ns
    evidence = f"A frame takes {duration(time_ns)}, and the GPU works for {duration(gpu_ns)} on it"
    if stream.limit == "sleep":
        evidence += ". The program sleeps for most of it, outside its graphics calls."
    else:
        evidence += "." if cpu_ns is None else f", the CPU for {duration(cpu_ns)}."
    longest = next((one for one in work if one.kind == "pass"), None)
    if stream.limit == "gpu" and longest and len(streams) == 1:
        evidence += f' The longest pass, "{longest.name}", has {percent(longest.share)} of the GPU\'s time.'
    title, step = _TITLES[stream.limit], _PACE_STEPS[stream.limit]
    if stream.limit == "display" and time_ns < _SHORTEST_REFRESH_NS:
        title = "Presenting sets the pace of {}"
        step = "No display refreshes this fast. The wait is what the window system takes to show a frame."
    # Only where they take turns is it known what mending would save.
    saving_ns = None
    if stream.limit == "both" and cpu_ns is not None:
        saving_ns = max(time_ns - max(gpu_ns, cpu_ns), 0)
    return Finding(
        kind="frame_rate",
        title=title.format(process_name(stream.process, stream.pid)),
        at_stake_ns=saving_ns and saving_ns * stream.count,
        share=saving_ns and saving_ns / time_ns,
        evidence=evidence,
        next_step=step,
        rank=stream.rank,
    )
