"""Reads how the machine's GPUs are used now. It needs nothing from the programs that use them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct

from gpugauge.backends.cuda import nvml
from gpugauge.model.tables import LINKS, SAMPLED_COUNTERS
from gpugauge.model.throttle import SLOWING, reasons
from gpugauge.recording.counters import Sampler, Samples

# Only means over about a second are shown, so a few samples do.
_INTERVAL_NS = 5_000_000


class GpuProcess(Struct, frozen=True):
    pid: int
    name: str | None
    memory_bytes: int | None


class GpuState(Struct, frozen=True, kw_only=True):
    """One reading of a GPU. What the GPU does not give is None."""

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
    """Reads every GPU of the machine. With `counters`, it holds theirs until `stop_sampling`."""

    def __init__(self, counters: bool) -> None:
        self._uuids = nvml.uuids()
        self._samplers = {uuid: Sampler(uuid, _INTERVAL_NS) for uuid in self._uuids if counters}
        for sampler in self._samplers.values():
            sampler.wait_until_started()

    def stop_sampling(self) -> None:
        while self._samplers:
            self._samplers.popitem()[1].close()

    def read(self) -> list[GpuState]:
        return [self._state(index, uuid) for index, uuid in enumerate(self._uuids)]

    def _state(self, index: int, uuid: str) -> GpuState:
        readings: dict[str, Any] = {**nvml.read_all(uuid), **nvml.read_use(uuid)}
        sampler = self._samplers.get(uuid)
        throttle = reasons(int(readings.pop("throttle", 0)) & SLOWING)
        held = sorted(nvml.processes(uuid, graphics=True).items(), key=lambda pair: -(pair[1] or 0))
        return GpuState(
            index=index,
            uuid=uuid,
            throttle=throttle,
            processes=[GpuProcess(pid, nvml.process_name(uuid, pid), size) for pid, size in held],
            counters=_means(samples) if sampler and len(samples := sampler.take()) else None,
            counters_error=sampler.error if sampler else None,
            **readings,
        )


def _means(samples: Samples) -> dict[str, float | None]:
    seconds = (samples["end_ns"] - samples["start_ns"]) / 1e9
    means = {name: samples[name].mean() for name in SAMPLED_COUNTERS if name.endswith("_active")}
    means["l2_bytes_per_s"] = samples["l2_bytes"].sum() / seconds.sum()
    for link in LINKS:
        moved = samples[f"{link}_read_bytes"].sum() + samples[f"{link}_write_bytes"].sum()
        means[f"{link}_bytes_per_s"] = moved / seconds.sum()
    return {name: float(value) if np.isfinite(value) else None for name, value in means.items()}
