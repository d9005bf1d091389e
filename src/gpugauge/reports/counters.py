"""Counters and verdicts for a terminal."""

import math
from collections.abc import Mapping, Sequence

from rich.console import RenderableType

from gpugauge.analysis.kernels.verdicts import KernelVerdict, verdicts
from gpugauge.model.counters import Counter
from gpugauge.model.measurement import Counters, Estimate, Figures, Missing
from gpugauge.model.names import short_name
from gpugauge.model.units import UNKNOWN, duration, percent, quantity
from gpugauge.reports.console import table, text
from gpugauge.reports.text import printable

_MOST_VERDICTS = 10
_NAME_WIDTH = 70


def catalogue_text(counters: Sequence[Counter], passes: int | None, presets: Sequence[str]) -> str:
    """One line for each counter. Catalogues hold thousands, which Rich would take seconds to lay out."""
    rows = [("Counter", "Group", "Unit", "Combines", "Description")]
    rows += [(c.name, c.group, c.unit or UNKNOWN, c.combine, c.description or UNKNOWN) for c in counters]
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _NAME_WIDTH) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    count = f"{len(counters):,} counter{'s' * (len(counters) != 1)}"
    if passes is None:
        return "\n".join([*lines, "", f"{count}. Presets: {', '.join(presets) or 'none'}."])
    return "\n".join([*lines, "", f"{count} in {_passes(passes)}."])


def counter_parts(figures: Figures, units: Mapping[str, str | None] | None = None) -> list[RenderableType]:
    """The counters of the whole workload and the verdicts on its longest dispatches; nothing without any."""
    if not figures.counters:
        return []
    heading = "counter" if figures.passes is None else f"counter ({_passes(figures.passes)})"
    parts: list[RenderableType] = [text(""), _counter_table(heading, figures.counters, units or {})]
    judged = sorted(verdicts(figures), key=lambda verdict: -verdict.time_ns)
    if judged:
        headings = (">#", "dispatch", ">time", "limit", ">of peak", ">flop/byte", "evidence")
        parts += [text(""), table(headings, map(_verdict_row, judged[:_MOST_VERDICTS]))]
    if len(judged) > _MOST_VERDICTS:
        parts.append(text(f"and {len(judged) - _MOST_VERDICTS:,} shorter ones, in .verdicts"))
    return parts


def _passes(count: int) -> str:
    return f"{count} pass{'es' * (count != 1)}"


def _counter_table(heading: str, counters: Counters, units: Mapping[str, str | None]) -> RenderableType:
    rows = [(name, *_value_cells(value, units.get(name) or "")) for name, value in counters.items()]
    return table((heading, ">value", "", "unit", ""), rows)


def _value_cells(value: Estimate | Missing, unit: str) -> tuple[str, str, str, str]:
    if isinstance(value, Missing):
        return UNKNOWN, "", unit, value.reason
    remarks = filter(None, (None if value.converged else "not converged", value.note))
    return _number(value.value), _spread(value), unit, "; ".join(remarks)


def _spread(value: Estimate) -> str:
    """Nothing for a constant, whose spread is at most that of rounding."""
    if not math.isfinite(value.half_width):
        return "± ?"
    if value.half_width <= 1e-9 * abs(value.value):
        return ""
    if value.half_width >= abs(value.value):
        return f"± {_number(value.half_width)}"
    return f"± {percent(value.half_width / abs(value.value))}"


def _number(value: float) -> str:
    """Counts in full, since they are exact and get compared; rates and fractions to four digits."""
    if abs(value) >= 1e11:
        return quantity(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _verdict_row(verdict: KernelVerdict) -> tuple[object, ...]:
    return (
        verdict.index,
        short_name(verdict.name),
        duration(verdict.time_ns),
        verdict.bound,
        None if verdict.percent_of_peak is None else percent(verdict.percent_of_peak / 100),
        None if verdict.intensity is None else _number(verdict.intensity),
        verdict.evidence,
    )
