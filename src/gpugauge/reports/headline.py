"""What a summary is of, in a few words."""

from gpugauge.analysis.results import Summary
from gpugauge.model.tables import STEPS
from gpugauge.model.units import counted, duration


def contents(summary: Summary) -> list[str]:
    steps = [stream.count for stream in summary.frames if stream.stream == STEPS]
    frames = sum(process.frames or 0 for process in summary.processes) - sum(steps)
    work = f"{counted(summary.work_count, 'piece')} of work on {counted(len(summary.devices), 'device')}"
    held = [
        summary.work_count and work,
        summary.ranks and counted(len(summary.ranks), "rank"),
        summary.missing_ranks and not summary.ranks and f"1 of {len(summary.missing_ranks) + 1:,} ranks",
        frames and counted(frames, "frame"),
        # Ranks take each step together.
        steps and counted(max(steps) if summary.ranks else sum(steps), "step"),
        summary.measurements and counted(len(summary.measurements), "measurement"),
    ]
    chosen = [
        summary.process and f"of process {summary.process}",
        summary.from_ns is not None and f"from {duration(summary.from_ns)}",
        summary.to_ns is not None and f"to {duration(summary.to_ns)}",
    ]
    only = " ".join(choice for choice in chosen if isinstance(choice, str))
    return [str(fact) for fact in (*held, only and f"only {only}") if fact]


def facts(summary: Summary) -> list[str]:
    """The same with the devices and their load, for a page, on which no table follows at once."""
    names = [one.name for one in summary.devices] + [one.device for one in summary.measurements]
    listed = [*list(dict.fromkeys(filter(None, names)))[:3], *contents(summary)]
    if len(summary.devices) == 1 and (busy := (device := summary.devices[0]).busy_share) is not None:
        bound = "at most " * device.busy_is_upper_bound
        return [*listed, f"busy for {bound}{busy:.1%} of {duration(device.window_ns)}"]
    return [*listed, duration(max(d.span_ns for d in summary.devices))] if summary.devices else listed
