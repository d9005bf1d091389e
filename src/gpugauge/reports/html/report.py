"""The pages of a capture and of a diff: their documents, with charts and the timeline added."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from markupsafe import Markup
from msgspec import structs

from gpugauge.analysis.diff.results import Diff
from gpugauge.analysis.distributed.collectives import Collective, matched_collectives
from gpugauge.analysis.frames.results import FrameSummary
from gpugauge.analysis.frames.times import FrameSeries
from gpugauge.analysis.results import Summary
from gpugauge.analysis.summary.flames import StackTimes
from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrays import Rows
from gpugauge.model.names import short_name
from gpugauge.query.groups import plan_groups
from gpugauge.query.selection import Selection
from gpugauge.reports.document import (
    Block,
    Chart,
    Column,
    Paragraph,
    Place,
    Section,
    SourceText,
    Table,
    number,
    text,
    time,
)
from gpugauge.reports.html.charts import (
    MOST_FLAME_NODES,
    charted_streams,
    flame_chart,
    frame_chart,
    rank_charts,
)
from gpugauge.reports.html.drawing import Drawing
from gpugauge.reports.html.measurement_charts import measurement_documents
from gpugauge.reports.html.page import MOST_ROWS, assemble, bare_name
from gpugauge.reports.html.timeline import Timeline
from gpugauge.reports.text import clipped
from gpugauge.reports.views.diff import diff_document
from gpugauge.reports.views.summary import summary_document

LARGEST_PAGE_BYTES = 15_000_000
# The rest of the page is rendered once, and the timeline is given the room that is left.
_PLACE_OF_TIMELINE = Markup("<!--timeline-->")
# The order of the sections, in which "*" stands for any other.
_ORDER = (
    *("about", "budget", "findings", "timeline", "lines", "flame", "memory", "*"),
    *("kernels", "frames", "ranks", "scopes", "devices", "measurements"),
)
# The details of all measurements share the room of a few long tables.
_MOST_DETAILED, _ROWS_OF_ALL_DETAILS = 200, 4000
_MOST_ARRIVALS = 20_000
_MOST_WITH_FOUND_STEPS = 64  # processes

_MOST_BARS = 12


@dataclass(frozen=True)
class Report:
    """What a page is made from."""

    capture: CaptureReader
    selection: Selection
    summary: Summary
    stored: Sequence[Stored]
    stacks: StackTimes
    frames: Sequence[FrameSeries]
    shows_source: bool = False
    about: Sequence[str] = ()  # paragraphs that open the page


def report_page(report: Report) -> bytes:
    """A capture's page, of at most LARGEST_PAGE_BYTES."""
    summary, selection = report.summary, report.selection
    members = [member for group in plan_groups(report.capture, selection) for member in group]
    document = summary_document(summary)
    source = document.source if report.shows_source else None
    collectives, total = (
        matched_collectives(members, selection, _MOST_ARRIVALS) if summary.collectives else ([], 0)
    )
    frame_blocks, found_steps = _frames(report.frames)
    sections = {block.id: block for block in document.blocks if isinstance(block, Section)}
    of_ranks = [*rank_charts(members, selection, summary), *_collectives(collectives, total)]
    for id, added in (("frames", frame_blocks), ("ranks", of_ranks)):
        sections[id] = replace(sections[id], blocks=[*sections[id].blocks, *added])
    sections["budget"] = _budget_as_chart(sections["budget"], summary)
    sections["about"] = Section("about", "About", [Paragraph(paragraph) for paragraph in report.about])
    stacks = report.stacks.listed(MOST_FLAME_NODES)
    if any(stack.frames for stack in stacks):
        sections["flame"] = Section("flame", "Flame graph", [flame_chart(stacks, source)])
    rows_in_details = min(MOST_ROWS, _ROWS_OF_ALL_DETAILS // max(1, len(report.stored[:_MOST_DETAILED])))
    sections["measurements"] = _measurements(report, sections["measurements"], rows_in_details, source)

    timeline = Timeline(members, selection, found_steps)
    drawing = Drawing(MOST_ROWS, has_timeline=timeline.has_slices, most_rows_in_details=rows_in_details)
    cards = {id: (section.title, drawing.blocks([section], source)) for id, section in sections.items()}
    cards["timeline"] = "Timeline", _PLACE_OF_TIMELINE if timeline else Markup()
    ordered = sorted(cards, key=lambda id: _ORDER.index(id if id in _ORDER else "*"))
    facts = [*_device_names(summary), *document.lead]
    page = assemble(bare_name(summary.name), facts, {id: cards[id] for id in ordered}, drawing.chart_kinds)
    if not timeline:
        return page
    card = timeline.section(LARGEST_PAGE_BYTES - len(page), summary, collectives, source)
    return page.replace(_PLACE_OF_TIMELINE.encode(), card, 1)


def _frames(series: Sequence[FrameSeries]) -> tuple[list[Block], list[tuple[FrameSummary, Rows]]]:
    """The charts of frames, and for the timeline the steps that were found, which are in no table."""
    blocks: list[Block] = list(map(frame_chart, charted_streams(series)))
    found = [(each.summary, each.rows) for each in series if each.summary.origin != "marked"]
    if len(found) > _MOST_WITH_FOUND_STEPS:
        note = f"The timeline has the steps of the first {_MOST_WITH_FOUND_STEPS}."
        blocks.append(Paragraph(note, "faint"))
    return blocks, found[:_MOST_WITH_FOUND_STEPS]


def _budget_as_chart(section: Section, summary: Summary) -> Section:
    """The section with a bar in place of its table. The bar's legend holds all the table's rows."""

    def chart(table: Table) -> Chart:
        parts = [(one.part, one.ns) for one in table.items]
        return Chart("budget", "", {"parts": parts, "total": sum(one.ns for one in summary.budget)})

    return replace(
        section,
        blocks=[chart(one) if isinstance(one, Table) and one.items else one for one in section.blocks],
    )


def _device_names(summary: Summary) -> list[str]:
    names = [one.name for one in summary.devices] + [one.device for one in summary.measurements]
    return list(dict.fromkeys(filter(None, names)))[:3]


def _collectives(collectives: list[Collective], total: int) -> list[Block]:
    columns = [
        Column(
            "Collective",
            lambda c: text(c[1].name and short_name(c[1].name), c[1].name and clipped(c[1].name)),
        ),
        Column("At", lambda c: time(c[1].arrivals[0].start_ns), help="When it began on the first rank."),
        Column("Ranks", lambda c: number(len({arrival.rank for arrival in c[1].arrivals}))),
        Column(
            "Last rank", lambda c: number(c[1].last_rank), help="It came last, so its kernel is the shortest."
        ),
        Column("Others waited", lambda c: time(c[1].waited_ns)),
    ]
    table = Table("Collectives", list(enumerate(collectives)), columns, link=lambda c: Place(collective=c[0]))
    cut = f"These are the {len(collectives):,} of {total:,} with the longest waits."
    return [table, Paragraph(cut * (total > len(collectives)), "faint")]


def _measurements(report: Report, section: Section, most_rows: int, source: SourceText | None) -> Section:
    """The summary's table of measurements if there are several, and then the details of each."""
    detailed = report.stored[:_MOST_DETAILED]
    listed = report.summary.measurements[: len(detailed)]
    places = {id(one): Place(measurement=at) for at, one in enumerate(listed)}
    # The summary's other blocks give causes, which the details have in full.
    overview = next(block for block in section.blocks if isinstance(block, Table))
    blocks: list[Block] = [replace(overview, link=lambda one: places.get(id(one)))] * (len(report.stored) > 1)
    if len(report.stored) > len(detailed):
        blocks.append(Paragraph(f"Details follow for the first {len(detailed)}.", "faint"))
    blocks += measurement_documents(report.capture, detailed, most_rows, source)
    return replace(section, blocks=blocks)


def diff_page(diff: Diff) -> bytes:
    """A diff's page: the gate's outcome, what moved most, and then its tables."""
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
    title = "By line" if diff.length and diff.length.by == "time" else "By line, in one step"
    charts = [Chart("effects", title, {"bars": lines, "longest": abs(lines[0][1])})] if lines else []
    for kind in ("measurement", "scope", "pass", "kernel"):
        if moved := [
            change for change in diff.changes.of_kind(kind).moved()[:_MOST_BARS] if change.effect_ns
        ]:
            bars = [(change.label, change.effect_ns) for change in moved]
            charts.append(Chart("effects", f"By {kind}", {"bars": bars, "longest": abs(moved[0].effect_ns)}))
    return charts
