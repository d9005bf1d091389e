"""The templates and assets, and the rule that whatever a template prints is escaped text."""

import functools
import re
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from gpugauge.model import units
from gpugauge.reports.terms import TERMS, TERMS_IN_TEXT
from gpugauge.reports.text import printable

_TERM_IN_TEXT = re.compile(rf"\b({'|'.join(TERMS_IN_TEXT)})\b", re.IGNORECASE | re.ASCII)


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html.j2").render(values)


def macros(template: str) -> Any:
    return _environment().get_template(f"{template}.html.j2").module


def assets(*names: str) -> Markup:
    folder = files(__package__) / "assets"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


def explained(text: str, help: str | None = None) -> Markup:
    """The text with this help, or else with that of the term which it is or of the terms which it holds."""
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
