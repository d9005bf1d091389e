"""What only NVML knows of a device: clocks, power, throttling and the driver's version."""

import functools
import math
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeVar

import pynvml

from gpugauge.backends.cuda import driver
from gpugauge.backends.protocols import ClockReading
from gpugauge.model.errors import UnavailableError
from gpugauge.model.source import VENDORS, Device
from gpugauge.model.throttle import reasons

T = TypeVar("T")

_NVIDIA = 0x10DE
# The flag of a power cap lingers when the clock is back within a step or two of its top.
_FULL_SPEED = 0.98
_READINGS: dict[str, Callable[[Any], float]] = {
    "clock_mhz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda gpu: pynvml.nvmlDeviceGetClockInfo(gpu, pynvml.NVML_CLOCK_MEM),
    "power_w": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "memory_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "temperature_c": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "throttle": lambda gpu: pynvml.nvmlDeviceGetCurrentClocksEventReasons(gpu),
}


@functools.cache
def _handle(uuid: str) -> Any:
    """By UUID, since NVML ignores CUDA_VISIBLE_DEVICES. None where NVML is absent, as on Jetson."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except pynvml.NVMLError:
        return None


def _ask(uuid: str, question: Callable[[Any], T]) -> T | None:
    try:
        return None if (gpu := _handle(uuid)) is None else question(gpu)
    except pynvml.NVMLError:
        return None


@functools.cache
def describe(index: int) -> Device:
    """The CUDA device with this index in this process."""
    return device(index, driver.device_name(index), driver.device_uuid(index), driver.memory_bytes(index))


def device(index: int, name: str, uuid: str, memory_bytes: int) -> Device:
    """What CUDA told of a device, with what NVML adds. It needs no CUDA in this process."""
    return Device(
        index=index,
        name=name,
        uuid=uuid,
        vendor=VENDORS[_NVIDIA],
        vendor_id=_NVIDIA,
        product_id=_ask(uuid, lambda gpu: pynvml.nvmlDeviceGetPciInfo(gpu).pciDeviceId >> 16),
        driver=_ask(uuid, lambda _: pynvml.nvmlSystemGetDriverVersion()),
        memory_bytes=memory_bytes,
        software=False,
    )


def read_clock(uuid: str) -> ClockReading | None:
    mhz = _ask(uuid, _READINGS["clock_mhz"])
    if mhz is None:
        return None
    if mhz >= _FULL_SPEED * _top_mhz(uuid):
        return ClockReading(mhz)
    return ClockReading(mhz, tuple(reasons(int(_ask(uuid, _READINGS["throttle"]) or 0))))


@functools.cache
def _top_mhz(uuid: str) -> float:
    return _ask(uuid, lambda gpu: pynvml.nvmlDeviceGetMaxClockInfo(gpu, pynvml.NVML_CLOCK_SM)) or math.inf


def uuids() -> list[str]:
    """Those of all the machine's GPUs, in the order of `nvidia-smi`."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return [pynvml.nvmlDeviceGetUUID(gpu).removeprefix("GPU-") for gpu in handles]
    except pynvml.NVMLError as error:
        raise UnavailableError(
            f"No NVIDIA GPU can be watched: {error}. Check nvidia-smi, and in a container pass the GPU in."
        ) from None


def read_use(uuid: str) -> dict[str, Any]:
    """What `nvidia-smi` shows besides `read_all`. A value that the device does not give is None."""
    return {
        "name": _ask(uuid, pynvml.nvmlDeviceGetName),
        "busy_share": _ask(uuid, lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
        "memory_total_bytes": _ask(uuid, lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total),
    }


def processes(uuid: str, graphics: bool = False) -> dict[int, int | None]:
    """The memory of each process that has a context on the device. In a container, ids may be the host's."""
    listings = [pynvml.nvmlDeviceGetComputeRunningProcesses]
    listings += [pynvml.nvmlDeviceGetGraphicsRunningProcesses] * graphics
    return {each.pid: each.usedGpuMemory for listing in listings for each in _ask(uuid, listing) or ()}


def process_name(uuid: str, pid: int) -> str | None:
    """Without its folder, and without the arguments that some programs put into their names."""
    name = _ask(uuid, lambda _: pynvml.nvmlSystemGetProcessName(pid))
    return PurePath(name.partition(" -")[0]).name if name else None


def read_all(uuid: str) -> dict[str, float]:
    """Every reading that the device gives, by its name in the `telemetry` table."""
    answers = {name: _ask(uuid, reading) for name, reading in _READINGS.items()}
    return {name: value for name, value in answers.items() if value is not None}
