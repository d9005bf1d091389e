"""Many measurements on the terminal, a row for each."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import RenderableType

from gpugauge.model.measurement import Figures, title_text
from gpugauge.model.source import Device
from gpugauge.model.units import duration, quantity
from gpugauge.reports.console import table, text
from gpugauge.reports.measurement import conditions_text, interval_text


def sweep_parts(measured: Sequence[tuple[Figures, Device]]) -> list[RenderableType]:
    """Conditions that all share are said once, and a column that is empty is left out."""
    rows = [_cells(figures) | {"conditions": _conditions(figures, device)} for figures, device in measured]
    shared = len({row["conditions"] for row in rows}) == 1
    headings = [name for name in rows[0] if any(row[name] for row in rows)][: -1 if shared else None]
    shown = table(headings, ([row[name] for name in headings] for row in rows))
    return [shown, text(f"on {rows[0]['conditions']}", "dim")] if shared else [shown]


def _cells(figures: Figures) -> dict[str, str]:
    rates = (figures.rate(figures.flops), "FLOP/s"), (figures.rate(figures.bytes), "B/s")
    mhz = figures.conditions.clock_mhz
    return {
        "measurement": title_text(figures),
        ">time": duration(figures.time.value),
        ">": interval_text(figures.time),
        ">span": duration(figures.span.value),
        ">rate": ", ".join(quantity(rate.value, unit) for rate, unit in rates if rate),
        ">clock": f"{mhz:.0f} MHz" if mhz else "",
        ">samples": f"{figures.time.count:,}",
        "": "" if figures.converged else "NOT CONVERGED",
    }


def _conditions(figures: Figures, device: Device) -> str:
    software = " (software: these are CPU times)" if device.software else ""
    return f"{device.name}{software}; {conditions_text(replace(figures.conditions, clock_mhz=None))}"
