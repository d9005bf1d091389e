"""Writes timestamps into WebGPU commands, and reads them back."""

import functools
from typing import Any

import numpy as np

from gpugauge.backends.graphics.ticks import TickAxis, Ticks
from gpugauge.backends.webgpu import native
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
