"""All the counters of one queue: pipeline statistics, the Khronos extension's, and Intel's report."""

from collections.abc import Sequence
from dataclasses import dataclass

from gpugauge.backends.graphics.counters import STATISTICS, Catalogue
from gpugauge.backends.vulkan import intel, khr
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.physical import INTEL_COUNTERS, STATISTICS_FEATURE
from gpugauge.backends.vulkan.queries import PipelineStatistics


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


class VulkanCatalogue(Catalogue):
    """Lists all that the physical device offers. Asking for what is not enabled tells how to enable it."""

    def __init__(self, on: LogicalDevice) -> None:
        self._on = on
        offered = on.physical.requirements()
        self._hardware = khr.list_counters(on)
        statistics = PipelineStatistics.offered(on) if STATISTICS_FEATURE in offered.features else []
        counters = {name: STATISTICS[name] for name in statistics}
        counters |= {name: listed.counter for name, listed in self._hardware.items()}
        if INTEL_COUNTERS in offered.extensions:
            counters[intel.REPORT.name] = intel.REPORT
        enabled = [*statistics] if on.enables(PipelineStatistics.NEEDS) else []
        enabled += self._hardware if on.enables(khr.KhrPerformanceQuery.NEEDS) else ()
        super().__init__(counters, counters.__getitem__, enabled)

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
