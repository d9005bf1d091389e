"""Reads how the machine's GPUs are used now. It needs nothing from the programs that use them."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from msgspec import Struct

from gpugauge.backends.cuda import nvml
from gpugauge.model.tables import SAMPLED_COUNTERS
from gpugauge.model.throttle import SLOWING, reasons
from gpugauge.recording.counters import RATES, Sampler, mean_readings

# Only means over about a second are shown, so a few samples do.
_INTERVAL_NS = 5_000_000
_SHOWN = {**{name: (name,) for name in SAMPLED_COUNTERS if name.endswith("_active")}, **RATES}


class GpuProcess(Struct, frozen=True):
    pid: int
    name: str | None
    memory_bytes: int | None


class GpuState(Struct, frozen=True, kw_only=True):
    """What a GPU does not give is None."""

    index: int  # as in nvidia-smi
    uuid: str
    name: str | None
    busy_share: float | None  # of the time in which any kernel ran, however small
    memory_total_bytes: int | None
    memory_bytes: int | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    throttle: list[str]
    processes: list[GpuProcess]
    counters: Mapping[str, float | None] | None  # means since the last reading: shares, and bytes a second
    counters_error: str | None


class Gpus:
    """With `counters`, it holds those of every GPU while it is entered."""

    def __init__(self, counters: bool) -> None:
        self._uuids, self._counters = nvml.uuids(), counters
        self._samplers: dict[str, Sampler] = {}

    def __enter__(self) -> Self:
        self._samplers = {uuid: Sampler(uuid, _INTERVAL_NS) for uuid in self._uuids if self._counters}
        for sampler in self._samplers.values():
            sampler.wait_until_started()
        return self

    def __exit__(self, *_: object) -> None:
        for sampler in self._samplers.values():
            sampler.close()

    def read(self) -> list[GpuState]:
        return [self._state(index, uuid) for index, uuid in enumerate(self._uuids)]

    def _state(self, index: int, uuid: str) -> GpuState:
        readings: dict[str, Any] = {**nvml.read_all(uuid), **nvml.read_use(uuid)}
        sampler, counters = self._samplers.get(uuid), None
        if sampler and len(samples := sampler.take()):
            means = mean_readings(samples, np.zeros(1, np.intp), _SHOWN)
            counters = {
                name: float(mean[0]) if np.isfinite(mean[0]) else None for name, mean in means.items()
            }
        throttle = reasons(int(readings.pop("throttle", 0)) & SLOWING)
        held = sorted(nvml.processes(uuid).items(), key=lambda pair: -(pair[1] or 0))
        return GpuState(
            index=index,
            uuid=uuid,
            throttle=throttle,
            processes=[GpuProcess(pid, nvml.process_name(uuid, pid), size) for pid, size in held],
            counters=counters,
            counters_error=sampler.error if sampler else None,
            **readings,
        )
