"""Each vendor extension's counters in gpugauge's terms: described, planned into passes, and queried."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from gpugauge.backends.opengl import amd, intel
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.planning import Demand, cover, pack_groups
from gpugauge.backends.opengl.queries import RangeQuery
from gpugauge.model.counters import Combine, Counter, ValueType


@dataclass(frozen=True)
class Selection:
    """Counters that one query reads: how to make that query, and each counter's key in its result."""

    new_query: Callable[[], RangeQuery[Any]]
    keys: Mapping[str, Hashable]


class Vendor(Protocol):
    @property
    def named(self) -> Mapping[str, object]:
        """Its keys are the names of all counters."""

    def describe(self, name: str) -> Counter: ...

    def plan(self, names: Sequence[str]) -> list[Selection]: ...


def _radeon(block: str, event: int) -> tuple[str, str]:
    """radeonsi's names for a block's event: with three digits or, in newer releases, four."""
    return f"{block}_{event:03}", f"{block}_{event:04}"


# These events have the same numbers on all of radeonsi's chips.
RADEON_CYCLES = _radeon("GRBM", 0)
_ACTIVE, _WAVES, _COMPUTE_WAVES = _radeon("GRBM", 2), _radeon("SQ", 4), _radeon("SQ_CS", 4)
RADEON_PRESETS = {"overview": _ACTIVE + _WAVES, "compute": _COMPUTE_WAVES}
_RADEON_MEANINGS = {
    **dict.fromkeys(RADEON_CYCLES, ("Clock cycles that elapsed", "cycles")),
    **dict.fromkeys(_ACTIVE, ("Clock cycles in which the graphics engine was active", "cycles")),
    **dict.fromkeys(_WAVES, ("Waves launched by all shader stages", "waves")),
    **dict.fromkeys(_COMPUTE_WAVES, ("Waves launched by compute shaders", "waves")),
}


class Monitors:
    """The counters of GL_AMD_performance_monitor. A name that several groups have becomes GROUP/NAME."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups = {group.id: group for group in amd.groups(context) if group.max_active > 0}
        counters = [counter for group in self._groups.values() for counter in group.counters]
        self.named = {counter.name: counter for counter in counters}
        if len(self.named) < len(counters):
            repeated = {counter.name for counter in counters if self.named[counter.name] is not counter}
            self.named = {}
            for counter in counters:
                name = counter.name
                name = f"{self._groups[counter.group].name}/{name}" if name in repeated else name
                self.named[f"{name}#{counter.id}" if name in self.named else name] = counter

    def describe(self, name: str) -> Counter:
        counter = self.named[name]
        group = self._groups[counter.group]
        description, unit = _RADEON_MEANINGS.get(name, (None, None))
        value_type: ValueType = "float32" if counter.type == "percentage" else counter.type
        combine: Combine = "sum"
        if counter.type == "percentage":
            unit = "%"
        if value_type == "float32" or "Frequency" in name:
            combine = "ratio"
        elif group.name == "GPIN":  # constants of the chip
            combine = "max"
        return Counter(
            name, group.name, description, unit, value_type, combine, counter.range, group.max_active
        )

    def plan(self, names: Sequence[str]) -> list[Selection]:
        wanted: dict[int, list[str]] = {}
        for name in names:
            wanted.setdefault(self.named[name].group, []).append(name)
        demands = [self._demand(self._groups[group], members) for group, members in wanted.items()]
        return [self._selection(part) for part in pack_groups(demands)]

    def _demand(self, group: amd.Group, names: Sequence[str]) -> Demand:
        return Demand(names, group.max_active, amd.setting(self._context, group.id, group.name))

    def _selection(self, names: Sequence[str]) -> Selection:
        keys = {name: self.named[name] for name in names}
        return Selection(partial(amd.Monitor, keys.values(), self._context), keys)


class MetricSets:
    """The counters of GL_INTEL_performance_query. One that several sets have is listed under the first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # The raw sets are reports for Intel's Metrics Discovery library, which has to configure them.
        self._sets = {s.id: s for s in intel.metric_sets(context) if not s.name.startswith("Intel_Raw_")}
        self.named: dict[str, dict[int, intel.QueryCounter]] = {}
        for metric_set in self._sets.values():
            for counter in metric_set.counters:
                self.named.setdefault(counter.name, {})[metric_set.id] = counter

    def describe(self, name: str) -> Counter:
        first, counter = next(iter(self.named[name].items()))
        # Mesa ends each description with the unit.
        parts = re.fullmatch(r"(.*?)\s*Unit: (.+?)\.?", counter.description, re.DOTALL)
        description, unit = (parts[1], parts[2]) if parts else (counter.description, None)
        combine = _combine(counter, unit)
        return Counter(
            name=name,
            group=self._sets[first].name,
            description=description or None,
            unit="%" if unit == "percent" else unit,
            value_type=counter.type,
            combine=combine,
            range=(0, counter.maximum) if counter.maximum and combine == "ratio" else None,
            max_active=len(self._sets[first].counters),
        )

    def plan(self, names: Sequence[str]) -> list[Selection]:
        return [
            Selection(
                partial(intel.PerformanceQuery, self._sets[chosen], self._context), {n: n for n in part}
            )
            for chosen, part in cover({name: self.named[name] for name in names}).items()
        ]


def _combine(counter: intel.QueryCounter, unit: str | None) -> Combine:
    if counter.kind == "timestamp" or counter.type == "bool":
        return "max"
    is_rate = counter.kind == "duration_norm" or counter.type.startswith("float") or unit == "Hz"
    return "ratio" if is_rate else "sum"


# In order of preference. Where a driver has both, they reach the same hardware, and Intel's describes it.
VENDORS: dict[str, Callable[[Context], Vendor]] = {intel.EXTENSION: MetricSets, amd.EXTENSION: Monitors}
