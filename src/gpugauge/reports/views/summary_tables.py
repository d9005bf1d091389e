"""The tables of a summary."""

from collections import Counter
from itertools import accumulate

from gpugauge.analysis.frames.results import FrameCounter, Stutter
from gpugauge.analysis.results import DeviceSummary, ScopeSummary, Summary
from gpugauge.model.measurement import listed_params
from gpugauge.model.names import process_name
from gpugauge.model.tables import STEPS
from gpugauge.model.units import duration, quantity
from gpugauge.reports.document import MOST_BRIEF_ROWS, Cell, Column, Place, Table, number, share, text, time
from gpugauge.reports.text import clipped
from gpugauge.reports.views.measurement import conditions_text, time_text

_FEW_RANKS = 10
_NEARLY_ALL = 0.99
_MOST_IN_TREE = 10_000
_CAUSES = {"cpu": "CPU", "gpu": "GPU", "vsync": "vsync", "unknown": "unknown"}


def kernels(summary: Summary) -> Table:
    # One name may be of two kinds, as a label around commands and as a range within them.
    names = [work.short_name for work in summary.work[:MOST_BRIEF_ROWS]]
    columns = [
        Column("Work", lambda w: text(w.short_name, w.name and clipped(w.name))),
        Column("Kind", lambda w: text(w.kind), minor=len(set(names)) == len(names)),
        Column("Count", lambda w: number(w.count)),
        Column("Total", lambda w: time(w.total_ns)),
        Column("Share", lambda w: share(w.share)),
        Column("Mean", lambda w: time(w.mean_ns), minor=True),
        Column("Min", lambda w: time(w.min_ns), minor=True),
        Column("Median", lambda w: time(w.median_ns)),
        Column("p95", lambda w: time(w.p95_ns), minor=True),
        Column("p99", lambda w: time(w.p99_ns)),
        Column("Max", lambda w: time(w.max_ns), minor=True),
    ]
    return Table("Kernels and other work", summary.work, columns, link=lambda w: Place(work=w.name))


def devices(summary: Summary) -> Table:
    talks = any(device.comm_ns for device in summary.devices)
    copies = any(device.copy_ns for device in summary.devices)
    # Share and idle time are of the window, so it is shown where the span would not explain them.
    judged = [device for device in summary.devices if device.idle_ns is not None]
    differs = any(abs(d.window_ns - d.span_ns) > d.span_ns / 100 for d in judged)
    columns = [
        Column("Device", lambda d: text(f"{d.label}: {d.name}" if d.name else d.label)),
        Column("Work", lambda d: number(d.work_count)),
        Column("Span", lambda d: time(d.span_ns)),
        Column("Busy", _busy),
        Column("Window", lambda d: time(d.window_ns if differs else None)),
        Column("Share", lambda d: share(d.busy_share)),
        Column("Idle", lambda d: time(d.idle_ns)),
        Column("Copies", lambda d: time(d.copy_ns if copies else None), minor=True),
        Column("Comm", lambda d: time(d.comm_ns if talks else None)),
        Column("Overlap", lambda d: time(d.overlap_ns if talks else None)),
    ]
    # Where each of many ranks has one process and one device, the table of ranks says it all.
    by_rank = len(summary.devices) == len(summary.processes) == len(summary.ranks) > _FEW_RANKS
    return Table("Devices", summary.devices, columns, minor=by_rank)


def _busy(device: DeviceSummary) -> Cell:
    return Cell("≤ " * device.busy_is_upper_bound + duration(device.busy_ns), device.busy_ns)


def queues(summary: Summary) -> Table:
    columns = [
        Column("Queue", lambda q: text(q.name)),
        Column("On", lambda q: text(q.device)),
        Column("Work", lambda q: number(q.work_count)),
        Column("Busy", lambda q: time(q.busy_ns)),
        Column("Share", lambda q: share(q.busy_share)),
        Column("Latency", lambda q: time(q.latency and q.latency.median_ns)),
        Column("p99 latency", lambda q: time(q.latency and q.latency.p99_ns), minor=True),
        Column("Depth", lambda q: number(q.mean_depth, 1)),
        Column("Deepest", lambda q: number(q.max_depth)),
    ]
    busiest = sorted(summary.queues, key=lambda queue: -queue.busy_ns)
    return Table("Queues", busiest, columns, link=lambda q: Place(queue=q.name))


def processes(summary: Summary) -> Table:
    columns = [
        Column("Process", lambda p: text(process_name(p.name, p.pid))),
        Column("Rank", lambda p: number(p.rank)),
        Column("Work", lambda p: number(p.work_count if summary.work_count else None)),
        Column("Busy", lambda p: time(p.busy_ns)),
        Column("Share", lambda p: share(p.busy_share)),
        Column(frame_noun(summary).title() + "s", lambda p: number(p.frames)),
    ]
    alone = len(summary.processes) <= max(1, len(summary.ranks))
    return Table(
        "Processes",
        summary.processes if summary.work_count or not alone else [],
        columns,
        link=lambda p: Place(pid=p.pid, rank=p.rank),
        minor=alone,
    )


def scopes(summary: Summary) -> Table:
    columns = [
        Column("Scope", lambda s: text(clipped(s.path))),
        Column("Calls", lambda s: number(s.calls)),
        Column("Work", lambda s: number(s.work_count)),
        Column("GPU busy", lambda s: time(s.busy_ns)),
        Column("On host", lambda s: time(s.host_ns)),
        Column("GPU idle", lambda s: time(s.idle_ns)),
    ]
    # A scope that launches nothing matters too if the GPU idles in it.
    ordered = sorted(_without_wrappers(summary.scopes), key=_weight_ns, reverse=True)
    place: dict[tuple[str, ...], int] = {}  # of each path's heaviest row, its own or one inside it
    for at, scope in enumerate(ordered[:_MOST_IN_TREE]):
        for levels in accumulate(zip(scope.levels)):
            place.setdefault(levels, at)

    def in_tree(scope: ScopeSummary) -> list[int]:
        return [place.get(levels, len(ordered)) for levels in accumulate(zip(scope.levels))]

    return Table("Scopes", ordered, columns, order=in_tree, link=lambda s: Place(scope=s.path))


def _without_wrappers(listed: list[ScopeSummary]) -> list[ScopeSummary]:
    """Leaves out a scope whose time is all in one scope inside it. The inner one's path names both."""
    inner: dict[tuple[str, ...], int] = {}
    for scope in listed:
        if outer := scope.levels[:-1]:
            inner[outer] = max(inner.get(outer, 0), _weight_ns(scope))
    if not inner:
        return listed
    return [scope for scope in listed if inner.get(scope.levels, -1) < _NEARLY_ALL * _weight_ns(scope)]


def _weight_ns(scope: ScopeSummary) -> int:
    return scope.busy_ns + (scope.idle_ns or 0)


def frame_noun(summary: Summary) -> str:
    return "step" if {stream.stream for stream in summary.frames} == {STEPS} else "frame"


def frames(summary: Summary) -> Table:
    several = max(Counter((f.rank, f.pid) for f in summary.frames).values(), default=0) > 1
    drops = any(stream.dropped for stream in summary.frames)
    columns = [
        Column(f"{frame_noun(summary).title()}s of", lambda f: text(_owner(f.process, f.pid, f.rank))),
        Column("Stream", lambda f: text(None if f.stream == STEPS else f.stream), minor=not several),
        Column("Count", lambda f: number(f.count)),
        Column("Median", lambda f: time(f.time.median_ns)),
        Column("p99", lambda f: time(f.time.p99_ns), minor=True),
        Column("Max", lambda f: time(f.time.max_ns), minor=True),
        Column("GPU busy", lambda f: time(f.gpu_busy and f.gpu_busy.median_ns)),
        Column("Per s", lambda f: number(f.fps, 1)),
        Column("1% low", lambda f: number(f.low_1_percent_fps, 1)),
        Column(
            "Shown per s",
            lambda f: number(f.displayed_fps, 1),
            help="The rate of frames on the screen: with generated ones, and without dropped ones.",
        ),
        Column("Dropped", lambda f: number(f.dropped if drops else None)),
        Column("Stutters", lambda f: number(f.stutter_count)),
    ]
    return Table(f"{frame_noun(summary).title()} times", summary.frames, columns)


def stutters(summary: Summary) -> Table:
    found = [(stutter, stream) for stream in summary.frames for stutter in stream.stutters]
    found.sort(key=lambda pair: pair[0].typical_ns - pair[0].time_ns)
    columns = [
        Column("Stutter of", lambda pair: text(_owner(pair[1].process, pair[1].pid, pair[1].rank))),
        Column("At", lambda pair: time(pair[0].start_ns)),
        Column("Took", lambda pair: time(pair[0].time_ns)),
        Column("Usual", lambda pair: time(pair[0].typical_ns)),
        Column("GPU busy", lambda pair: time(pair[0].gpu_busy_ns), minor=True),
        Column("Cause", lambda pair: text(_CAUSES[pair[0].cause])),
        Column(
            "Grew",
            lambda pair: text(pair[0].grew and pair[0].grew.name),
            help="The pass or label that took longer.",
        ),
        Column("Others on the GPU", lambda pair: text(_contenders(pair[0]))),
    ]
    return Table("Stutters", found, columns, link=lambda pair: _place_of(pair[0]))


def _place_of(stutter: Stutter) -> Place:
    return Place(start_ns=stutter.start_ns, end_ns=stutter.start_ns + stutter.time_ns)


def _owner(name: str | None, pid: int | None, rank: int | None) -> str:
    return process_name(name, pid) if rank is None else f"rank {rank}"


def _contenders(stutter: Stutter) -> str | None:
    named = (f"{process_name(r.name, r.pid)}: {duration(r.busy_ns)}" for r in stutter.others[:3])
    return ", ".join(named) or None


def ranks(summary: Summary) -> Table:
    """The table of ranks. Those that keep the others waiting come first."""
    talks = any(rank.comm_ns for rank in summary.ranks)
    columns = [
        Column("Rank", lambda r: _rank(r.rank, summary.straggler)),
        Column("Host", lambda r: text(r.host), help="The machine that it ran on."),
        Column("Work", lambda r: number(r.work_count)),
        Column("Span", lambda r: time(r.span_ns)),
        Column("Busy", lambda r: time(r.busy_ns)),
        Column("Comm", lambda r: time(r.comm_ns if talks else None)),
        Column("Overlap", lambda r: time(r.overlap_ns if talks else None), minor=True),
        Column("Came last", lambda r: number(r.arrived_last)),
        Column("Others waited", lambda r: time(r.kept_waiting_ns)),
    ]
    ordered = sorted(summary.ranks, key=lambda rank: -(rank.kept_waiting_ns or 0))
    return Table("Ranks", ordered, columns, link=lambda r: Place(rank=r.rank))


def _rank(rank: int, straggler: int | None) -> Cell:
    return Cell(f"{rank} (straggler)", rank, tone="bad") if rank == straggler else Cell(str(rank), rank)


def measurements(summary: Summary) -> Table:
    longest = max((one.time.value for one in summary.measurements), default=0) or 1
    columns = [
        Column("Measurement", lambda m: text(m.name)),
        Column("Params", lambda m: text(listed_params(m.params) or None)),
        Column("Time", lambda m: Cell(time_text(m.time), m.time.value, bar=m.time.value / longest)),
        Column("Span", lambda m: time(m.span.value), minor=True),
        Column("Host", lambda m: time(m.host.value), minor=True),
        Column("Converged", lambda m: Cell("yes") if m.converged else Cell("no", tone="warn")),
        Column("Device", lambda m: text(m.device)),
        Column("Conditions", lambda m: text(conditions_text(m.conditions))),
    ]
    return Table("Measurements", summary.measurements, columns, whole=True)


def frame_counters(summary: Summary) -> Table:
    """Whole frames come first, and last of all the labels and passes in which a counter stayed at 0."""
    counters = sorted(
        summary.frame_counters, key=lambda one: (bool(one.scope or one.render_pass), not one.value)
    )
    several = len({one.device for one in counters}) > 1
    columns = [
        Column("Counter", lambda one: text(one.counter), help="Its name, as `gpugauge counters` lists it."),
        Column(
            "Of",
            lambda one: text(one.scope or one.render_pass or f"a whole {one.per}"),
            help="The label or pass.",
        ),
        Column("On", lambda one: text(one.device if several else None)),
        Column("Mean", lambda one: Cell(quantity(one.value), one.value), help="In one frame or submission."),
        Column("Interval", _interval, help="The half-width of the 95% interval."),
        Column("Unit", lambda one: text(one.unit), help="What it counts."),
        Column("Read", lambda one: number(one.count), help="In how many frames. Counters may take turns."),
    ]
    return Table("Counters over frames", counters, columns)


def _interval(one: FrameCounter) -> Cell:
    if one.high is None:
        return text(None)
    share = (one.high - one.value) / abs(one.value) if one.value else 0.0
    return Cell(f"± {share:.1%}", share)
