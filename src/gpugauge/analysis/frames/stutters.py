"""Which frames took far longer than those around them, and why: the CPU, other processes, or a slow pass."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpugauge.analysis.frames.loops import is_regular
from gpugauge.analysis.frames.results import Cause, Contender, Growth, Stutter
from gpugauge.analysis.frames.streams import Stream, edges_of
from gpugauge.columns.arrays import Bools, Floats, Ints, Rows, take
from gpugauge.columns.arrow import column, integers
from gpugauge.columns.codes import map_rows, rows_of_each
from gpugauge.query.catalogue import Catalogue, ProcessInfo
from gpugauge.query.scan import CHUNK_ROWS, Bundle, Scan, has_times
from gpugauge.timeline.intervals import IntervalSet

CAUSES: tuple[Cause, ...] = ("cpu", "gpu", "vsync", "unknown")
_FEWEST_FRAMES = 8
# A frame is judged against those around it, so that a change of scene is no stutter.
_NEIGHBOURS, _STRIDE = 32, 4
# A missed refresh doubles a frame's time; this leaves room for jitter.
_TIMES_THE_MEDIAN = 1.75
# 90 frames a second on a 144 Hz display take one refresh and two by turns. That is a cadence, not a stutter.
_TIMES_THE_UPPER_QUARTILE = 1.4
# One refresh at 240 Hz.
_LEAST_EXCESS_NS = 4_000_000
# With quartiles further apart than this, a program draws on demand and has no pace to miss.
_UNSTEADY = 3
# The compositors of Windows and macOS present only when something on the screen has changed.
_DRAWS_ON_DEMAND = ("dwm.exe", "windowserver")

# The ranges that can grow in a stutter, from the outermost to the most telling.
_KINDS = ("commands", "pass", "range")
_MOST_STUTTERS = 20
_FRAMES_AROUND = 8
# What holds something that grew has grown as much, give or take this. The innermost is named.
_ALIKE = 0.8
# Less of the GPU's extra time than this explains nothing.
_LEAST_SHARE = 0.25


@dataclass
class Stutters:
    """A stream's stutters. `rows` has their start, end, typical time, and figures with their typical ones."""

    stream: Stream
    rows: Rows
    contenders: dict[int, Ints] = field(default_factory=dict)  # each one's busy time in each stutter
    usual_contention: float = 0.0  # the share of all time in which other processes had the GPU

    @property
    def excess_ns(self) -> Ints:
        excess: Ints = self.rows["end"] - self.rows["start"] - self.rows["typical"]
        return excess

    def add_contender(self, process: int, busy_ns: Ints, share_of_all_time: float) -> None:
        if process != self.stream.process:
            self.contenders[process] = self.contenders.get(process, 0) + busy_ns
            self.usual_contention += share_of_all_time


def find_stutters(stream: Stream, process: ProcessInfo) -> Stutters | None:
    """The slow frames in the user's window. None if there are none, or if the stream has no usual pace."""
    rows = stream.steady_rows()
    time = rows["end"] - rows["start"]
    if len(time) < _FEWEST_FRAMES or (process.name or "").lower() in _DRAWS_ON_DEMAND:
        return None
    if stream.steps and stream.steps.loop and not stream.steps.loop.confirmed:
        return None  # its turns may be parts of a step, and then the time between steps is no stutter
    chunks = (
        np.arange(first, min(first + CHUNK_ROWS, len(time))) for first in range(0, len(time), CHUNK_ROWS)
    )
    slow = np.concatenate(
        [at[_is_slow(time, at) & rows["chosen"][at] & (rows["slowed"][at] < 1)] for at in chunks]
    )
    if stream.steps and stream.steps.origin != "marked":
        # Evaluation falls inside a step that was not marked. More work than usual is no stutter.
        slow = slow[is_regular(rows["work"][slow], int(np.median(rows["work"])))]
    if not len(slow):
        return None
    typical = {f"typical_{name}": _nearby(rows[name], slow, 0.5)[0] for name in ("gpu", "cpu", "wait")}
    return Stutters(stream, take(rows, slow) | typical | {"typical": _nearby(time, slow, 0.5)[0]})


def _is_slow(time: Ints, at: Ints) -> Bools:
    low, median, high = _nearby(time, at, 0.25, 0.5, 0.75)
    least = np.maximum(_TIMES_THE_MEDIAN * median, _TIMES_THE_UPPER_QUARTILE * high)
    slow: Bools = (time[at] >= np.maximum(least, median + _LEAST_EXCESS_NS)) & (high <= _UNSTEADY * low)
    return slow


def _nearby(values: Ints, at: Ints, *levels: float) -> Ints:
    """For each level, that quantile of the values around each of the places `at`."""
    windows = sliding_window_view(values, min(_NEIGHBOURS, len(values)))[::_STRIDE]
    nearest = np.clip((at - (_NEIGHBOURS - _STRIDE) // 2) // _STRIDE, 0, len(windows) - 1)
    used, places = np.unique(nearest, return_inverse=True)
    ranks = [round(level * (windows.shape[1] - 1)) for level in levels]
    quantiles: Ints = np.sort(windows[used], axis=1)[:, ranks].T[:, places]
    return quantiles


def _causes(stutters: Stutters) -> Ints:
    """For each stutter, an index into CAUSES."""
    rows, excess = stutters.rows, stutters.excess_ns
    time = rows["end"] - rows["start"]

    def growth(name: str) -> Floats:
        """By how much a figure grew, if that explains the stutter, and else 0."""
        grown = np.where(rows[f"typical_{name}"] < 0, 0, rows[name] - rows[f"typical_{name}"])
        # Under vsync, a little more than the frame's budget costs a whole refresh.
        overran = (rows[name] > rows["typical"]) & (grown >= excess / 20) & (rows["sync_interval"] != 0)
        return np.where((grown >= excess / 2) | (overran & (name != "wait")), grown, 0.0)

    gpu, cpu, wait = growth("gpu"), growth("cpu"), growth("wait")
    others = sum(stutters.contenders.values(), np.zeros_like(time))
    saturated = (others + np.maximum(rows["gpu"], 0) >= 0.9 * time) & (others >= excess / 2)
    crowded_out = saturated | (others - stutters.usual_contention * time >= excess / 2)
    verdicts: list[tuple[object, Cause]] = [
        # A host that waits for the GPU outside Present counts as busy, so the GPU's word weighs more.
        ((gpu > 0) & (gpu >= cpu / 2), "gpu"),
        (cpu > 0, "cpu"),
        (crowded_out, "gpu"),
        ((wait > 0) & (rows["sync_interval"] != 0), "vsync"),
        # The GPU had time to spare and nothing waited for the display, so the work came late.
        ((rows["gpu"] >= 0) & (rows["cpu"] < 0) & (wait == 0), "cpu"),
    ]
    return np.select(
        [np.asarray(when) for when, _ in verdicts],
        [CAUSES.index(cause) for _, cause in verdicts],
        CAUSES.index("unknown"),
    )


def describe(stutters: Stutters, catalogue: Catalogue) -> list[Stutter]:
    """The stutters as a summary lists them, the worst first."""
    rows, cause, processes = stutters.rows, _causes(stutters), catalogue.processes.keys
    grown = _growth(stutters, catalogue)

    def contenders(at: int) -> list[Contender]:
        found = [
            Contender(pid=processes[contender].pid, name=processes[contender].name, busy_ns=int(busy_ns[at]))
            for contender, busy_ns in stutters.contenders.items()
            if busy_ns[at]
        ]
        return sorted(found, key=lambda contender: (-contender.busy_ns, contender.pid or 0))

    return [
        Stutter(
            frame=int(rows["id"][at]),
            start_ns=int(rows["start"][at]),
            time_ns=int(rows["end"][at] - rows["start"][at]),
            typical_ns=int(rows["typical"][at]),
            gpu_busy_ns=int(rows["gpu"][at]) if rows["gpu"][at] >= 0 else None,
            cause=CAUSES[cause[at]],
            others=contenders(at),
            grew=grown.get(at),
        )
        for at in np.argsort(-stutters.excess_ns, kind="stable").tolist()
    ]


def add_contenders(found: Sequence[Stutters], streams: Sequence[Stream], catalogue: Catalogue) -> None:
    """Add each other process's busy time during each stutter: from its work, or else from its frames."""
    edges_ns = edges_of(catalogue.group, streams)
    span_ns = max(edges_ns) - min(edges_ns)
    if catalogue.work:
        _contenders_from_work(found, catalogue, span_ns)
        return
    for contender in (stream for stream in streams if len(stream.rows["end"])):
        spent_ns = np.cumsum(np.maximum(contender.rows["gpu"], 0))
        for stutters in found:
            before, after = (_spent(contender.rows, spent_ns, stutters.rows[at]) for at in ("start", "end"))
            during_ns = np.rint(after - before).astype(np.int64)
            stutters.add_contender(contender.process, during_ns, spent_ns[-1] / span_ns)


def _contenders_from_work(found: Sequence[Stutters], catalogue: Catalogue, span_ns: int) -> None:
    """Only work on the devices that the stream's process uses counts, or on all if it uses none."""

    def load(bundle: Bundle) -> Rows:
        rows = catalogue.read(bundle, "device", "pid")[1]
        return take(rows, has_times(rows))

    by_devices = defaultdict(list)
    for stutters in found:
        by_devices[tuple(sorted(catalogue.devices_of[stutters.stream.process]))].append(stutters)
    for whole in Scan(catalogue.work, load).chunks():
        for used, alike in by_devices.items():
            chunk = whole.where(np.isin(whole.rows["device"], used)) if used else whole
            start, end = chunk.times()
            for contender, own in rows_of_each(chunk.rows["process"]):
                busy = IntervalSet(start[own], end[own])
                for stutters in alike:
                    during_ns = busy.within(stutters.rows["start"], stutters.rows["end"])
                    stutters.add_contender(contender, during_ns, busy.length / span_ns)


def _spent(frames: Rows, by_the_end_ns: Ints, at: Ints) -> Floats:
    """The frames' GPU time before each moment. That of a frame is taken as spread evenly over it."""
    frame = np.searchsorted(frames["start"][1:], at, side="right")
    start, end = frames["start"][frame], frames["end"][frame]
    to_come = np.clip((end - at) / np.maximum(end - start, 1), 0, 1)
    spent: Floats = by_the_end_ns[frame] - to_come * np.maximum(frames["gpu"][frame], 0)
    return spent


def _growth(stutters: Stutters, catalogue: Catalogue) -> dict[int, Growth]:
    """The pass or label that grew in each of the worst stutters of the GPU, by their place in `rows`."""
    frames, slow = stutters.stream.rows, stutters.rows
    if "done" not in frames or not any(member.source.kind == "recording" for member in catalogue.group):
        return {}
    order = np.argsort(-stutters.excess_ns, kind="stable")
    worst = order[_causes(stutters)[order] == CAUSES.index("gpu")][:_MOST_STUTTERS].tolist()
    places = [int(np.flatnonzero(frames["id"] == slow["id"][at])[0]) for at in worst]
    around = [slice(max(place - _FRAMES_AROUND, 0), place + _FRAMES_AROUND + 1) for place in places]
    spans = [(int(frames["start"][near].min()), int(frames["done"][near].max())) for near in around]
    wanted = [number for near in around for number in frames["id"][near].tolist()]
    times = _range_times(catalogue, stutters.stream.process, wanted, spans)
    found = {}
    for at, near in zip(worst, around, strict=True):
        own, extra_ns = int(slow["id"][at]), slow["gpu"][at] - slow["typical_gpu"][at]
        others = [times[number] for number in frames["id"][near].tolist() if number != own]
        usual = {key: int(median(other[key] for other in others)) for key in times[own]}
        grown = {key: time_ns - usual[key] for key, time_ns in times[own].items()}
        if (most_ns := max(grown.values(), default=0)) >= max(1, _LEAST_SHARE * extra_ns):
            alike = [key for key in grown if grown[key] >= _ALIKE * most_ns]
            key = min(alike, key=lambda key: (-_KINDS.index(key[0]), times[own][key], -len(key[1])))
            found[at] = Growth(kind=key[0], name=key[1], time_ns=times[own][key], typical_ns=usual[key])
    return found


def _range_times(
    catalogue: Catalogue, process: int, frames: list[int], spans: list[tuple[int, int]]
) -> defaultdict[int, Counter[tuple[str, str]]]:
    """The time of the ranges in these frames, which lie in `spans`: by frame, and then by kind and name."""
    times: defaultdict[int, Counter[tuple[str, str]]] = defaultdict(Counter)
    for bundle in catalogue.work:
        if any(bundle.first_ns <= last and first <= bundle.last_ns for first, last in spans):
            work, rows = catalogue.read(bundle, "pid", "frame", "kind", "name", "scope")
            chosen = has_times(rows) & (rows["process"] == process) & np.isin(integers(work["frame"]), frames)
            chosen &= map_rows(_KINDS.__contains__, work["kind"]) == 1
            for row in work.filter(column(chosen)).to_pylist():
                if name := row["scope"] if row["kind"] == "range" else row["name"]:
                    times[row["frame"]][row["kind"], name] += row["end_ns"] - row["start_ns"]
    return times
