"""All the counters of one queue: pipeline statistics, the Khronos extension's, and Intel's report."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpugauge.backends.graphics.counters import (
    INTEL_CYCLES,
    INTEL_PRESETS,
    STATISTICS,
    STATISTICS_PRESETS,
    Presets,
    presets_among,
)
from gpugauge.backends.vulkan import intel, khr
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.physical import INTEL_COUNTERS, STATISTICS_FEATURE
from gpugauge.backends.vulkan.queries import PipelineStatistics
from gpugauge.model.counters import Counter

_RADV_CYCLES = "GPU active cycles"
_RADV_PRESETS: Presets = {
    "overview": ("Waves", "VALU Busy", "SALU Busy", "VRAM read size", "VRAM write size"),
    "memory": (
        "VRAM read size",
        "VRAM write size",
        "L0 cache hit ratio",
        "L1 cache hit ratio",
        "L2 cache hit ratio",
    ),
    "compute": ("Instructions", "VALU Instructions", "SALU Instructions", "VALU Busy", "SALU Busy"),
    "occupancy": ("Waves",),
}


@dataclass(frozen=True)
class Request:
    """Counters, by the kind of query that reads them."""

    statistics: list[str]
    hardware: list[khr.KhrCounter]
    hardware_passes: int
    report: bool

    @property
    def passes(self) -> int:
        """The number of passes. Statistics fit beside any, but the two extensions cannot share one."""
        return max(self.hardware_passes + self.report, 1)


class VulkanCatalogue:
    """Lists all that the physical device offers. Asking for what is not enabled tells how to enable it."""

    def __init__(self, on: LogicalDevice) -> None:
        self._on = on
        offered = on.physical.requirements()
        self._hardware = khr.list_counters(on)
        statistics = PipelineStatistics.offered(on) if STATISTICS_FEATURE in offered.features else []
        self._counters = {name: STATISTICS[name] for name in statistics}
        self._counters |= {name: listed.counter for name, listed in self._hardware.items()}
        if INTEL_COUNTERS in offered.extensions:
            self._counters[intel.REPORT.name] = intel.REPORT
        self._enabled = set(statistics if on.enables(PipelineStatistics.NEEDS) else ())
        self._enabled.update(self._hardware if on.enables(khr.KhrPerformanceQuery.NEEDS) else ())

    def counters(self) -> Sequence[Counter]:
        return list(self._counters.values())

    def find(self, name: str) -> Counter | None:
        return self._counters.get(name)

    def presets(self) -> Presets:
        tables = (STATISTICS_PRESETS, INTEL_PRESETS, _RADV_PRESETS)
        return presets_among(self._counters, *tables) | presets_among(self._enabled, *tables)

    def cycles(self) -> str | None:
        return next((name for name in (INTEL_CYCLES, _RADV_CYCLES) if name in self._enabled), None)

    def passes(self, names: Sequence[str]) -> int:
        return self.request(names).passes

    def request(self, names: Sequence[str]) -> Request:
        hardware = [self._hardware[name] for name in dict.fromkeys(names) if name in self._hardware]
        return Request(
            statistics=[name for name in names if name in STATISTICS],
            hardware=hardware,
            hardware_passes=khr.count_passes(self._on, hardware) if hardware else 0,
            report=intel.REPORT.name in names,
        )
