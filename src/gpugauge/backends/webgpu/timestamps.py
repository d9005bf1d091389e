"""Writes timestamps into WebGPU commands, and reads them back: at once to measure, and later to record."""

import functools
import weakref
from collections import deque
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.graphics.ticks import TickAxis, Ticks
from gpugauge.backends.webgpu import native
from gpugauge.columns.arrays import Ints
from gpugauge.model.errors import DeviceError, UnavailableError

Slot = tuple[Any, int]  # a query set, and an index into it

_SLOTS_IN_SET = 1024
_DOES_NOTHING = "@compute @workgroup_size(1) fn main() {}"


def is_encoder(commands: Any) -> bool:
    return hasattr(commands, "begin_compute_pass")


class Writer:
    """Puts timestamps into command encoders and passes.

    Where `needs_passes`, only the two ends of a pass that does work can be timed. On Apple silicon, a
    submission with a timestamp in its encoder never completes, and an empty pass reads 0.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._features = device, device.features
        self.needs_passes = native.is_metal(device)
        # Once it has drawn anything, lavapipe leaves timestamps to its rasteriser's threads, which take them
        # at any time during a later dispatch. So each is followed by two writes of one that nobody reads:
        # wgpu resets that query between the two, and the reset waits for those threads.
        self.stamps_late = native.is_lavapipe(device) and not self.needs_passes
        self._unread = device.create_query_set(type="timestamp", count=1) if self.stamps_late else None

    def needs_one_call(self, commands: Any) -> bool:
        return not self.stamps_late and self._has_feature(commands)

    def write(self, commands: Any, slot: Slot) -> None:
        self._write(commands, slot)
        if self.stamps_late and not hasattr(commands, "draw"):  # a render pass may write each query only once
            self._write(commands, (self._unread, 0))
            self._write(commands, (self._unread, 0))

    def _has_feature(self, commands: Any) -> bool:
        feature = native.IN_ENCODERS if is_encoder(commands) else native.IN_PASSES
        return feature in self._features and not self.needs_passes

    @functools.cached_property
    def _least_work(self) -> Any:
        stage = {"module": self._device.create_shader_module(code=_DOES_NOTHING), "entry_point": "main"}
        return self._device.create_compute_pipeline(layout="auto", compute=stage)

    def _write(self, commands: Any, slot: Slot) -> None:
        if self._has_feature(commands):
            native.write_timestamp(commands, *slot)
        elif is_encoder(commands):
            # Standard WebGPU has timestamps only at the ends of a pass.
            writes = {"query_set": slot[0], "end_of_pass_write_index": slot[1]}
            stamped = type(commands).begin_compute_pass(commands, timestamp_writes=writes)
            if self.needs_passes:  # Metal may run it beside other passes, so it suits only an idle device
                stamped.set_pipeline(self._least_work)
                stamped.dispatch_workgroups(1)
            stamped.end()
        elif self.needs_passes:
            raise UnavailableError("Metal cannot time a scope inside a pass. Put it around the whole pass.")
        else:
            raise UnavailableError(
                f'A scope inside a pass needs the device feature "{native.IN_PASSES}". '
                "Request it, or put the scope around the whole pass."
            )


def pass_writes(query_set: Any, first: int) -> dict[str, Any]:
    """The `timestamp_writes` of a pass that takes two slots in a row."""
    return {
        "query_set": query_set,
        "beginning_of_pass_write_index": first,
        "end_of_pass_write_index": first + 1,
    }


def tick_axis(device: Any) -> TickAxis:
    """The converter of a device's ticks. wgpu does not tell how many bits they have."""
    return TickAxis(None, native.timestamp_period_ns(device))


class Slots:
    """As many timestamp slots as are asked for, numbered from 0 until they are cleared for reuse."""

    def __init__(self, device: Any, slots_in_set: int = _SLOTS_IN_SET) -> None:
        self.used = 0
        self._device = device
        self._slots_in_set = slots_in_set
        self._sets: list[Any] = []

    def take(self) -> Slot:
        if self.used == len(self._sets) * self._slots_in_set:
            self._sets.append(self._device.create_query_set(type="timestamp", count=self._slots_in_set))
        which, index = divmod(self.used, self._slots_in_set)
        self.used += 1
        return self._sets[which], index

    def fits_pair(self) -> bool:
        """Whether the next two lie in one query set, as those of a pass must."""
        return (self.used + 1) % self._slots_in_set != 0

    def read(self) -> Ticks:
        """Waits for the ticks of all slots, gives them, and frees the slots."""
        count, self.used = self.used, 0
        ticks = np.frombuffer(native.read_queries(self._device, self._sets, count), np.uint64)
        if not ticks.all():
            raise DeviceError(
                f"{self._device.adapter.info['device']} gave 0 for {np.count_nonzero(ticks == 0):,} of "
                f"{len(ticks):,} timestamps, so it has no usable time. Update its driver, or try another API."
            )
        return ticks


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
    """Lends blocks of timestamp slots to the program's encoders, and gives back those that have run.

    Resolving a query that was never written can hang a device, and a program need not submit what it records.
    So each encoder resolves its own, as its last commands, into its own blocks of one buffer. A snapshot
    copies that buffer aside and clears it, without waiting for the device: what is not zero there has run.
    """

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
        queries = self.query_set(first), first % SLOTS_IN_SET, count
        encoder.resolve_query_set(*queries, self._resolved, 8 * first)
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
        self._spare = self._spare or [self._device.create_buffer(size=2 * size, usage="COPY_DST|MAP_READ")]
        buffer = self._spare.pop()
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
