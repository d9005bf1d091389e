"""Timestamp queries, and what a queue's ticks mean."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import c_uint64, pointer
from typing import TYPE_CHECKING

from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.handles import address_of
from gpugauge.backends.vulkan.native import constants as c
from gpugauge.backends.vulkan.native import structs as s
from gpugauge.backends.vulkan.native.loader import bare_argument
from gpugauge.backends.vulkan.queries import QueryPool
from gpugauge.model.errors import UnavailableError

if TYPE_CHECKING:
    from gpugauge.backends.graphics.ticks import Ticks

Writer = Callable[[object, int, object, int], None]  # command buffer, stage, pool and query

# Written when all earlier commands have ended, so consecutive timestamps share the time without overlap.
STAGE = c.PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
# In a multiview render pass a timestamp uses up one query for each view. This leaves room for stereo.
_VIEWS = 2
WITH_AVAILABILITY = c.QUERY_RESULT_64_BIT | c.QUERY_RESULT_WITH_AVAILABILITY_BIT


def check_timestamps(on: LogicalDevice) -> None:
    physical = on.physical
    if not on.queue_family.timestamp_bits:
        others = [f.index for f in physical.families if f.timestamp_bits and (f.graphics or f.compute)]
        advice = f"Use a queue of one of the families {others}." if others else "No other family has them."
        raise UnavailableError(f"Queue family {on.family} of {physical.name} has no timestamps. {advice}")
    if not 0 < physical.tick_ns < math.inf:
        raise UnavailableError(
            f"{physical.name} gives {physical.tick_ns} ns as its timestampPeriod, so its timestamps cannot "
            "be turned into times. Try another driver."
        )


class Timestamps(QueryPool):
    """A pool of `count` timestamp queries."""

    spacing = _VIEWS

    def __init__(self, on: LogicalDevice, count: int = 2) -> None:
        super().__init__(on, count)
        check_timestamps(on)
        with self._acquiring() as owned:
            self._create(c.QUERY_TYPE_TIMESTAMP, spacing=self.spacing)
            self.bare_write = bare_writer(on, owned)

    def write(self, commands: object, index: int) -> None:
        query = self._checked(index) * self.spacing
        handle = bare_argument(address_of(commands, "VkCommandBuffer"))
        self.bare_write(handle, STAGE, bare_argument(self.handle), query)

    def bare_places(self) -> list[tuple[object, int]]:
        """The pool and query of each timestamp, as a bare vkCmdWriteTimestamp takes them."""
        pool = bare_argument(self.handle)
        return [(pool, index * self.spacing) for index in range(self.count)]

    def ticks(self, count: int | None = None) -> "Ticks":
        """The first `count` timestamps, or all, of work that is known to have ended."""
        import numpy as np

        def fetch() -> "Ticks | None":
            _, data = self._fetch(0, self._first(count) * self.spacing, 16, WITH_AVAILABILITY)
            rows = np.frombuffer(data, np.uint64).reshape(-1, 2)[:: self.spacing]
            return rows[:, 0] if rows[:, 1].all() else None

        return self._await(fetch)

    def elapsed_ns(self, first: int = 0, last: int = 1) -> float:
        """Wait for the queue, and give the time between two timestamps, which must be less than one wrap."""
        self.on.finish()
        ticks = self.ticks(max(self._checked(first), self._checked(last)) + 1)
        difference = (int(ticks[last]) - int(ticks[first])) % (1 << self.on.queue_family.timestamp_bits)
        return difference * self.on.physical.tick_ns


def bare_writer(on: LogicalDevice, owned: ExitStack) -> Writer:
    """vkCmdWriteTimestamp for hot paths, with handles from `bare_argument`. It lasts as long as `owned`."""
    write: Writer = on.vk.bare("vkCmdWriteTimestamp")
    if not on.physical.stamps_late:
        return write
    # lavapipe takes a wait for an event as a full flush. A barrier would not be allowed in a render pass.
    event = on.make(owned, s.EventCreateInfo())
    on.execute(lambda commands: on.vk.vkCmdSetEvent(address_of(commands, "VkCommandBuffer"), event, STAGE))
    wait, events = on.vk.bare("vkCmdWaitEvents"), pointer(c_uint64(event))

    def write_and_wait(commands: object, stage: int, pool: object, query: int) -> None:
        write(commands, stage, pool, query)
        wait(commands, 1, events, STAGE, STAGE, 0, None, 0, None, 0, None)

    return write_and_wait
