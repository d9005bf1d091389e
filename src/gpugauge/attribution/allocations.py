"""Pairs each allocation of GPU memory with its free, and gives rows of the `allocations` table."""

from collections.abc import Hashable
from typing import Literal

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrow import column, labels, same_label
from gpugauge.model.stacks import stack_column
from gpugauge.model.tables import ALLOCATION_KINDS, Batch
from gpugauge.model.trees import ROOT

USED, RESERVED, FAILED = range(len(ALLOCATION_KINDS))
# For an address, a size or a time that is not known.
NONE = -1


class Allocations:
    """The memory that one allocator of one process holds on one device. Tell it of events in their order.

    Times are made to rise strictly, by a nanosecond where need be, so that the rows keep that order.
    """

    def __init__(self, allocator: Literal["pytorch", "cuda"], device: int | None) -> None:
        self.now_ns = 0
        # Each is kind, address, bytes, stack and time of allocation, and when its row starts.
        self.live: dict[Hashable, tuple[int, int, int, int, int, int]] = {}
        self._allocator, self._device = allocator, device
        self._rows: list[tuple[int, ...]] = []  # as in `live`, with the row's end and the device's free bytes

    def allocate(self, time_ns: int, address: int, size: int, stack: int, seen: bool = True) -> None:
        """Unless it was `seen`, the memory was allocated at some time before."""
        self.free(time_ns, address)
        now_ns = self._advance(time_ns)
        self.live[address] = USED, address, size, stack, now_ns if seen else NONE, now_ns

    def free(self, time_ns: int, address: Hashable) -> None:
        if held := self.live.pop(address, None):
            self._rows.append((*held, self._advance(time_ns), NONE))

    def reserve(self, time_ns: int, total_bytes: int) -> None:
        """From now on the allocator holds this much from CUDA, in use or not."""
        held = self.live.get("reserved")
        if total_bytes != (held[2] if held else 0):
            now_ns = self._advance(time_ns)
            if held:
                self._rows.append((*held, now_ns, NONE))
            self.live["reserved"] = RESERVED, NONE, total_bytes, ROOT, NONE, now_ns

    def fail(self, time_ns: int, size: int, stack: int, free_bytes: int = NONE) -> None:
        now_ns = self._advance(time_ns)
        self._rows.append((FAILED, NONE, size, stack, now_ns, now_ns, now_ns, free_bytes))

    def cut(self, time_ns: int) -> None:
        """End a row for all that is still held. It goes on in a further row."""
        now_ns = self._advance(time_ns)
        self._rows += [(*held, now_ns, NONE) for held in self.live.values()]
        self.live = {key: (*held[:-1], now_ns) for key, held in self.live.items()}

    def take(self, from_ns: int = 0) -> Batch:
        """The rows that have ended since the last call, without what lies before `from_ns`."""
        rows, self._rows = np.array(self._rows, np.int64).reshape(-1, 8), []
        kind, address, size, stack, allocated, start, end, free = rows[rows[:, -2] >= from_ns].T
        device = np.full(len(kind), NONE if self._device is None else self._device, np.int32)
        columns = {
            "device": column(device, device == NONE),
            "allocator": same_label(self._allocator, len(kind)),
            "kind": labels(kind, ALLOCATION_KINDS),
            "start_ns": column(np.maximum(start, from_ns)),
            "end_ns": column(end),
            "allocated_ns": column(allocated, allocated < from_ns),
            "address": column(address, address == NONE),
            "bytes": column(size, size == NONE),
            "stack": stack_column(stack),
            "free_bytes": column(free, free == NONE),
        }
        return Batch("allocations", pa.table(columns))

    def _advance(self, time_ns: int) -> int:
        self.now_ns = max(time_ns, self.now_ns + 1)
        return self.now_ns
