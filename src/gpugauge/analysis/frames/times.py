"""The figures of one stream of frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpugauge.analysis.distribution import quantiles_of
from gpugauge.analysis.frames.results import FrameSummary, Limit
from gpugauge.analysis.frames.streams import Frames, Stream
from gpugauge.analysis.frames.stutters import Stutters, describe
from gpugauge.columns.arrays import Ints, Rows, take
from gpugauge.query.catalogue import Catalogue, ProcessInfo
from gpugauge.query.groups import Group
from gpugauge.query.selection import Selection

_FEWEST_FRAMES = 8
# Busy for this share of a frame, the GPU or the CPU has no time to spare.
_SATURATED = 0.85
# A GPU that sets the pace makes the program wait for this share of a frame, or lags that far behind it.
_HELD_BACK = 0.1


def frame_summary(
    stream: Stream, stutters: Stutters | None, processes: Sequence[ProcessInfo]
) -> FrameSummary | None:
    """None if no frame in the user's window has both its times."""
    rows = take({name: stream.rows[name] for name in ("start", "end", "gpu")}, stream.rows["chosen"])
    if (time := quantiles_of(rows["end"] - rows["start"])) is None:
        return None
    paced = stream.paced()
    chosen = take(paced, paced["chosen"])
    time_ns = chosen["end"] - chosen["start"]
    process = processes[stream.process]
    displayed_ns = time_ns[:0] if stream.displayed_ns is None else stream.displayed_ns
    return FrameSummary(
        pid=process.pid,
        process=process.name,
        rank=process.rank,
        stream=stream.title,
        count=stream.count,
        time=time,
        fps=_rate(time_ns),
        low_1_percent_fps=_low_rate(time_ns),
        displayed_count=len(displayed_ns) or None,
        displayed_fps=_rate(np.diff(displayed_ns)),
        displayed_low_1_percent_fps=_low_rate(np.diff(displayed_ns)),
        gpu_busy=quantiles_of(rows["gpu"][rows["gpu"] >= 0]),
        dropped=stream.dropped,
        stutter_count=len(stutters.excess_ns) if stutters else 0,
        stutter_ns=int(stutters.excess_ns.sum()) if stutters else 0,
        stutters=describe(stutters, processes) if stutters else [],
        cpu_busy_ns=median_of(chosen, "cpu"),
        limit=None if stream.steps and not stream.of_graphics else limit_of(chosen),
        origin=stream.steps.origin if stream.steps else "marked",
        steady_count=len(time_ns) if stream.steps else None,
    )


def _rate(time_ns: Ints) -> float | None:
    return 1e9 * len(time_ns) / int(time_ns.sum()) if time_ns.any() else None


def _low_rate(time_ns: Ints) -> float | None:
    return _rate(np.sort(time_ns)[len(time_ns) * 99 // 100 :])


def frame_series(
    groups: Sequence[Group], selection: Selection, wanted: Sequence[FrameSummary]
) -> Iterator[tuple[FrameSummary, Rows]]:
    """The frames behind each of these summaries, with "start", "end" and "gpu", which is -1 if unknown."""
    keys = [(one.rank, one.pid, one.stream, one.count) for one in wanted]
    found: dict[int, Rows] = {}
    for group in groups:
        ranks = {key[0] for at, key in enumerate(keys) if at not in found}
        if not any(member.source.rank in ranks for member in group):
            continue
        catalogue = Catalogue(group, selection)
        for stream in Frames(group, catalogue).streams():
            process = catalogue.processes.keys[stream.process]
            key = process.rank, process.pid, stream.title, stream.count
            for at in [at for at, own in enumerate(keys) if own == key and at not in found][:1]:
                found[at] = take(stream.rows, stream.rows["chosen"])
    return ((wanted[at], found[at]) for at in sorted(found))


def median_of(rows: Rows, name: str) -> int | None:
    """The median of a figure over the frames, or None unless most of them have it."""
    known = rows[name][rows[name] >= 0]
    return int(np.median(known)) if 2 * len(known) > len(rows[name]) else None


def limit_of(rows: Rows) -> Limit | None:
    """Judges the median frame. None where the figures cannot tell."""
    if len(rows["end"]) < _FEWEST_FRAMES or (time := float(np.median(rows["end"] - rows["start"]))) <= 0:
        return None
    gpu, cpu, wait = (
        None if (ns := median_of(rows, name)) is None else ns / time for name in ("gpu", "cpu", "wait")
    )
    if gpu is not None and gpu >= _SATURATED:
        # A GPU that is fed all through the frame looks busy too, but then it keeps up.
        lag = np.median(np.maximum(rows.get("done", rows["end"]), rows["end"]) - rows["end"]) / time
        return "gpu" if "done" not in rows or wait is None or max(wait, lag) >= _HELD_BACK else "cpu"
    if gpu is None or cpu is None:
        return None
    if cpu >= _SATURATED:
        return "cpu"
    if (median_of(rows, "sync_interval") or 0) > 0 or cpu + gpu < _SATURATED:
        return "display"
    return "both"
