"""Where nvprof's databases differ from Nsight Systems': their calls, ranges and devices."""

from collections.abc import Iterator
from uuid import UUID

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import only
from gpugauge.columns.arrow import column, integers
from gpugauge.columns.codes import relabelled
from gpugauge.importers.plumbing.arrays import Lookup
from gpugauge.importers.plumbing.sqlite import Database
from gpugauge.importers.protocol import NVIDIA, gpu
from gpugauge.model.source import Device, Source

ACTIVITY = "CUPTI_ACTIVITY_KIND_"
# nvprof stores a call as CUPTI's number for it. These are the ones that launch, wait or allocate.
_CALLS = {
    "RUNTIME": """
        cudaLaunch=13,213 cudaLaunchKernel=211,214 cudaLaunchCooperativeKernel=269,270 cudaGraphLaunch=311,312
        cudaMalloc=20 cudaMallocPitch=21 cudaFree=22 cudaMallocHost=25 cudaFreeHost=26 cudaHostAlloc=27
        cudaMallocManaged=206 cudaMemcpy=31,215 cudaMemcpy2D=32,216 cudaMemcpyToSymbol=39,223
        cudaMemcpyFromSymbol=40,224 cudaMemcpyAsync=41,225 cudaMemcpy2DAsync=44,228 cudaMemcpyPeerAsync=161
        cudaMemset=49,233 cudaMemsetAsync=51,235 cudaThreadSynchronize=126 cudaStreamSynchronize=131,239
        cudaEventSynchronize=137 cudaDeviceSynchronize=165
    """,
    "DRIVER": """
        cuLaunchKernel=307 cuCtxSynchronize=17 cuEventSynchronize=121 cuStreamSynchronize=126 cuMemAlloc=243
        cuMemFree=245 cuMemcpyHtoD=276 cuMemcpyHtoDAsync=277 cuMemcpyDtoH=278 cuMemcpyDtoHAsync=279
        cuMemcpyDtoD=280 cuMemcpyDtoDAsync=281
    """,
}
# The flags of a marker that opens a range, and of one that closes it.
_OPENS, _CLOSES = 2, 4
# Calls hold a thread's id as a signed number, and markers as an unsigned one.
_THREAD_BITS = 0xFFFFFFFF


def calls(database: Database) -> Iterator[pa.Table]:
    for api, listed in _CALLS.items():
        entries = (entry.split("=") for entry in listed.split())
        names = {int(cbid): name for name, cbids in entries for cbid in cbids.split(",")}
        for rows in database.parts(ACTIVITY + api, "cbid start end processId threadId correlationId"):
            name = relabelled(rows["cbid"], lambda cbid: names.get(cbid, f"{api.lower()} call {cbid}"))  # noqa: B023
            yield pa.table(
                {
                    "pid": rows["processId"],
                    "thread": column(integers(rows["threadId"]) & _THREAD_BITS),
                    "name": name,
                    "start_ns": rows["start"],
                    "end_ns": rows["end"],
                    "correlation": rows["correlationId"],
                }
            )


def ranges(database: Database, strings: Lookup) -> Iterator[pa.Table]:
    """NVTX ranges, each stored as two markers with one id. A marker's objectId holds its pid and thread."""
    markers = database.whole(f"{ACTIVITY}MARKER", "flags timestamp id name", blobs="objectId")
    opening, closing = (only(markers, integers(markers["flags"], 0) & flag > 0) for flag in (_OPENS, _CLOSES))
    owners = b"".join((owner or b"")[:8].ljust(8, b"\0") for owner in opening["objectId"].to_pylist())
    pid, thread = np.frombuffer(owners, "<u4").reshape(-1, 2).T.astype(np.int64)
    yield pa.table(
        {
            "pid": column(pid, pid == 0),
            "thread": column(thread),
            "name": strings.values("value", opening["name"]),
            "start_ns": opening["timestamp"],
            "end_ns": Lookup(closing).values("timestamp", opening["id"]),
        }
    )


def describe(database: Database, source: Source, strings: Lookup) -> None:
    source.format, source.api = "nvprof", "CUDA"
    gpus = database.whole(f"{ACTIVITY}DEVICE", "id globalMemorySize name", blobs="uuid")
    source.devices = [
        nvidia_gpu(row["id"], name, _uuid(row["uuid"]), row["globalMemorySize"])
        for row, name in zip(gpus.to_pylist(), strings.values("value", gpus["name"]).to_pylist(), strict=True)
    ]


def nvidia_gpu(
    index: int, name: str | None, uuid: str | None, memory_bytes: int | None, driver: str | None = None
) -> Device:
    uuid = uuid and f"GPU-{uuid.removeprefix('GPU-')}"
    return gpu(NVIDIA, index=index, name=name, uuid=uuid, driver=driver, memory_bytes=memory_bytes or None)


def _uuid(stored: bytes | None) -> str | None:
    return str(UUID(bytes=stored)) if stored and len(stored) == 16 else None
