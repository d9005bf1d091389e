"""Puts a page together: a document's cards, the styles and the scripts."""

import base64
import functools
import hashlib
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from markupsafe import Markup

from gpugauge.model.errors import UnavailableError
from gpugauge.model.version import VERSION
from gpugauge.reports.html.packing import pack
from gpugauge.reports.html.templating import assets, render

# More rows make a page slow to open, and are better asked of `gpugauge sql`.
MOST_ROWS = 2000
_STYLES = ("page.css", "blocks.css", "charts.css", "timeline.css")
_SCRIPTS = {
    "common": ("dom", "format", "unpack", "theme", "address", "tooltip", "tables"),
    "charts": ("plots", "plotting", "roofline", "kernels", "flame", "charts"),
    "timeline": (
        *("slices", "tracks", "lanes", "colours", "marks", "painter"),
        *("details", "activity", "panel", "selecting", "controls", "timeline"),
    ),
    ".": ("main",),
}
# The kinds of chart that need Plotly, which adds 2 MB to a page.
_PLOTS = {"frames", "ranks", "distribution", "samples"}


def assemble(
    title: str, facts: Sequence[str], cards: Mapping[str, tuple[str, Markup]], chart_kinds: set[str]
) -> bytes:
    """`cards` has each id's title and HTML. The browser is told to run no other script and fetch nothing."""
    script = assets(*(f"{folder}/{name}.js" for folder, names in _SCRIPTS.items() for name in names))
    plotly, plotly_digest = _plotly() if chart_kinds & _PLOTS else (None, None)
    return render(
        "page",
        title=title,
        facts=facts,
        cards={id: card for id, card in cards.items() if card[1]},
        style=assets(*_STYLES),
        script=script,
        plotly=plotly,
        digests=filter(None, [_digest(script.encode()), plotly_digest]),
        version=VERSION,
    ).encode()


def bare_name(path: str) -> str:
    """Pages are passed around, so the folders above a capture are left out."""
    return Path(path).name or Path(path).resolve().name


@functools.cache
def _plotly() -> tuple[Markup, str]:
    """Plotly's script, packed, and its digest. Importing the package for it would be slow."""
    if (spec := find_spec("plotly")) is None or spec.origin is None:
        raise UnavailableError("Reports need Plotly, which is not installed. Run: pip install plotly")
    source = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return Markup(pack(source)), _digest(source)


def _digest(script: bytes) -> str:
    return base64.b64encode(hashlib.sha256(script).digest()).decode()
