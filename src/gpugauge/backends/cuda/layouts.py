"""The fields of CUPTI's activity records. A test checks them against the headers of every release."""

from enum import IntEnum

import numpy as np

from gpugauge.probe.protocol import RECORD_BYTES


class Kind(IntEnum):
    MEMCPY = 1
    MEMSET = 2
    KERNEL = 3  # traced one at a time
    DRIVER = 4
    RUNTIME = 5
    CONCURRENT_KERNEL = 10
    MEMCPY2 = 22  # between devices
    UNIFIED_MEMORY_COUNTER = 25


# CUPTI's domains of callbacks. The key of a function's name is its domain in the high half, and its number.
DOMAINS = {Kind.DRIVER: 1, Kind.RUNTIME: 2}
# By CUpti_ActivityMemcpyKind. Arrays live on the device. Migrations number their first two directions alike.
DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoD", 4: "DtoH", 9: "HtoH", 10: "PtoP"} | dict.fromkeys(
    range(5, 9), "DtoD"
)
PAGEABLE, PINNED = 1, 2  # CUpti_ActivityMemoryKind

# Field: (type, offset, its name in the header). Releases only append, so these hold for all of them.
_RAN = {"start": ("i8", 16, "start"), "end": ("i8", 24, "end")}
_TRANSFER = _RAN | {
    "bytes": ("i8", 8, "bytes"),
    "device": ("u4", 32, "deviceId"),
    "stream": ("u4", 40, "streamId"),
    "correlation": ("u4", 44, "correlationId"),
    "node": ("u8", 64, "graphNodeId"),
    "graph": ("u4", 72, "graphId"),
}
_COPY = _TRANSFER | {
    "copy_kind": ("u1", 4, "copyKind"),
    "from_memory": ("u1", 5, "srcKind"),
    "to_memory": ("u1", 6, "dstKind"),
}
FIELDS = {
    "Kernel": _RAN
    | {
        "registers": ("u2", 6, "registersPerThread"),
        "device": ("u4", 40, "deviceId"),
        "stream": ("u4", 48, "streamId"),
        "grid": ("3i4", 52, "gridX"),
        "block": ("3i4", 64, "blockX"),
        "static_shared": ("i4", 76, "staticSharedMemory"),
        "dynamic_shared": ("i4", 80, "dynamicSharedMemory"),
        "local_bytes": ("u4", 84, "localMemoryPerThread"),
        "correlation": ("u4", 92, "correlationId"),
        "name": ("u8", 104, "name"),  # the probe puts a key in place of the pointer
        "shared_executed": ("u4", 140, "sharedMemoryExecuted"),
        "node": ("u8", 144, "graphNodeId"),
        "graph": ("u4", 156, "graphId"),
    },
    "Memcpy": _COPY,
    "MemcpyPtoP": _COPY
    | {
        "correlation": ("u4", 60, "correlationId"),
        "node": ("u8", 72, "graphNodeId"),
        "graph": ("u4", 80, "graphId"),
    },
    "Memset": _TRANSFER,
    "UnifiedMemoryCounter": _RAN
    | {
        "copy_kind": ("u4", 4, "counterKind"),
        "bytes": ("i8", 8, "value"),
        "from": ("u4", 40, "srcId"),
        "to": ("u4", 44, "dstId"),
    },
    "API": {
        "kind": ("u4", 0, "kind"),
        "function": ("u4", 4, "cbid"),
        "start": ("i8", 8, "start"),
        "end": ("i8", 16, "end"),
        "thread": ("u4", 28, "threadId"),
        "correlation": ("u4", 32, "correlationId"),
    },
}
STRUCT_OF = {
    Kind.KERNEL: "Kernel",
    Kind.CONCURRENT_KERNEL: "Kernel",
    Kind.MEMCPY: "Memcpy",
    Kind.MEMCPY2: "MemcpyPtoP",
    Kind.MEMSET: "Memset",
    Kind.UNIFIED_MEMORY_COUNTER: "UnifiedMemoryCounter",
    Kind.DRIVER: "API",
    Kind.RUNTIME: "API",
}
# The numpy type of each struct, as the probe hands it over.
LAYOUTS: dict[str, np.dtype[np.void]] = {
    struct: np.dtype(
        {
            "names": list(fields),
            "formats": [field[0] for field in fields.values()],
            "offsets": [field[1] for field in fields.values()],
            "itemsize": RECORD_BYTES,
        }
    )
    for struct, fields in FIELDS.items()
}
