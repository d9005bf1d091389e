"""Puts the page together, within its limit of size."""

import base64
import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from markupsafe import Markup

from gpugauge.analysis.results import Summary
from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import UnavailableError
from gpugauge.model.version import VERSION
from gpugauge.query.groups import Member, plan_groups
from gpugauge.query.selection import Selection
from gpugauge.reports import trace_tables
from gpugauge.reports.headline import facts
from gpugauge.reports.html import measurement_tables
from gpugauge.reports.html.charts import Chart, frame_charts, rank_chart
from gpugauge.reports.html.measurements import views_of
from gpugauge.reports.html.packing import pack, pack_json
from gpugauge.reports.html.templating import assets, render
from gpugauge.reports.html.timeline import Timeline

LARGEST_PAGE_BYTES = 15_000_000
# The rest of the page is rendered once, and the timeline is given the room that is left.
_PLACE_OF_TIMELINE = Markup("<!--timeline-->")
_STYLES = ("page.css", "tables.css", "timeline.css")
_SCRIPTS = (
    *("dom.js", "format.js", "unpack.js", "theme.js", "tables.js", "chart_kinds.js", "charts.js"),
    *("slices.js", "colours.js", "painter.js", "tooltip.js", "controls.js", "timeline.js", "main.js"),
)
_TRACE_TABLES = ("kernels", "frames", "stutters", "ranks", "scopes", "devices", "queues", "processes")


@dataclass(frozen=True)
class _Library:
    packed: Markup
    digest: str


def render_page(
    capture: CaptureReader, window: Selection, summary: Summary, stored: Sequence[Stored]
) -> bytes:
    groups = plan_groups(capture)
    members = [member for group in groups for member in group]
    views = list(views_of(capture, stored))
    frames, ranks = frame_charts(groups, window, summary), rank_chart(members, window, summary)
    charts = [*frames, *filter(None, [ranks]), *(chart for view in views for chart in view.charts)]
    values: dict[str, Any] = {
        "title": heading(summary),
        "facts": facts(summary),
        "summary": summary,
        "steps_only": trace_tables.frame_noun(summary) == "step",
        "tables": {name: getattr(trace_tables, name)(summary) for name in _TRACE_TABLES},
        "frame_charts": frames,
        "rank_chart": ranks,
        "overview": measurement_tables.overview(stored),
        "views": views,
        **_code(charts),
    }
    timeline = Timeline(members, window)
    page = render("page", **values, timeline=_PLACE_OF_TIMELINE if len(timeline) else None).encode()
    if not len(timeline):
        return page
    section = _fitted(timeline, members, LARGEST_PAGE_BYTES - len(page))
    return page.replace(_PLACE_OF_TIMELINE.encode(), section, 1)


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


def _code(charts: list[Chart]) -> dict[str, object]:
    """The browser is told to run these scripts and no others, and to fetch nothing."""
    script = assets(*_SCRIPTS)
    plotly = _plotly() if charts else None
    return {
        "style": assets(*_STYLES),
        "script": script,
        "plotly": plotly and plotly.packed,
        "digests": [_digest(script.encode()), *([plotly.digest] if plotly else [])],
        "pack_json": pack_json,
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
