"""One description of a hardware counter, for every back end."""

from dataclasses import dataclass
from typing import Literal

ValueType = Literal["uint32", "uint64", "int32", "int64", "float32", "float64", "bool", "bytes"]

# How the values of consecutive ranges make the value of them all.
#   "sum": they add. "max", "min": the extreme counts.
#   "ratio": they do not add; the whole is their mean, weighted by each range's denominator.
#   "formula": a derived counter is worked out anew from its inputs.
#   "none": they cannot be combined, as with an opaque report.
Combine = Literal["sum", "max", "min", "ratio", "formula", "none"]

PRESETS = ("overview", "memory", "compute", "occupancy", "stalls", "spills")
# Every result with counters has the device's elapsed cycles under this name, if the device counts them.
CYCLES = "cycles"


@dataclass(frozen=True, slots=True)
class Counter:
    name: str  # unique in its catalogue
    group: str
    description: str | None = None
    unit: str | None = None
    value_type: ValueType = "float64"
    combine: Combine = "sum"
    range: tuple[float, float] | None = None
    max_active: int | None = None  # how many counters of its group one pass can hold
