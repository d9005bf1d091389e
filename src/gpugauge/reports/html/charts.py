"""The data of the page's charts, which assets/charts/ draws. Times are in nanoseconds."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from gpugauge.analysis.distributed.ranks import rank_activity
from gpugauge.analysis.frames.times import FrameSeries
from gpugauge.analysis.results import Summary
from gpugauge.analysis.summary.flames import SMALLER, StackTime
from gpugauge.columns.arrays import take
from gpugauge.model.names import process_name
from gpugauge.model.stacks import Frame, StackTree
from gpugauge.model.tables import STEPS
from gpugauge.model.units import counted, duration
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.tracks import stream_name
from gpugauge.reports.document import Chart, SourceText
from gpugauge.reports.html.slices import frame_fields
from gpugauge.reports.row_names import frame_text, leaf_text
from gpugauge.reports.text import printable
from gpugauge.timeline.blocks import peaks

_MOST_STREAMS = 4
_FEWEST_FRAMES = 3
_MOST_POINTS = 4000
_MOST_CELLS = 200_000
_CELLS_OF_A_RANK = 160
MOST_FLAME_NODES = 30_000


def charted_streams(series: Sequence[FrameSeries]) -> list[FrameSeries]:
    """The few streams that get a chart: those that stutter, then those with most frames."""
    streams = [each for each in series if each.summary.time.count >= _FEWEST_FRAMES]
    return sorted(streams, key=lambda each: not each.summary.stutters)[:_MOST_STREAMS]


def frame_chart(series: FrameSeries) -> Chart:
    stream, frames, start_up = series
    time_ns, steps, notes = frames["end"] - frames["start"], stream.stream == STEPS, []
    # Beside a long start-up, the steady steps would look flat.
    if start_up < len(time_ns) and time_ns[:start_up].max(initial=0) > 2 * time_ns[start_up:].max():
        notes.append(
            f"Start-up is left out: {counted(start_up, 'step')}, of {duration(time_ns[:start_up].sum())}."
        )
        frames, time_ns = take(frames, slice(start_up, None)), time_ns[start_up:]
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


def flame_chart(stacks: Sequence[StackTime], source: SourceText | None) -> Chart:
    """A tree in which each node has its own time, without that of what it calls. The largest come first."""
    tree, gpu_ns, idle_ns = StackTree(), Counter[int](), Counter[int]()
    rest = [Frame(function=SMALLER)]
    for stack in stacks:
        has_room = len(tree) < MOST_FLAME_NODES
        node = tree.add([*stack.frames, Frame(function=leaf_text(stack))] if has_room else rest)
        gpu_ns[node] += stack.gpu_ns
        idle_ns[node] += stack.idle_ns
    nodes = range(len(tree))
    frames = [
        {"name": printable(frame_text(frame)), "library": frame.user is False, **frame_fields(frame, source)}
        for frame in tree.names
    ]
    data = {
        "frames": frames,
        "parents": tree.parents,
        "gpu": [gpu_ns[node] for node in nodes],
        "idle": [idle_ns[node] for node in nodes],
    }
    note = (
        "Callers are on top, and a click zooms in. Idle time is that of the steady steps, if there are any."
    )
    return Chart("flame", "", data, note)
