"""CUDA, through CUPTI."""

from contextlib import AbstractContextManager, nullcontext

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.backend import CUDA, demo_workloads, diagnose
from gpugauge.backends.cuda.library import cupti

__all__ = ["CUDA", "current", "demo_workloads", "diagnose", "opened"]


def current() -> CUDA | None:
    return CUDA() if driver.is_loaded() and driver.devices_in_use() else None


def opened() -> AbstractContextManager[CUDA]:
    backend = CUDA(0)
    cupti()
    return nullcontext(backend)
