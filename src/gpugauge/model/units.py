"""Numbers as text for people, and times as people write them."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal

from gpugauge.model.errors import InputError

_TIME_UNITS = ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (1.0, "ns"))
_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))
_BYTE_UNITS = ((2.0**40, "TiB"), (2.0**30, "GiB"), (2.0**20, "MiB"), (2.0**10, "KiB"))
UNKNOWN = "-"
_UNIT_NS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9}
_UNIT_NS |= {unit: seconds * 10**9 for unit, seconds in (("min", 60), ("h", 3600), ("d", 86400))}
_TIME = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(\w*)")
_LATEST_NS = 1 << 62


def parse_time(option: str, text: str) -> int:
    """A time such as "1.5s" in nanoseconds. `option` is what an error calls it."""
    match = _TIME.fullmatch(text.strip().lower())
    # Only 0 means the same in every unit.
    if not match or (match[2] not in _UNIT_NS and (match[2] or Decimal(match[1]))):
        raise InputError(
            f"{option} {text} is not a time. "
            "Give a number and a unit (ns, us, ms, s, min, h or d), as in 1.5s."
        )
    time_ns = int(Decimal(match[1]) * _UNIT_NS.get(match[2], 0))
    if abs(time_ns) > _LATEST_NS:
        raise InputError(f"{option} {text} lies outside any trace. Times count from the trace's start.")
    return time_ns


def _scaled(value: float, units: tuple[tuple[float, str], ...]) -> str:
    size, unit = next((u for u in units if abs(value) >= 0.99995 * u[0]), units[-1])  # which rounds to 1.000
    scaled = value / size
    rounded = float(f"{abs(scaled):.4g}")
    decimals = max(0, 3 - math.floor(math.log10(rounded))) if scaled and math.isfinite(scaled) else 0
    return f"{scaled:,.{min(decimals, 6)}f} {unit}"


def duration(ns: float | None) -> str:
    """Four significant digits, as in 1.382 µs."""
    if ns is None:
        return UNKNOWN
    return f"{ns:.0f} ns" if abs(ns) < 1e3 else _scaled(ns, _TIME_UNITS)


def quantity(value: float | None, unit: str = "") -> str:
    """Four significant digits with an SI prefix, as in 2.981 TB/s."""
    return UNKNOWN if value is None else f"{_scaled(value, _PREFIXES)}{unit}".rstrip()


def size(count: float | None) -> str:
    """Bytes in the units of PyTorch and nvidia-smi, as in 1.500 GiB."""
    if count is None:
        return UNKNOWN
    return f"{count:.0f} B" if abs(count) < 1024 else _scaled(count, _BYTE_UNITS)


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """As in "1 gap" and "1,200 gaps"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(names: Sequence[object], most: int = 8) -> str:
    """As in "a, b and 12 more"."""
    more = len(names) - most
    return ", ".join(map(str, names[:most])) + (f" and {more:,} more" if more > 0 else "")
