"""The figures of each stream of frames, and whether the GPU, the CPU or the display sets its pace."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.distribution import quantiles_of
from gpugauge.analysis.frames.results import FrameSummary, Limit
from gpugauge.analysis.frames.streams import Stream
from gpugauge.analysis.frames.stutters import Stutters, add_contenders, describe, find_stutters
from gpugauge.columns.arrays import Ints, Rows, take
from gpugauge.query.catalogue import Catalogue

_ASLEEP = 0.25  # a process that runs for less of a frame is not held back by its own CPU work
_FEWEST_FRAMES = 8
# Busy for this share of a frame, the GPU or the CPU has no time to spare.
_SATURATED = 0.85
# A GPU that sets the pace makes the program wait for this share of a frame, or lags that far behind it.
_HELD_BACK = 0.1


class FrameSeries(NamedTuple):
    """A stream's summary, and the frames behind it for a chart or a timeline."""

    summary: FrameSummary
    rows: Rows  # "id", "start", "end", and "gpu" busy time, which is -1 if unknown
    start_up: int  # how many of the first rows are start-up


def frame_series(streams: Sequence[Stream], catalogue: Catalogue) -> Iterator[FrameSeries]:
    """One for each stream of a chosen process that has a whole frame in the user's window."""
    processes, wanted = catalogue.processes.keys, catalogue.wanted_processes()
    judged = [(s, find_stutters(s, processes[s.process])) for s in streams if wanted[s.process]]
    if len(processes) > 1 and (stuttering := [found for _, found in judged if found]):
        add_contenders(stuttering, streams, catalogue)
    for stream, stutters in judged:
        if (chosen := stream.rows["chosen"]).any():
            rows = take({name: stream.rows[name] for name in ("id", "start", "end", "gpu")}, chosen)
            start_up = int(chosen[: stream.steps.steady.argmax()].sum()) if stream.steps else 0
            yield FrameSeries(_summary(stream, rows, stutters, catalogue), rows, start_up)


def _summary(stream: Stream, rows: Rows, stutters: Stutters | None, catalogue: Catalogue) -> FrameSummary:
    steady, process = stream.steady_rows(), catalogue.processes.keys[stream.process]
    steady = take(steady, steady["chosen"])
    time, time_ns = quantiles_of(rows["end"] - rows["start"]), steady["end"] - steady["start"]
    assert time
    displayed_ns = time_ns[:0] if stream.displayed_ns is None else stream.displayed_ns
    return FrameSummary(
        pid=process.pid,
        process=process.name,
        rank=process.rank,
        stream="frames" if stream.of_graphics else stream.name,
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
        stutters=describe(stutters, catalogue) if stutters else [],
        cpu_busy_ns=_median(steady, "cpu"),
        limit=None if stream.steps and not stream.of_graphics else _limit(steady),
        origin=stream.steps.origin if stream.steps else "marked",
        steady_count=len(time_ns) if stream.steps else None,
    )


def _rate(time_ns: Ints) -> float | None:
    return 1e9 * len(time_ns) / int(time_ns.sum()) if time_ns.any() else None


def _low_rate(time_ns: Ints) -> float | None:
    return _rate(np.sort(time_ns)[len(time_ns) * 99 // 100 :])


def _median(rows: Rows, name: str) -> int | None:
    """The median of a figure over the frames, or None unless most of them have it."""
    known = rows[name][rows[name] >= 0]
    return int(np.median(known)) if 2 * len(known) > len(rows[name]) else None


def _limit(rows: Rows) -> Limit | None:
    """What sets the pace of the median frame, or None where the figures cannot tell."""
    if len(rows["end"]) < _FEWEST_FRAMES or (time := float(np.median(rows["end"] - rows["start"]))) <= 0:
        return None
    gpu, cpu, wait = (
        None if (ns := _median(rows, name)) is None else ns / time for name in ("gpu", "cpu", "wait")
    )
    if gpu is not None and gpu >= _SATURATED:
        # A GPU that is fed all through the frame looks busy too, but then it keeps up.
        lag = np.median(np.maximum(rows.get("done", rows["end"]), rows["end"]) - rows["end"]) / time
        return "gpu" if "done" not in rows or wait is None or max(wait, lag) >= _HELD_BACK else "cpu"
    if gpu is None or cpu is None:
        return None
    if cpu >= _SATURATED:
        run_ns = _median(rows, "run")
        return "sleep" if run_ns is not None and run_ns < _ASLEEP * time else "cpu"
    if (_median(rows, "sync_interval") or 0) > 0 or cpu + gpu < _SATURATED:
        return "display"
    return "both"
