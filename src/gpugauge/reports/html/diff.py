"""A diff's page: the gate's outcome, what moved most, and then its tables."""

from dataclasses import replace

from msgspec import structs

from gpugauge.analysis.diff.results import Diff
from gpugauge.reports.document import Block, Chart, Paragraph, Section
from gpugauge.reports.html.drawing import Drawing
from gpugauge.reports.html.page import MOST_ROWS, assemble, bare_name
from gpugauge.reports.views.diff import diff_document

_MOST_BARS = 12


def diff_page(diff: Diff) -> bytes:
    old, new = bare_name(diff.old), bare_name(diff.new)
    names = (f"{old} (old)", f"{new} (new)") if old == new else (old, new)
    document = diff_document(structs.replace(diff, old=names[0], new=names[1]))
    said: list[Block] = []
    shown: list[Block] = []
    for block in document.blocks:
        if isinstance(block, Paragraph):
            block = replace(block, text=block.text.replace(diff.old, names[0]).replace(diff.new, names[1]))
        is_outcome = isinstance(block, Paragraph) and block.style in ("good", "bad", "item", "warning")
        (said if is_outcome else shown).append(block)
    said.sort(key=lambda block: isinstance(block, Paragraph) and block.style == "warning")
    sections = [
        Section("outcome", "Outcome", said),
        Section("moved", "What moved most", _effects(diff)),
        Section("changes", "All changes", shown),
    ]
    drawing = Drawing(MOST_ROWS, most_rows_in_details=MOST_ROWS)
    cards = {section.id: (section.title, drawing.blocks([section], None)) for section in sections}
    return assemble(document.title, document.lead, cards, drawing.chart_kinds)


def _effects(diff: Diff) -> list[Chart]:
    """A chart for each kind of thing, since a scope's time is also its kernels' and its lines'."""
    lines = [(str(c.new_location or c.old_location), c.effect_ns) for c in diff.lines[:_MOST_BARS]]
    charts = [Chart("effects", "By line", {"bars": lines, "longest": abs(lines[0][1])})] if lines else []
    for kind in ("measurement", "scope", "pass", "kernel"):
        if moved := [
            change for change in diff.changes.of_kind(kind).moved()[:_MOST_BARS] if change.effect_ns
        ]:
            bars = [(change.label, change.effect_ns) for change in moved]
            charts.append(Chart("effects", f"By {kind}", {"bars": bars, "longest": abs(moved[0].effect_ns)}))
    return charts
