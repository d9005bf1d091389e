"""The tables of a summary, for the terminal, the page and notebooks alike."""

from collections import Counter
from collections.abc import Sequence

from gpugauge.analysis.results import DeviceSummary, ScopeSummary, Stutter, Summary
from gpugauge.model.names import process_name
from gpugauge.model.tables import STEPS
from gpugauge.model.units import duration
from gpugauge.reports.tables import MOST_ROWS, Cell, Minor, Table, number, share, table, text, time
from gpugauge.reports.text import clipped

_MOST_MINOR_ROWS = 500
_CAUSES = {"cpu": "CPU", "gpu": "GPU", "vsync": "vsync", "unknown": "unknown"}


def kernels(summary: Summary, most: int = MOST_ROWS) -> Table | None:
    columns = {
        "Work": lambda w: text(w.short_name, w.name and clipped(w.name)),
        Minor("Kind"): lambda w: text(w.kind),
        "Count": lambda w: number(w.count),
        "Total": lambda w: time(w.total_ns),
        "Share": lambda w: share(w.share),
        Minor("Mean"): lambda w: time(w.mean_ns),
        Minor("Min"): lambda w: time(w.min_ns),
        "Median": lambda w: time(w.median_ns),
        Minor("p95"): lambda w: time(w.p95_ns),
        "p99": lambda w: time(w.p99_ns),
        Minor("Max"): lambda w: time(w.max_ns),
    }
    return table(summary.work, columns, most)


def devices(summary: Summary, most: int = MOST_ROWS) -> Table | None:
    talks = any(device.comm_ns for device in summary.devices)
    copies = any(device.copy_ns for device in summary.devices)
    # Share and idle time are of the window, so it is shown where the span would not explain them.
    differs = any(abs(d.window_ns - d.span_ns) > d.span_ns / 100 for d in summary.devices)
    columns = {
        "Device": lambda d: text(f"{d.label}: {d.name}" if d.name else d.label),
        "Work": lambda d: number(d.work_count),
        "Span": lambda d: time(d.span_ns),
        "Busy": _busy,
        "Window": lambda d: time(d.window_ns if differs else None),
        "Share": lambda d: share(d.busy_share),
        "Idle": lambda d: time(d.idle_ns),
        Minor("Copies"): lambda d: time(d.copy_ns if copies else None),
        "Comm": lambda d: time(d.comm_ns if talks else None),
        "Overlap": lambda d: time(d.overlap_ns if talks else None),
    }
    return table(summary.devices, columns, most)


def _busy(device: DeviceSummary) -> Cell:
    return Cell("≤ " * device.busy_is_upper_bound + duration(device.busy_ns), device.busy_ns)


def queues(summary: Summary, most: int = _MOST_MINOR_ROWS) -> Table | None:
    columns = {
        "Queue": lambda q: text(q.name),
        "On": lambda q: text(q.device),
        "Work": lambda q: number(q.work_count),
        "Busy": lambda q: time(q.busy_ns),
        "Share": lambda q: share(q.busy_share),
        "Latency": lambda q: time(q.latency and q.latency.median_ns),
        Minor("p99 latency"): lambda q: time(q.latency and q.latency.p99_ns),
        "Depth": lambda q: number(q.mean_depth, 1),
        "Deepest": lambda q: number(q.max_depth),
    }
    return table(sorted(summary.queues, key=lambda queue: -queue.busy_ns), columns, most)


def processes(summary: Summary, most: int = _MOST_MINOR_ROWS) -> Table | None:
    columns = {
        "Process": lambda p: text(process_name(p.name, p.pid)),
        "Rank": lambda p: number(p.rank),
        "Work": lambda p: number(p.work_count if summary.work_count else None),
        "Busy": lambda p: time(p.busy_ns),
        "Share": lambda p: share(p.busy_share),
        frame_noun(summary).title() + "s": lambda p: number(p.frames),
    }
    return table(summary.processes, columns, most)


def scopes(summary: Summary, most: int = _MOST_MINOR_ROWS, shown: int = 10) -> Table | None:
    columns = {
        "Scope": lambda s: text(clipped(s.path)),
        "Calls": lambda s: number(s.calls),
        "Work": lambda s: number(s.work_count),
        "GPU busy": lambda s: time(s.busy_ns),
        "On host": lambda s: time(s.host_ns),
        "GPU idle": lambda s: time(s.idle_ns),
    }
    return table(_busiest_first(summary.scopes, shown), columns, most)


def _busiest_first(listed: Sequence[ScopeSummary], most: int) -> list[ScopeSummary]:
    """A scope that launches nothing matters too if the GPU idles in it. Those shown are in tree order."""
    ordered = sorted(listed, key=lambda scope: -scope.busy_ns - (scope.idle_ns or 0))
    place = {scope.path: at for at, scope in enumerate(ordered)}

    def in_tree(scope: ScopeSummary) -> list[int]:
        levels = scope.path.split("/")
        return [place.get("/".join(levels[: depth + 1]), -1) for depth in range(len(levels))]

    return sorted(ordered[:most], key=in_tree) + ordered[most:]


def frame_noun(summary: Summary) -> str:
    return "step" if {stream.stream for stream in summary.frames} == {STEPS} else "frame"


def frames(summary: Summary, most: int = _MOST_MINOR_ROWS) -> Table | None:
    several = max(Counter((f.rank, f.pid) for f in summary.frames).values(), default=0) > 1
    drops = any(stream.dropped for stream in summary.frames)
    columns = {
        f"{frame_noun(summary).title()}s of": lambda f: text(_owner(f.process, f.pid, f.rank)),
        "Stream" if several else Minor("Stream"): lambda f: text(None if f.stream == STEPS else f.stream),
        "Count": lambda f: number(f.count),
        "Median": lambda f: time(f.time.median_ns),
        Minor("p99"): lambda f: time(f.time.p99_ns),
        Minor("Max"): lambda f: time(f.time.max_ns),
        "GPU busy": lambda f: time(f.gpu_busy and f.gpu_busy.median_ns),
        "Per s": lambda f: number(f.fps, 1),
        "1% low": lambda f: number(f.low_1_percent_fps, 1),
        "Dropped": lambda f: number(f.dropped if drops else None),
        "Stutters": lambda f: number(f.stutter_count),
    }
    return table(summary.frames, columns, most)


def stutters(summary: Summary, most: int = _MOST_MINOR_ROWS) -> Table | None:
    found = [(stutter, stream) for stream in summary.frames for stutter in stream.stutters]
    found.sort(key=lambda pair: pair[0].typical_ns - pair[0].time_ns)
    columns = {
        "Stutter of": lambda pair: text(_owner(pair[1].process, pair[1].pid, pair[1].rank)),
        "At": lambda pair: time(pair[0].start_ns),
        "Took": lambda pair: time(pair[0].time_ns),
        "Usual": lambda pair: time(pair[0].typical_ns),
        Minor("GPU busy"): lambda pair: time(pair[0].gpu_busy_ns),
        "Cause": lambda pair: text(_CAUSES[pair[0].cause]),
        "Others on the GPU": lambda pair: text(_rivals(pair[0])),
    }
    return table(found, columns, most)


def _owner(name: str | None, pid: int | None, rank: int | None) -> str:
    return process_name(name, pid) if rank is None else f"rank {rank}"


def _rivals(stutter: Stutter) -> str | None:
    named = (f"{process_name(r.name, r.pid)}: {duration(r.busy_ns)}" for r in stutter.others[:3])
    return ", ".join(named) or None


def ranks(summary: Summary, most: int = MOST_ROWS) -> Table | None:
    """Those that keep the others waiting come first."""
    talks = any(rank.comm_ns for rank in summary.ranks)
    columns = {
        "Rank": lambda r: (
            Cell(f"{r.rank} (straggler)", r.rank, tone="bad")
            if r.rank == summary.straggler
            else Cell(str(r.rank), r.rank)
        ),
        "Host": lambda r: text(r.host),
        "Work": lambda r: number(r.work_count),
        "Span": lambda r: time(r.span_ns),
        "Busy": lambda r: time(r.busy_ns),
        "Comm": lambda r: time(r.comm_ns if talks else None),
        Minor("Overlap"): lambda r: time(r.overlap_ns if talks else None),
        "Came last": lambda r: number(r.arrived_last),
        "Others waited": lambda r: time(r.kept_waiting_ns),
    }
    return table(sorted(summary.ranks, key=lambda rank: -(rank.kept_waiting_ns or 0)), columns, most)
