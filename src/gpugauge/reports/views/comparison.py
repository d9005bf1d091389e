"""Several measurements side by side: candidates against a baseline, or the rows of a sweep."""

from collections.abc import Sequence
from dataclasses import replace

from gpugauge.analysis.measurement_notes import contrast_notes, ratio_text
from gpugauge.model.measurement import Compared, Estimate, Figures, title_text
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
from gpugauge.reports.views.measurement import convergence, interval_text, rates, setting_text, time_text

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
