"""The figures of one stream of frames."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpugauge.analysis.distribution import quantiles_of
from gpugauge.analysis.frames.limits import limit_of, median_of
from gpugauge.analysis.frames.streams import Frames, Stream
from gpugauge.analysis.frames.stutters import Stutters, describe
from gpugauge.analysis.results import FrameSummary
from gpugauge.columns.arrays import Ints, Rows, take
from gpugauge.query.catalogue import Catalogue, ProcessInfo
from gpugauge.query.groups import Group
from gpugauge.query.selection import Selection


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
        catalogue = Catalogue(selection)
        for stream in Frames(group, catalogue).streams():
            process = catalogue.processes.keys[stream.process]
            key = process.rank, process.pid, stream.title, stream.count
            for at in [at for at, own in enumerate(keys) if own == key and at not in found][:1]:
                found[at] = take(stream.rows, stream.rows["chosen"])
    return ((wanted[at], found[at]) for at in sorted(found))
