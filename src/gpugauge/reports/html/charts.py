"""The data of the page's charts, which assets/charts/ draws. Times are in nanoseconds."""

import numpy as np

from gpugauge.analysis.distributed.ranks import rank_activity
from gpugauge.analysis.results import FrameSummary, Summary
from gpugauge.model.names import process_name
from gpugauge.model.tables import STEPS
from gpugauge.model.units import duration
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.sweep import Rows, take
from gpugauge.query.tracks import stream_name
from gpugauge.reports.document import Chart
from gpugauge.timeline.blocks import peaks

_MOST_STREAMS = 4
_FEWEST_FRAMES = 3
_MOST_POINTS = 4000
_MOST_CELLS = 200_000
_CELLS_OF_A_RANK = 160


def charted_streams(summary: Summary) -> list[FrameSummary]:
    """The few streams that get a chart: those that stutter, then those with most frames."""
    streams = [stream for stream in summary.frames if stream.time.count >= _FEWEST_FRAMES]
    return sorted(streams, key=lambda stream: not stream.stutters)[:_MOST_STREAMS]


def frame_chart(stream: FrameSummary, frames: Rows) -> Chart:
    time_ns, steps, notes = frames["end"] - frames["start"], stream.stream == STEPS, []
    # A recording's first step holds the program's start-up, beside which all others would look flat.
    if steps and time_ns[0] > 2 * time_ns[1:].max():
        notes.append(f"The first step, of {duration(time_ns[0])}, is left out.")
        frames, time_ns = take(frames, slice(1, None)), time_ns[1:]
    shown = peaks(time_ns, _MOST_POINTS)
    if len(shown) < len(time_ns):
        notes.append(f"{len(shown):,} of {len(time_ns):,} are shown, each the slowest of its neighbours.")
    data = {
        "unit": "Step" if steps else "Frame",
        "start": frames["start"][shown].tolist(),
        "time": time_ns[shown].tolist(),
        "gpu": [None if ns < 0 else ns for ns in frames["gpu"][shown].tolist()],
        "stutters": [(one.start_ns, one.time_ns) for one in stream.stutters[:_MOST_POINTS]],
    }
    rank = "" if stream.rank is None else f" of rank {stream.rank}"
    owner = process_name(stream.process, stream.pid) + rank
    return Chart("frames", f"{owner}: {stream_name(stream.stream)}", data, " ".join(notes) or None)


def rank_charts(members: list[Member], window: Selection, summary: Summary) -> list[Chart]:
    if not summary.ranks or not summary.devices:
        return []
    first_ns = min(device.start_ns for device in summary.devices)
    last_ns = max(first_ns + 1, *(device.start_ns + device.span_ns for device in summary.devices))
    cells = max(1, min(_CELLS_OF_A_RANK, _MOST_CELLS // len(summary.ranks)))
    activity = rank_activity(members, window, first_ns, last_ns, cells)
    data = {
        "ranks": activity.ranks,
        "edges": activity.edges_ns.tolist(),
        "percent": np.round(100 * activity.computing, 1).tolist(),
    }
    note = "A pale cell is time spent idle, copying or only communicating."
    return [Chart("ranks", "Share of the time in which each rank computes", data, note)]


def budget_charts(summary: Summary) -> list[Chart]:
    parts = [(one.part, one.ns) for one in summary.budget if one.ns > 0]
    return [Chart("budget", "", {"parts": parts, "total": sum(ns for _, ns in parts)})] if parts else []
