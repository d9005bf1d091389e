"""The table of a graphics program's counters."""

from gpugauge.analysis.frames.results import FrameCounter
from gpugauge.analysis.results import Summary
from gpugauge.model.units import quantity
from gpugauge.reports.document import Cell, Column, Table, number, text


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
