"""Measurements, comparisons and captures as a notebook shows them."""

from collections.abc import Sequence

import pyarrow as pa

from gpugauge.analysis.results import Summary
from gpugauge.capture.measurements import Stored
from gpugauge.model.measurement import Compared, Figures, title_text
from gpugauge.model.source import Device
from gpugauge.reports import trace_tables
from gpugauge.reports.headline import facts
from gpugauge.reports.html import measurement_tables, page
from gpugauge.reports.html.measurements import view
from gpugauge.reports.html.templating import assets, render
from gpugauge.reports.measurement import conditions_text

_MOST_ROWS = 12
_MOST_FINDINGS = 3


def measurement_html(figures: Figures, samples: pa.Table, device: Device | None = None) -> str:
    shown = view(figures, samples, _MOST_ROWS, device)
    return _render(shown.title, view=shown, tables=shown.tables.values())


def comparison_html(compared: Compared) -> str:
    every = [compared.baseline, *(contrast.figures for contrast in compared.contrasts)]
    return _render(
        f"Compared with {title_text(compared.baseline)}",
        facts=[conditions_text(compared.baseline.conditions)],
        warnings=list(dict.fromkeys(note for figures in every for note in figures.notes)),
        tables=[measurement_tables.comparison(compared)],
    )


def summary_html(summary: Summary, stored: Sequence[Stored]) -> str:
    tables = (trace_tables.devices, trace_tables.kernels, trace_tables.frames)
    return _render(
        page.heading(summary),
        facts=facts(summary),
        warnings=summary.warnings,
        findings=summary.findings[:_MOST_FINDINGS],
        tables=[
            *(table(summary, _MOST_ROWS) for table in tables),
            measurement_tables.overview(stored, _MOST_ROWS),
        ],
    )


def _render(title: str, **values: object) -> str:
    unsaid = {"view": None, "warnings": (), "findings": ()}
    return render("notebook", title=title, style=assets("tables.css", "notebook.css"), **(unsaid | values))
