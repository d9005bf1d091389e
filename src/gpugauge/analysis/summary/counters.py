"""Puts sampled counters into a summary's kernels, lines and scopes, and says what they miss."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Self

from msgspec.structs import replace

from gpugauge.analysis.breakdown.counters import Amounts, Counters, DeviceCounters
from gpugauge.analysis.kernels.verdicts import SATURATED, Bound, busiest, saturated_side
from gpugauge.analysis.results import DeviceSummary, LineSummary, ScopeSummary, WorkSummary
from gpugauge.model.units import duration, percent

# The sampled counter of each unit that `measure`'s verdicts name.
_UNITS = {
    "DRAM": "dram_active",
    "L2": "l2_active",
    "L1": "l1_active",
    "instruction issue": "issue_active",
    "tensor cores": "tensor_active",
    "FP64 pipe": "fp64_active",
    "special function pipe": "special_active",
    "integer pipe": "integer_active",
    "FP32 pipe": "fp32_active",
}
# A shorter kernel gets no counters, since much of its time goes to filling and draining the GPU.
_SHORTEST_NS = 30_000
_ENOUGH_SAMPLED = 0.98


@dataclass
class CounterShares:
    """What `Counters.by_row` gives, added up over the groups of a capture."""

    by_row: dict[Hashable, Amounts] = field(default_factory=dict)

    @classmethod
    def of(cls, counters: Counters) -> Self:
        return cls(counters.by_row())

    def merge(self, other: "CounterShares") -> None:
        for key, amounts in other.by_row.items():
            self.by_row[key] = self.by_row.get(key, Amounts()).plus(amounts)

    def in_work(self, work: list[WorkSummary]) -> list[WorkSummary]:
        return [self._judged(named) for named in work] if self.by_row else work

    def in_lines(self, lines: list[LineSummary]) -> list[LineSummary]:
        return [replace(line, counters=self._figures("line", line.location)) for line in lines]

    def in_scopes(self, scopes: list[ScopeSummary]) -> list[ScopeSummary]:
        if not self.by_row:
            return scopes
        return [replace(scope, counters=self._figures("scope", scope.levels)) for scope in scopes]

    def _figures(self, *key: Hashable) -> dict[str, float | None] | None:
        return self.by_row[key].figures() if key in self.by_row else None

    def _judged(self, work: WorkSummary) -> WorkSummary:
        figures = self._figures("work", (work.name, work.kind))
        if figures is None or work.mean_ns < _SHORTEST_NS:
            return work
        bound, unit = _bound(figures) if work.kind == "kernel" else (None, None)
        return replace(work, counters=figures, bound=bound, unit=unit)


def counter_notes(device: DeviceSummary, counters: DeviceCounters) -> Iterator[str]:
    if counters.is_shared:
        yield (
            f"Another process ran on {device.label}, during at least {duration(counters.foreign_ns)}. The "
            "device's counters include its work, so none are given for kernels, lines or scopes."
        )
    if (share := counters.whole.time_ns / max(device.window_ns, 1)) < _ENOUGH_SAMPLED:
        yield f"The counters of {device.label}, with their totals, cover only {percent(share)} of its time."


def _bound(figures: dict[str, float | None]) -> tuple[Bound | None, str | None]:
    """The limit of a kernel, by the rule of `measure`, and its busiest unit."""
    busy = {unit: share for unit, name in _UNITS.items() if (share := figures[name]) is not None}
    if requests := figures["l2_requests_active"]:
        busy["L2"] = max(busy.get("L2", 0), requests)
    if side := saturated_side(busy):
        return side, busiest(busy)
    if (active := figures["sm_active"]) is not None and active < SATURATED:
        return "too small", busiest(busy)
    # A unit that was not sampled may be the limit. Chips that lack FP32's counter issue no faster than it.
    if active is None or _UNITS.keys() - busy.keys() - {"FP32 pipe"}:
        return None, None
    return "latency", busiest(busy)
