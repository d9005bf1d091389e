"""Brings timestamps from the program's encoders to the host, without ever waiting for the device.

Resolving a query that was never written can hang a device, and a program need not submit what it records. So
each encoder resolves its own, as its last commands, into its own blocks of one buffer. A snapshot copies
that buffer aside and clears it: what is not zero there has run.
"""

import weakref
from collections import deque
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.webgpu import native
from gpugauge.columns.arrays import Ints

BLOCK = 32  # slots: queries are resolved to multiples of 256 bytes
SLOTS_IN_SET = 4096  # WebGPU's limit
MOST_SLOTS = 16 * SLOTS_IN_SET
# Beyond this, timestamps stay where they are until a later snapshot.
_MOST_SNAPSHOTS = 256

Arrivals = tuple[Ints, NDArray[np.uint64], Ints]  # marks, their ticks, and a time before each was submitted


@dataclass(frozen=True)
class _Snapshot:
    buffer: Any
    reading: native.Reading
    earliest_ns: int
    # Blocks whose encoder and command buffer had gone. What this snapshot does not show of them never runs.
    orphans: list[int]


class Readback:
    """Lends blocks of timestamp slots to encoders, and gives back the timestamps that have run."""

    def __init__(self, device: Any) -> None:
        self.marks = np.zeros(MOST_SLOTS, np.int64)  # by slot
        self.more_marks: dict[int, list[int]] = {}  # those that share a slot with the one in `marks`
        self._device = device
        self._sets: dict[int, Any] = {}
        self._resolved = device.create_buffer(size=8 * MOST_SLOTS, usage="QUERY_RESOLVE|COPY_SRC|COPY_DST")
        self._free = list(range(MOST_SLOTS // BLOCK))[::-1]  # lowest first, so that snapshots stay small
        self._owners: dict[int, weakref.ref[Any]] = {}
        self._finished_ns = np.zeros(MOST_SLOTS // BLOCK, np.int64)
        self._running: deque[_Snapshot] = deque()
        self._spare: list[Any] = []
        self._taken_ns = perf_counter_ns()

    def claim(self, owner: object) -> int | None:
        """Lends a block until it has run or its owner is gone. Gives its first slot, or None if full."""
        try:
            block = self._free.pop()
        except IndexError:
            return None
        self._owners[block] = weakref.ref(owner)
        for slot in range(block * BLOCK, (block + 1) * BLOCK) if self.more_marks else ():
            self.more_marks.pop(slot, None)
        return block * BLOCK

    def query_set(self, slot: int) -> Any:
        which = slot // SLOTS_IN_SET
        if which not in self._sets:
            self._sets.setdefault(which, self._device.create_query_set(type="timestamp", count=SLOTS_IN_SET))
        return self._sets[which]

    def resolve(self, encoder: Any, first: int, count: int) -> None:
        encoder.resolve_query_set(
            self.query_set(first), first % SLOTS_IN_SET, count, self._resolved, 8 * first
        )
        self._finished_ns[first // BLOCK] = perf_counter_ns()

    def poll(self, wait: bool) -> list[Arrivals]:
        arrived = self._arrived()
        if wait or len(self._running) < _MOST_SNAPSHOTS:
            self._take_snapshot()
        if wait and self._running:
            native.wait(self._device, lambda: all(snapshot.reading.done() for snapshot in self._running))
            arrived += self._arrived()
        return arrived

    def _take_snapshot(self) -> None:
        earliest_ns, self._taken_ns = self._taken_ns, perf_counter_ns()
        owners = self._owners.copy()
        if not owners:
            return
        orphans = [block for block, owner in owners.items() if owner() is None]
        for block in orphans:
            del self._owners[block]
        size = 8 * BLOCK * (max(owners) + 1)
        self._spare = [buffer for buffer in self._spare if buffer.size >= size]
        buffer = (
            self._spare.pop()
            if self._spare
            else self._device.create_buffer(size=2 * size, usage="COPY_DST|MAP_READ")
        )
        encoder = self._device.create_command_encoder(label=native.OUR_LABEL)
        encoder.copy_buffer_to_buffer(self._resolved, 0, buffer, 0, size)
        encoder.clear_buffer(self._resolved, 0, size)
        self._device.queue.submit([encoder.finish()])
        self._running.append(_Snapshot(buffer, native.Reading(buffer, size), earliest_ns, orphans))

    def _arrived(self) -> list[Arrivals]:
        arrived = []
        if self._running:
            native.poll(self._device)
        while self._running and self._running[0].reading.done():
            arrived.append(self._read(self._running.popleft()))
        return arrived

    def _read(self, snapshot: _Snapshot) -> Arrivals:
        ticks = np.frombuffer(snapshot.reading.take(), np.uint64)
        self._spare.append(snapshot.buffer)
        slots = np.flatnonzero(ticks)
        marks = self.marks[slots]
        if self.more_marks:
            shared = [(slot, mark) for slot in slots.tolist() for mark in self.more_marks.get(slot, ())]
            more_slots, more_marks = np.array(shared, np.int64).reshape(-1, 2).T
            slots, marks = np.append(slots, more_slots), np.append(marks, more_marks)
        order = np.argsort(marks)
        slots, blocks = slots[order], slots[order] // BLOCK
        arrivals = marks[order], ticks[slots], np.maximum(self._finished_ns[blocks], snapshot.earliest_ns)
        # A block that has no owner by now is an orphan of this snapshot or of a later one.
        ran = [block for block in set(blocks.tolist()) if self._owners.pop(block, None)]
        self._free += sorted(ran + snapshot.orphans, reverse=True)
        return arrivals
