"""One measurement: its time, conditions, scopes, dispatches and counters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpugauge.analysis.kernels.groups import kernel_groups
from gpugauge.analysis.measurement_notes import measurement_notes
from gpugauge.model.counters import Counter
from gpugauge.model.measurement import Conditions, Dispatch, Estimate, Figures, title_text
from gpugauge.model.names import distinct_short_names, short_name
from gpugauge.model.source import Device
from gpugauge.model.units import counted, duration, quantity
from gpugauge.reports.document import (
    MOST_BRIEF_ROWS,
    Block,
    Cell,
    Chart,
    Column,
    Document,
    Facts,
    Paragraph,
    Place,
    Table,
    number,
    share,
    text,
    time,
)
from gpugauge.reports.text import clipped
from gpugauge.reports.views.counters import counter_blocks
from gpugauge.reports.views.kernels import kernel_blocks, shorter_ones


def measurement_document(
    figures: Figures,
    device: Device | None,
    described: Mapping[str, Counter] | None = None,
    charts: Sequence[Chart] = (),
) -> Document:
    """`described` gives the counters' units and descriptions, by name."""
    blocks: list[Block] = [
        _facts(figures),
        Paragraph(f"  {setting_text(device, figures.conditions)}", "faint"),
        *(Paragraph(note, "note") for note in measurement_notes(figures)),
        *kernel_blocks(figures),
        *charts,
        _scopes(figures),
        *_dispatch_tables(figures),
    ]
    shown = figures.dispatches if len(figures.dispatches) <= MOST_BRIEF_ROWS else ()
    times = [*(scope.time for scope in figures.scopes.values()), *(one.time for one in shown)]
    if not all(estimate.converged for estimate in times):
        blocks.append(Paragraph("* not converged", "faint"))
    return Document(
        title_text(figures),
        [*blocks, *counter_blocks(figures, described or {})],
        lead=[time_text(figures.time)],
        badge=_badge(figures),
    )


def _badge(figures: Figures) -> Cell:
    badge = convergence(figures.time, figures.time.converged)
    return (
        replace(badge, text=f"time {badge.text}")
        if figures.time.converged and not figures.converged
        else badge
    )


def interval_text(found: Estimate) -> str:
    """The half-width as a share of the value, as in "± 0.4%"."""
    if not math.isfinite(found.half_width):
        return "± ?"
    share = found.half_width / abs(found.value) if found.value else 0.0
    return f"± {share:.2%}" if share < 0.001 else f"± {share:.1%}"


def time_text(found: Estimate) -> str:
    return f"{duration(found.value)} {interval_text(found)}"


def conditions_text(conditions: Conditions) -> str:
    words = [
        f"{conditions.cache} cache",
        conditions.regime,
        conditions.clock_mhz and f"{conditions.clock_mhz:.0f} MHz",
        conditions.throttle and f"throttled by {conditions.throttle}",
        "busy time" if conditions.basis == "busy" else "time between timestamps",
        conditions.repeats > 1 and f"{conditions.repeats} repeats",
        not conditions.copies and "without copies",
        conditions.kernels and f"only {conditions.kernels}",
    ]
    return ", ".join(word for word in words if isinstance(word, str) and word)


def setting_text(device: Device | None, conditions: Conditions) -> str:
    """The device and the conditions, as in "on NVIDIA H100; cold cache, burst"."""
    if device is None or device.name is None:
        return conditions_text(conditions)
    software = " (software: these are CPU times)" if device.software else ""
    return f"on {device.name}{software}; {conditions_text(conditions)}"


def convergence(found: Estimate, converged: bool) -> Cell:
    samples = counted(found.count, "sample")
    if converged:
        return Cell(f"converged, {samples}", tone="good")
    return Cell(f"NOT CONVERGED, {samples}", tone="warn")


def interval_cell(found: Estimate) -> Cell:
    relative = found.half_width / abs(found.value) if found.value else 0.0
    if found.converged:
        return Cell(interval_text(found), relative)
    return Cell(f"{interval_text(found)}*", relative, tone="warn")


def rates(figures: Figures) -> dict[str, str]:
    """What the amounts that the user declared come to in a second."""
    declared = (("compute", figures.flops, "FLOP/s"), ("bandwidth", figures.bytes, "B/s"))
    return {
        name: quantity(rate.value, unit) for name, amount, unit in declared if (rate := figures.rate(amount))
    }


def _facts(figures: Figures) -> Facts:
    found = figures.time
    times = {"median": found.median, "p95": found.p95, "span": figures.span.value, "host": figures.host.value}
    return Facts(rates(figures) | {name: duration(ns) for name, ns in times.items()})


def _share_of(time_ns: float, figures: Figures) -> Cell:
    return share(time_ns / figures.time.value if figures.time.value else None)


def _scopes(figures: Figures) -> Table:
    columns = [
        Column("Scope", lambda s: text(s.path)),
        Column("Calls", lambda s: Cell(f"{s.calls:g}", s.calls)),
        Column("Time", lambda s: time(s.time.value)),
        Column("Interval", lambda s: interval_cell(s.time)),
        Column("Share", lambda s: _share_of(s.time.value, figures)),
        Column("Span", lambda s: time(s.span.value)),
    ]
    place = {path: at for at, path in enumerate(figures.scopes)}
    longest = sorted(figures.scopes.values(), key=lambda scope: -scope.time.value)
    return Table("Scopes", longest, columns, order=lambda scope: place[scope.path], whole=True)


def _dispatch_tables(figures: Figures) -> list[Table]:
    """Many dispatches are shown by name, and one by one only where there is room."""
    each = _dispatches(figures)
    if len(figures.dispatches) <= MOST_BRIEF_ROWS:
        return [each]
    groups = kernel_groups(figures)
    names = distinct_short_names(group.name for group in groups)
    columns = [
        Column("Dispatch", lambda g: text(names[g.name], clipped(g.name))),
        Column("Calls", lambda g: Cell(f"{g.count:,.10g}", g.count)),
        Column("Time", lambda g: time(g.time_ns)),
        Column("Share", lambda g: _share_of(g.time_ns, figures)),
        Column("Mean", lambda g: time(g.time_ns / (g.count or 1))),
    ]
    by_name = Table(
        "Dispatches by name",
        groups,
        columns,
        link=lambda g: Place(dispatch=g.longest),
        rest=shorter_ones,
        rest_in="in .kernels",
    )
    return [by_name, replace(each, minor=True)]


def _dispatches(figures: Figures) -> Table:
    columns = [
        Column("#", lambda d: number(d.index)),
        Column("Dispatch", lambda d: text(short_name(d.name), clipped(d.name))),
        Column("Scope", lambda d: text(d.path), minor=True),
        Column("Time", lambda d: time(d.time.value)),
        Column("Interval", lambda d: interval_cell(d.time)),
        Column("Share", lambda d: _share_of(d.time.value * d.calls, figures)),
        Column("Grid", lambda d: _shape(d.grid)),
        Column("Block", lambda d: _shape(d.block)),
        Column("Registers", lambda d: number(d.registers)),
        Column("Shared", lambda d: number(d.shared_bytes), help="Bytes of shared memory for each block."),
        Column(
            "Local", lambda d: number(d.local_bytes or None), help="Bytes of local memory for each thread."
        ),
        Column("Occupancy", _occupancy, help="The share of an SM's warps that the launch allows."),
    ]
    longest = sorted(figures.dispatches, key=lambda each: -each.time.value * each.calls)
    return Table(
        "Dispatches",
        longest,
        columns,
        order=lambda d: d.index,
        link=lambda d: Place(dispatch=d.index),
        rest=shorter_ones,
        rest_in="in .dispatches",
    )


def _occupancy(dispatch: Dispatch) -> Cell:
    if dispatch.occupancy is None:
        return text(None)
    limit = f", by {dispatch.occupancy_limit}" if dispatch.occupancy_limit else ""
    return Cell(f"{dispatch.occupancy:.0%}{limit}", dispatch.occupancy)


def _shape(xyz: tuple[int, ...] | None) -> Cell:
    if not xyz:
        return text(None)
    return Cell("×".join(map(str, xyz)).removesuffix("×1").removesuffix("×1"), math.prod(xyz))
