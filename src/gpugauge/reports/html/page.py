"""Puts the page together, within its limit of size."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from markupsafe import Markup

from gpugauge.analysis.results import Summary
from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import UnavailableError
from gpugauge.model.version import VERSION
from gpugauge.query.groups import Member, plan_groups
from gpugauge.query.selection import Selection
from gpugauge.reports.document import Block, Paragraph, Section
from gpugauge.reports.html.charts import frame_charts, rank_chart
from gpugauge.reports.html.drawing import Drawing
from gpugauge.reports.html.measurement_charts import measurement_documents
from gpugauge.reports.html.packing import pack
from gpugauge.reports.html.templating import assets, render
from gpugauge.reports.html.timeline import Timeline
from gpugauge.reports.views.summary import summary_document

LARGEST_PAGE_BYTES = 15_000_000
# The rest of the page is rendered once, and the timeline is given the room that is left.
_PLACE_OF_TIMELINE = Markup("<!--timeline-->")
_STYLES = ("page.css", "tables.css", "timeline.css")
_SCRIPTS = (
    *("dom.js", "format.js", "unpack.js", "theme.js", "tables.js", "chart_kinds.js", "charts.js"),
    *("slices.js", "colours.js", "painter.js", "tooltip.js", "controls.js", "timeline.js", "main.js"),
)
# The order of the sections. None stands for any other.
_SECTIONS = (
    "findings",
    "budget",
    "timeline",
    None,
    "kernels",
    "frames",
    "ranks",
    "scopes",
    "devices",
    "measurements",
)
# More rows make a page slow to open, and are better asked of `gpugauge sql`.
_MOST_ROWS, _FEWEST_ROWS = 2000, 20
_MOST_DETAILED = 200


@dataclass(frozen=True)
class _Library:
    packed: Markup
    digest: str


def render_page(
    capture: CaptureReader, window: Selection, summary: Summary, stored: Sequence[Stored]
) -> bytes:
    groups = plan_groups(capture)
    members = [member for group in groups for member in group]
    document, timeline = summary_document(summary), Timeline(members, window)
    detailed: list[Block] = [*measurement_documents(capture, stored[:_MOST_DETAILED])]
    if len(stored) > _MOST_DETAILED:
        detailed.insert(0, Paragraph(f"Details follow for the first {_MOST_DETAILED}.", "faint"))
    added: dict[str, Sequence[Block]] = {
        "frames": frame_charts(groups, window, summary),
        "ranks": [*filter(None, [rank_chart(members, window, summary)])],
        "measurements": detailed,
    }
    sections = [
        replace(section, blocks=[*section.blocks, *added.get(section.id, ())])
        for section in document.blocks
        if isinstance(section, Section)
    ]
    drawing = Drawing(most_rows=max(_FEWEST_ROWS, _MOST_ROWS // max(1, len(stored[:_MOST_DETAILED]) // 4)))
    cards = {section.id: (section.title, drawing.section(section)) for section in sections}
    cards["timeline"] = ("Timeline", _PLACE_OF_TIMELINE if len(timeline) else Markup())
    page = render(
        "page",
        title=heading(summary),
        facts=[*_device_names(summary), *document.lead],
        cards={id: cards[id] for id in sorted(cards, key=_place_of_section) if cards[id][1]},
        **_code(drawing.has_charts),
    ).encode()
    if not len(timeline):
        return page
    section = _fitted(timeline, members, LARGEST_PAGE_BYTES - len(page))
    return page.replace(_PLACE_OF_TIMELINE.encode(), section, 1)


def _place_of_section(id: str) -> int:
    return _SECTIONS.index(id if id in _SECTIONS else None)


def _device_names(summary: Summary) -> list[str]:
    names = [one.name for one in summary.devices] + [one.device for one in summary.measurements]
    return list(dict.fromkeys(filter(None, names)))[:3]


def _fitted(timeline: Timeline, members: list[Member], room_bytes: int) -> bytes:
    clocks = len({(m.source.clock and m.source.clock.domain) or m.source.id for m in members})
    while True:
        slices = Markup(timeline.packed())
        section = render("timeline", slices=slices, merged=timeline.merged(), clocks=clocks).encode()
        if len(section) <= room_bytes or not timeline.shrink(len(section) / max(1, room_bytes)):
            return section


def heading(summary: Summary) -> str:
    """Pages are passed around, so the folders above the capture are left out."""
    return Path(summary.name).name or Path(summary.name).resolve().name


def _code(has_charts: bool) -> dict[str, object]:
    """The browser is told to run these scripts and no others, and to fetch nothing."""
    script = assets(*_SCRIPTS)
    plotly = _plotly() if has_charts else None
    return {
        "style": assets(*_STYLES),
        "script": script,
        "plotly": plotly and plotly.packed,
        "digests": [_digest(script.encode()), *([plotly.digest] if plotly else [])],
        "version": VERSION,
    }


@functools.cache
def _plotly() -> _Library:
    # Only its script is needed, and importing the package is slow.
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise UnavailableError("Reports need Plotly, which is not installed. Run: pip install plotly")
    source = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return _Library(Markup(pack(source)), _digest(source))


def _digest(script: bytes) -> str:
    return base64.b64encode(hashlib.sha256(script).digest()).decode()
