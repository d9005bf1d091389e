"""Vulkan, and a class for the direct use of each kind of query.

Names are imported on first use, so that the Vulkan layer can use a part of this package without numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpugauge.backends.vulkan.backend import Vulkan, current, diagnose, opened
    from gpugauge.backends.vulkan.demo import demo_workloads
    from gpugauge.backends.vulkan.functions import VulkanError
    from gpugauge.backends.vulkan.intel import IntelPerformanceQuery
    from gpugauge.backends.vulkan.khr import KhrCounter, KhrPerformanceQuery
    from gpugauge.backends.vulkan.physical import Requirements
    from gpugauge.backends.vulkan.queries import PipelineStatistics, Timestamps

__all__ = [
    "IntelPerformanceQuery",
    "KhrCounter",
    "KhrPerformanceQuery",
    "PipelineStatistics",
    "Requirements",
    "Timestamps",
    "Vulkan",
    "VulkanError",
    "current",
    "demo_workloads",
    "diagnose",
    "opened",
]

_MODULES = {
    "IntelPerformanceQuery": "intel",
    "KhrCounter": "khr",
    "KhrPerformanceQuery": "khr",
    "PipelineStatistics": "queries",
    "Requirements": "physical",
    "Timestamps": "queries",
    "Vulkan": "backend",
    "VulkanError": "functions",
    "current": "backend",
    "demo_workloads": "demo",
    "diagnose": "backend",
    "opened": "backend",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
