"""The layouts of CUPTI's activity records. A test checks them against the headers of every release."""

import functools
from enum import IntEnum

import numpy as np

from gpugauge.model.errors import UnavailableError


class Kind(IntEnum):
    MEMCPY = 1
    MEMSET = 2
    KERNEL = 3  # traced one at a time
    DRIVER = 4
    RUNTIME = 5
    CONCURRENT_KERNEL = 10
    MARKER = 12
    MEMCPY2 = 22  # between devices


MARKER_START, MARKER_END = 2, 4
# By CUpti_ActivityMemcpyKind. Arrays live on the device.
DIRECTIONS = {1: "HtoD", 2: "DtoH", 3: "HtoD", 4: "DtoH", 9: "HtoH", 10: "PtoP"} | dict.fromkeys(
    range(5, 9), "DtoD"
)

# Field: (type, offset, its name in the header). Releases only append, so these hold for all of them.
_RAN = {"start": ("i8", 16, "start"), "end": ("i8", 24, "end")}
_TRANSFER = _RAN | {
    "bytes": ("i8", 8, "bytes"),
    "device": ("u4", 32, "deviceId"),
    "context": ("u4", 36, "contextId"),
    "stream": ("u4", 40, "streamId"),
    "correlation": ("u4", 44, "correlationId"),
    "graph": ("u4", 72, "graphId"),
}
_COPY = _TRANSFER | {"copy_kind": ("u1", 4, "copyKind")}
FIELDS = {
    "Kernel": _RAN
    | {
        "registers": ("u2", 6, "registersPerThread"),
        "device": ("u4", 40, "deviceId"),
        "context": ("u4", 44, "contextId"),
        "stream": ("u4", 48, "streamId"),
        "grid": ("3i4", 52, "gridX"),
        "block": ("3i4", 64, "blockX"),
        "static_shared": ("i4", 76, "staticSharedMemory"),
        "dynamic_shared": ("i4", 80, "dynamicSharedMemory"),
        "correlation": ("u4", 92, "correlationId"),
        "name": ("u8", 104, "name"),
        "graph": ("u4", 156, "graphId"),
    },
    "Memcpy": _COPY,
    "MemcpyPtoP": _COPY | {"correlation": ("u4", 60, "correlationId"), "graph": ("u4", 80, "graphId")},
    "Memset": _TRANSFER,
    "API": {
        "kind": ("u4", 0, "kind"),
        "function": ("u4", 4, "cbid"),
        "start": ("i8", 8, "start"),
        "end": ("i8", 16, "end"),
        "thread": ("u4", 28, "threadId"),
        "correlation": ("u4", 32, "correlationId"),
    },
    "Marker": {
        "flags": ("u4", 4, "flags"),
        "time": ("i8", 8, "timestamp"),
        "id": ("u4", 16, "id"),
        "thread": ("u4", 28, "objectId.pt.threadId"),
        "name": ("u8", 40, "name"),
    },
}
STRUCT_OF = {
    Kind.KERNEL: "Kernel",
    Kind.CONCURRENT_KERNEL: "Kernel",
    Kind.MEMCPY: "Memcpy",
    Kind.MEMCPY2: "MemcpyPtoP",
    Kind.MEMSET: "Memset",
    Kind.DRIVER: "API",
    Kind.RUNTIME: "API",
    Kind.MARKER: "Marker",
}

# The bytes of each record, in the order of FIELDS.
SIZES = {
    "12.6": (208, 88, 96, 88, 40, 56),
    "12.8": (208, 96, 96, 88, 40, 56),
    "12.9": (208, 96, 96, 88, 40, 56),
    "13.0": (216, 96, 96, 88, 40, 56),
    "13.1": (224, 96, 96, 88, 40, 56),
    "13.2": (224, 96, 96, 88, 40, 56),
    "13.3": (232, 96, 96, 88, 40, 56),
    "13.4": (248, 112, 96, 104, 40, 56),
    "13.5": (248, 112, 112, 104, 40, 56),
}


@functools.cache
def layouts(release: str) -> dict[str, np.dtype[np.void]]:
    """The numpy type of each struct in a release of CUPTI."""
    if release not in SIZES:
        raise UnavailableError(
            f"CUPTI {release} is not one whose records gpugauge can read ({', '.join(SIZES)}). "
            "Upgrade gpugauge, or use a CUDA library that brings one of those."
        )
    return {
        struct: np.dtype(
            {
                "names": list(fields),
                "formats": [field[0] for field in fields.values()],
                "offsets": [field[1] for field in fields.values()],
                "itemsize": size,
            }
        )
        for (struct, fields), size in zip(FIELDS.items(), SIZES[release], strict=True)
    }
