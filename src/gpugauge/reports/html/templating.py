"""The templates and assets, and the rule that whatever a template prints is escaped text."""

import functools
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from gpugauge.model import units
from gpugauge.reports.text import printable


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html.j2").render(values)


def macros(template: str) -> Any:
    return _environment().get_template(f"{template}.html.j2").module


def assets(*names: str) -> Markup:
    folder = files(__package__) / "assets"
    return Markup("\n".join((folder / name).read_text("utf-8") for name in names))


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
    }
    return environment


def _printable(value: object) -> object:
    # Markup is a kind of str, and is ours.
    return printable(value, keep_lines=True) if type(value) is str else value
