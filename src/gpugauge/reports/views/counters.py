"""Counters: a catalogue, and the values that a measurement read."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from gpugauge.model.counters import (
    ACHIEVED_OCCUPANCY,
    ACTIVE_SMS,
    BUSIEST_SM,
    CYCLES,
    DURATION,
    UNITS,
    Counter,
)
from gpugauge.model.measurement import Estimate, Figures, Missing
from gpugauge.model.units import UNKNOWN, counted, percent, quantity
from gpugauge.reports.document import Block, Cell, Column, Table, text
from gpugauge.reports.text import printable

T = TypeVar("T")

_NAME_WIDTH = 70
_OF_BOUNDS = {
    *(name for unit in UNITS.values() if not unit.is_whole for name in unit.counters),
    *(
        ACTIVE_SMS,
        BUSIEST_SM,
        ACHIEVED_OCCUPANCY,
        DURATION,
        CYCLES,
        "sm_count",
        "dram_bytes",
        "peak_dram_bytes_per_s",
    ),
}


def catalogue_text(counters: Sequence[Counter], passes: int | None, presets: Sequence[str]) -> str:
    """One line for each counter. Catalogues hold thousands, which Rich would take seconds to lay out."""
    rows = [("Counter", "Group", "Unit", "Combines", "Description")]
    rows += [(c.name, c.group, c.unit or UNKNOWN, c.combine, c.description or UNKNOWN) for c in counters]
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _NAME_WIDTH) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    count = counted(len(counters), "counter")
    if passes is None:
        return "\n".join([*lines, "", f"{count}. Presets: {', '.join(presets) or 'none'}."])
    return "\n".join([*lines, "", f"{count} in {_passes(passes)}."])


def counter_blocks(figures: Figures, described: Mapping[str, Counter]) -> list[Block]:
    """The counters of the workload and of its scopes."""
    heading = "Counter" if figures.passes is None else f"Counter ({_passes(figures.passes)})"
    shown = worth_showing(figures.counters, figures.explained)
    whole = [_Reading(name, None, value) for name, value in shown.items()]
    return [
        Table("Counters", whole, _reading_columns(heading, described), whole=True),
        Table(
            "Counters of each scope", _of_scopes(figures), _reading_columns("Counter", described), minor=True
        ),
    ]


def worth_showing(counters: Mapping[str, T], explained: bool) -> dict[str, T]:
    """Without those that `explain` reads by itself, since its verdicts and causes say what they show."""
    return {name: value for name, value in counters.items() if not (explained and name in _OF_BOUNDS)}


def _passes(count: int) -> str:
    return counted(count, "pass", "passes")


class _Reading(NamedTuple):
    counter: str
    part: str | None
    value: Estimate | Missing


def _of_scopes(figures: Figures) -> list[_Reading]:
    longest = sorted(figures.scopes.values(), key=lambda scope: -scope.time.value)
    return [_Reading(name, scope.path, value) for scope in longest for name, value in scope.counters.items()]


def _reading_columns(heading: str, described: Mapping[str, Counter]) -> list[Column]:
    units = {name: counter.unit for name, counter in described.items()}
    descriptions = {name: counter.description for name, counter in described.items()}
    return [
        Column(heading, lambda r: text(r.counter, descriptions.get(r.counter))),
        Column("Of", lambda r: text(r.part)),
        Column("Value", lambda r: number_cell(r.value.value)),
        Column("Interval", lambda r: Cell("" if isinstance(r.value, Missing) else _spread(r.value))),
        Column("Unit", lambda r: Cell(units.get(r.counter) or "")),
        Column("Note", lambda r: Cell(_remark(r.value))),
    ]


def _remark(value: Estimate | Missing) -> str:
    if isinstance(value, Missing):
        return value.reason
    return "; ".join(filter(None, (None if value.converged else "not converged", value.note)))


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


def number_cell(value: float | None) -> Cell:
    return Cell(UNKNOWN if value is None else _number(value), value)


def side_by_side(counters: Mapping[str, Mapping[str, float | None]]) -> Table:
    """A row for each counter, and a column for each of the measurements that `counters` names."""

    def column(title: str) -> Column:
        return Column(title, lambda name: number_cell(counters[title].get(name)))

    names = list(dict.fromkeys(name for each in counters.values() for name in each))
    return Table("Counters", names, [Column("Counter", text), *map(column, counters)], whole=True)
