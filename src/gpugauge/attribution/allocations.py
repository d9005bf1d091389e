"""Pairs each allocation of GPU memory with its free, and gives rows of the `allocations` table."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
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
# The curves of a timeline get the highest and the last value in each stretch of this length.
_READING_NS = 2_000_000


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
        self._totals = [0, 0]
        self._levels: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def allocate(self, time_ns: int, address: int, size: int, stack: int, seen: bool = True) -> None:
        """Unless it was `seen`, the memory was allocated at some time before."""
        self.free(time_ns, address)
        now_ns = self._change(time_ns, USED, size)
        self.live[address] = USED, address, size, stack, now_ns if seen else NONE, now_ns

    def free(self, time_ns: int, address: Hashable) -> None:
        if held := self.live.pop(address, None):
            self._rows.append((*held, self._change(time_ns, held[0], -held[2]), NONE))

    def reserve(self, time_ns: int, total_bytes: int) -> None:
        """From now on the allocator holds this much from CUDA, in use or not."""
        if change := total_bytes - self._totals[RESERVED]:
            now_ns = self._change(time_ns, RESERVED, change)
            if held := self.live.get("reserved"):
                self._rows.append((*held, now_ns, NONE))
            self.live["reserved"] = RESERVED, NONE, total_bytes, ROOT, NONE, now_ns

    def fail(self, time_ns: int, size: int, stack: int, free_bytes: int = NONE) -> None:
        now_ns = self.now_ns = max(time_ns, self.now_ns + 1)
        self._rows.append((FAILED, NONE, size, stack, now_ns, now_ns, now_ns, free_bytes))

    def cut(self, time_ns: int) -> None:
        """End a row for all that is still held. It goes on in a further row."""
        now_ns = self.now_ns = max(time_ns, self.now_ns + 1)
        self._rows += [(*held, now_ns, NONE) for held in self.live.values()]
        self.live = {key: (*held[:-1], now_ns) for key, held in self.live.items()}

    def take(self, from_ns: int = 0) -> Iterator[Batch]:
        """The rows that have ended since the last call, and the curves. What is before `from_ns` is cut."""
        if self._rows:
            rows, self._rows = np.array(self._rows, np.int64), []
            kind, address, size, stack, allocated, start, end, free = rows[rows[:, -2] >= from_ns].T
            columns = {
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
            yield self._batch("allocations", columns)
        while self._levels:
            of_kind, levels = self._levels.popitem()
            yield self._curve(ALLOCATION_KINDS[of_kind], levels, from_ns)

    def _change(self, time_ns: int, kind: int, change: int) -> int:
        now_ns = self.now_ns = time_ns if time_ns > self.now_ns else self.now_ns + 1
        total = self._totals[kind] = self._totals[kind] + change
        self._levels[kind].append((now_ns, total))
        return now_ns

    def _curve(self, kind: str, levels: list[tuple[int, int]], from_ns: int) -> Batch:
        time_ns, total = np.array(levels, np.int64).T
        time_ns = np.maximum(time_ns, from_ns)
        stretch = time_ns // _READING_NS
        last = np.flatnonzero(np.diff(stretch, append=-1))
        kept = np.union1d(last, np.lexsort((total, stretch))[last])
        columns = {
            "time_ns": column(time_ns[kept]),
            "name": same_label(f"{self._allocator}_{kind}_bytes", len(kept)),
            "value": column(total[kept].astype(np.float64)),
        }
        return self._batch("telemetry", columns)

    def _batch(self, table: str, columns: dict[str, pa.Array]) -> Batch:
        rows = pa.table(columns)
        if self._device is not None:
            rows = rows.append_column("device", column(np.full(len(rows), self._device, np.int32)))
        return Batch(table, rows)
