"""The rule for what bounds work on a GPU: how busy each of its units is, and which one sets the pace."""

from collections.abc import Mapping
from typing import Literal

from gpugauge.model.counters import UNITS

Bound = Literal["memory", "compute", "latency", "too small", "unknown"]

# A unit that is busy for this share of its peak sets the pace. Below it, no unit is the limit.
SATURATED = 0.6


def busy_units(percentages: Mapping[str, float | None]) -> dict[str, float]:
    """The share of its peak, from 0 to 1, of each unit that has a counter among these."""
    busy = {}
    for name, unit in UNITS.items():
        if known := [value for counter in unit.counters if (value := percentages.get(counter)) is not None]:
            busy[name] = max(known) / 100
    return busy


def busiest(busy: Mapping[str, float], side: str | None = None) -> str | None:
    """The busiest unit, of all or of the side "memory" or "compute"."""
    # A whole side is named only where it is busier than its known parts, by more than two passes can differ.
    ranks = {name: share * (0.985 if UNITS[name].is_whole else 1) for name, share in busy.items()}
    return max(
        (name for name in ranks if side in (None, UNITS[name].side)), key=ranks.__getitem__, default=None
    )


def saturated_side(busy: Mapping[str, float]) -> Literal["memory", "compute"] | None:
    unit = busiest(busy)
    return UNITS[unit].side if unit and busy[unit] >= SATURATED else None
