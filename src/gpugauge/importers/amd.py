"""What rocprof's CSV and JSON have in common."""

import re

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import label_codes, same_label, triples
from gpugauge.columns.labelling import relabelled
from gpugauge.model.source import VENDORS

VENDOR_ID = 0x1002
VENDOR = VENDORS[VENDOR_ID]
NO_WORK = (
    "The trace holds no kernels. Record it with: rocprofv3 --kernel-trace --hip-runtime-trace -- PROGRAM"
)

_DESCRIPTOR_SUFFIX = re.compile(r"(\.kd| \[clone \.kd\]| \(\.kd\))$")


def kernel_name(symbol: str) -> str:
    """Without the suffix of the kernel descriptor, which is what rocprof names."""
    return _DESCRIPTOR_SUFFIX.sub("", symbol)


def launch_shape(work_items: Ints, block: Ints) -> dict[str, pa.Array]:
    """`grid` and `block` from arrays of shape (rows, 3). rocprof's grid counts work-items, ours blocks."""
    unknown = (block.min(axis=1) < 1) | (work_items.min(axis=1) < 0)
    return {
        "grid": triples(-(-work_items // np.maximum(block, 1)), unknown),
        "block": triples(block, unknown),
    }


def queue_names(queues: pa.Array) -> pa.DictionaryArray:
    return relabelled(queues, "queue {}".format)


def copy_columns(operations: pa.Array) -> dict[str, pa.Array]:
    """From names such as MEMORY_COPY_HOST_TO_DEVICE. Copies run on engines of their own, not on a queue."""
    direction = relabelled(operations, _direction)
    return {
        "name": relabelled(operations, lambda text: f"Memcpy {_direction(text) or text}"),
        "queue": relabelled(direction, "copies {}".format),
        "direction": direction,
        "kind": same_label("copy", len(operations)),
    }


def copying_agent(copies: dict[str, pa.Array], origin: Ints, destination: Ints) -> Ints:
    """The GPU's end of each copy, or -1 for a copy from host to host, which is not GPU work."""
    codes, names = label_codes(copies["direction"])
    direction = np.array([*names, ""])[codes]
    return np.select([direction == "HtoH", direction == "HtoD"], [-1, destination], origin)


def _direction(operation: str) -> str | None:
    ends = re.search("(HOST|DEVICE)_TO_(HOST|DEVICE)", operation.upper())
    return f"{ends[1][0]}to{ends[2][0]}" if ends else None
