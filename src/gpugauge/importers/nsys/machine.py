"""What an export says about its host, GPUs and processes. Its environment and command lines are not read."""

from pathlib import PureWindowsPath

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.codes import map_rows
from gpugauge.importers.plumbing.decimals import LARGEST
from gpugauge.importers.plumbing.sqlite import Database
from gpugauge.model.source import VENDORS, Clock, Device, Process, Source

_NVIDIA = 0x10DE


def describe(database: Database, source: Source, used_devices: list[int]) -> None:
    facts = dict(database.rows("TARGET_INFO_SYSTEM_ENV", "", "name value"))
    source.host = facts.get("Hostname")
    source.os = facts.get("OsDescription")
    source.architecture = facts.get("CpuArchitecture")
    source.cores = _number(facts.get("CpuCores"))
    source.api = "CUDA"
    if version := _number(facts.get("CudaDriverVersion")):
        source.api_version = f"{version // 1000}.{version % 1000 // 10}"
    programs = database.rows("PROCESSES", "pid", "name")
    source.processes = [Process(pid, PureWindowsPath(path).name) for pid, path in programs if pid and path]
    gpus = {row[0]: row[1:] for row in database.rows("TARGET_INFO_GPU", "id totalMemory", "name uuid")}
    source.devices = [
        nvidia_gpu(index, name, uuid, memory_bytes, facts.get("NvDriverVersion"))
        for index in used_devices
        for memory_bytes, name, uuid in [gpus.get(index, (None, None, None))]
    ]
    for (started_ns,) in database.rows("TARGET_INFO_SESSION_START_TIME", "utcEpochNs")[:1]:
        if started_ns and 0 < started_ns < LARGEST:
            domain = source.host and f"unix {source.host}"
            source.clock = Clock(domain=domain, origin_ns=started_ns, origin_unix_ns=started_ns)


def nvidia_gpu(
    index: int, name: str | None, uuid: str | None, memory_bytes: int | None, driver: str | None = None
) -> Device:
    return Device(
        index=index,
        name=name,
        uuid=uuid and f"GPU-{uuid.removeprefix('GPU-')}",
        vendor=VENDORS[_NVIDIA],
        vendor_id=_NVIDIA,
        driver=driver,
        memory_bytes=memory_bytes or None,
    )


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 10 else None


class GpuNumbers:
    """From a process's own device numbers, which CUDA_VISIBLE_DEVICES shifts, to the machine's."""

    def __init__(self, database: Database) -> None:
        rows = database.rows("TARGET_INFO_CUDA_DEVICE", "pid cudaId gpuId")
        self._of_process = {(pid, own): gpu for pid, own, gpu in rows if gpu is not None}
        rows = database.rows("TARGET_INFO_GPU", "cuDevice id")
        self._of_any = {own: gpu for own, gpu in rows if gpu is not None}
        if len(self._of_any) < len(rows):
            self._of_any = {}

    def of(self, pid: pa.Array, device: pa.ChunkedArray) -> NDArray[np.int32]:
        def gpu(pid: int | None, own: int | None) -> int:
            found: int = self._of_process.get((pid, own), self._of_any.get(own, own or 0))
            return found % (1 << 31)

        return map_rows(gpu, pa.chunked_array([pid]), device)
