"""Puts a page together from templates, styles, scripts and packed data. All text is escaped on the way."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import numpy as np
from isal import isal_zlib
from markupsafe import Markup

from gpugauge.columns.arrays import Ints
from gpugauge.model import units
from gpugauge.model.errors import UnavailableError
from gpugauge.model.version import VERSION
from gpugauge.reports.terms import TERMS, TERMS_IN_TEXT
from gpugauge.reports.text import printable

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

_TERM_IN_TEXT = re.compile(rf"\b({'|'.join(TERMS_IN_TEXT)})\b", re.IGNORECASE | re.ASCII)


def assemble(
    title: str, facts: Sequence[str], cards: Mapping[str, tuple[str, Markup]], chart_kinds: set[str]
) -> bytes:
    """A whole page. `cards` has each section's title and HTML by its id.

    The page tells the browser to run no other script and to fetch nothing.
    """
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
    """A path's last name. Pages are passed around, so they leave out the folders above a capture."""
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


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html.j2").render(values)


def macros(template: str) -> Any:
    return _environment().get_template(f"{template}.html.j2").module


def assets(*names: str) -> Markup:
    folder = files(__package__) / "assets"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


def explained(text: str, help: str | None = None) -> Markup:
    """The text as HTML, with a tooltip: `help`, or else what `terms.py` says of the text or of its terms."""
    text = printable(text)
    if help := help or TERMS.get(text.lower()):
        return Markup('<span class="term" title="{}">{}</span>').format(help, text)
    # Splitting at a group puts what it matched in the odd places.
    parts = _TERM_IN_TEXT.split(text)
    return Markup().join(explained(part) if at % 2 else part for at, part in enumerate(parts))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "duration": units.duration,
        "percent": units.percent,
        "counted": units.counted,
        "explained": explained,
    }
    return environment


def _printable(value: object) -> object:
    # Markup is a kind of str, and is ours.
    return printable(value, keep_lines=True) if type(value) is str else value


def pack(data: bytes) -> str:
    """The data compressed and in base64, which holds nothing that HTML reads as markup."""
    # zlib's own takes ten times as long, and at best saves a tenth.
    return base64.b64encode(isal_zlib.compress(data, 2)).decode()


def pack_json(value: object) -> str:
    return pack(msgspec.json.encode(value))


def pack_columns(header: Mapping[str, object], columns: Iterable[tuple[str, Ints]]) -> str:
    """A line of JSON, then each column's lowest bytes, its second bytes and so on, which compress well.

    A number n is stored as 2n + 1, or as -2n if it is negative, which leaves 0 for UNKNOWN.
    """
    planes, shapes = [], {}
    for name, column in columns:
        stored = np.abs(column).astype("<u8")
        stored <<= np.uint64(1)  # UNKNOWN has only its top bit set
        stored |= column >= 0
        width = (int(stored.max(initial=0)).bit_length() + 7) // 8
        planes.append(stored.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
        shapes[name] = {"rows": len(column), "width": width}
    return pack(b"".join([msgspec.json.encode({**header, "columns": shapes}), b"\n", *planes]))
