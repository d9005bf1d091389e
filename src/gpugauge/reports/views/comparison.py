"""Several measurements side by side: candidates against a baseline, or the rows of a sweep."""

from collections.abc import Sequence
from dataclasses import replace

from gpugauge.analysis.kernels.groups import Changes, changes
from gpugauge.analysis.measurement_notes import contrast_notes, ratio_text
from gpugauge.analysis.results import MeasurementSummary
from gpugauge.model.causes import CAUSES
from gpugauge.model.measurement import Compared, Estimate, Figures, listed_params, title_text
from gpugauge.model.names import short_name
from gpugauge.model.source import Device
from gpugauge.reports.document import (
    Block,
    Cell,
    Column,
    Document,
    Paragraph,
    Table,
    Tone,
    number,
    text,
    time,
)
from gpugauge.reports.views.counters import number_cell, side_by_side, worth_showing
from gpugauge.reports.views.kernels import advice, verdict_table
from gpugauge.reports.views.measurement import convergence, interval_text, rates, setting_text, time_text

_MOST_SIDE_BY_SIDE = 8
_TONES: dict[str, Tone] = {"faster": "good", "slower": "bad", "undecided": "warn", "vanished": "warn"}


def verdict_cell(verdict: str) -> Cell:
    return Cell(verdict, tone=_TONES.get(verdict))


def comparison_document(compared: Compared, device: Device | None) -> Document:
    baseline, contrasts = compared.baseline, compared.contrasts
    every = [baseline, *(contrast.figures for contrast in contrasts)]
    notes = [note for contrast in contrasts for note in contrast_notes(contrast)]
    notes += dict.fromkeys(note for figures in every for note in figures.notes)
    alone = len(contrasts) == 1
    return Document(
        f"{contrasts[0].figures.name if alone else f'{len(contrasts)} candidates'} against {baseline.name}",
        [
            Paragraph(f"  {setting_text(device, baseline.conditions)}", "faint"),
            *(Paragraph(note, "note") for note in notes),
            _candidates(compared),
            *(
                block
                for figures in every[1:]
                for block in change_blocks(changes(baseline, figures), (baseline.name, figures.name))
            ),
        ],
        lead=[contrasts[0].verdict] if alone else [],
        badge=convergence(contrasts[0].ratio, all(contrast.ratio.converged for contrast in contrasts)),
    )


def _candidates(compared: Compared) -> Table:
    rows = [(compared.baseline, None), *((contrast.figures, contrast) for contrast in compared.contrasts)]
    longest = max(figures.time.value for figures, _ in rows) or 1
    columns = [
        Column("Candidate", lambda r: text(r[0].name)),
        Column("Time", lambda r: Cell(time_text(r[0].time), ns := r[0].time.value, bar=ns / longest)),
        Column("Ratio (95% interval)", lambda r: _ratio(r[1] and r[1].ratio)),
        Column("Verdict", lambda r: verdict_cell(r[1].verdict if r[1] else "baseline")),
        Column("Span", lambda r: time(r[0].span.value)),
    ]
    return Table("Candidates", rows, columns, whole=True)


def change_blocks(moved: Changes, names: tuple[str, str] = ("Old", "New")) -> list[Block]:
    """The bound, causes and counters that differ between two measurements with these names."""
    old, new = names
    causes = [
        Column("Cause", lambda c: text(CAUSES.get(c.kind, c.kind))),
        Column("Line", lambda c: text(c.location)),
        Column(old, lambda c: _cost(c.old_ns)),
        Column(new, lambda c: _cost(c.new_ns)),
    ]
    counters = [
        Column("Counter", lambda c: text(c.name)),
        Column(old, lambda c: number_cell(c.old)),
        Column(new, lambda c: number_cell(c.new)),
        Column("Ratio", lambda c: number(c.new / c.old if c.old else None, 2)),
    ]
    bound = Paragraph(f"The limit went from {moved.old_bound} to {moved.new_bound}.", "heading")
    return [
        *[bound] * moved.bound_moved,
        Table("Causes that moved", moved.causes, causes, whole=True),
        Table("Counters that moved", moved.counters, counters, rest_in="in each measurement's .counters"),
    ]


def _cost(ns: int | None) -> Cell:
    return Cell("present") if ns is None else time(ns) if ns else Cell("none", 0)


def _ratio(ratio: Estimate | None) -> Cell:
    return Cell(ratio_text(ratio), ratio.value) if ratio else text(None)


def sweep_blocks(measured: Sequence[tuple[Figures, Device]]) -> list[Block]:
    """A row for each measurement. Conditions that all share are said once."""
    rows = [(f, setting_text(device, replace(f.conditions, clock_mhz=None))) for f, device in measured]
    shared = len({setting for _, setting in rows}) == 1
    columns = [
        Column("Measurement", lambda r: text(title_text(r[0]))),
        Column("Time", lambda r: time(r[0].time.value)),
        Column("Interval", lambda r: Cell(interval_text(r[0].time), r[0].time.half_width)),
        Column("Span", lambda r: time(r[0].span.value)),
        Column("Rate", lambda r: Cell(", ".join(rates(r[0]).values()))),
        Column("Clock", lambda r: Cell(f"{mhz:.0f} MHz" if (mhz := r[0].conditions.clock_mhz) else "", mhz)),
        Column("Samples", lambda r: number(r[0].time.count)),
        Column("", lambda r: Cell("" if r[0].converged else "NOT CONVERGED", tone="warn")),
        Column("Conditions", lambda r: text(None if shared else r[1].removeprefix("on "))),
    ]
    table = Table("Measurements", rows, columns, whole=True)
    return [table, Paragraph(rows[0][1], "faint")] if shared else [table]


def stored_blocks(measurements: Sequence[MeasurementSummary]) -> list[Block]:
    """The causes, verdicts and counters of a capture's measurements."""
    titled = {f"{one.name} [{listed_params(one.params)}]".removesuffix(" []"): one for one in measurements}
    named = [
        (title if len(one.kernels) == 1 else f"{title}: {short_name(group.name)}", group)
        for title, one in titled.items()
        for group in one.kernels
    ]
    counters = {
        title: shown
        for title, one in titled.items()
        if (shown := worth_showing(one.counters, any(group.stalls for group in one.kernels)))
    }
    return [
        *advice(named, None),
        verdict_table(sorted(named, key=lambda pair: -pair[1].time_ns), "Kernel", linked=False),
        replace(side_by_side(counters), minor=len(counters) > _MOST_SIDE_BY_SIDE),
    ]
