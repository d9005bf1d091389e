"""Query pools: what all kinds share, pipeline statistics, and timestamps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_uint64, create_string_buffer, pointer
from struct import iter_unpack
from typing import TYPE_CHECKING, Any, Self, TypeVar

from gpugauge.backends.graphics import Closing, wait_for
from gpugauge.backends.graphics.counters import STATISTICS, as_column
from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.device import CommandBuffer, LogicalDevice
from gpugauge.backends.vulkan.functions import address_of, bare_argument
from gpugauge.backends.vulkan.physical import STATISTICS_FEATURE, Requirements
from gpugauge.model.errors import DeviceError, InputError, UnavailableError

if TYPE_CHECKING:
    from numpy.typing import NDArray

T = TypeVar("T")
Results = dict[str, Sequence[Any]]  # for each counter, a value for each query
Values = dict[str, "NDArray[Any]"]  # the same as arrays

MOST_QUERIES = 1 << 20
# Once the work has ended, its results are due at once. This is only grace for a driver that posts them late.
_RESULT_SECONDS = 2.0


class QueryPool(Closing):
    """`count` queries of one kind. Entering it resets them, and leaving it releases all that it took."""

    def __init__(self, on: LogicalDevice, count: int) -> None:
        if not 0 < count <= MOST_QUERIES:
            raise InputError(f"A pool holds from 1 to {MOST_QUERIES:,} queries, not {count!r}.")
        self.on, self.count = on, count
        self._owned = ExitStack()
        self._handle = 0

    @contextmanager
    def _acquiring(self) -> Iterator[ExitStack]:
        try:
            yield self._owned
        except BaseException:
            self.close()
            raise

    def _create(self, query_type: int, then: Any = None, *, spacing: int = 1, statistics: int = 0) -> None:
        self._spacing = spacing
        info = s.QueryPoolCreateInfo(
            then, queryType=query_type, queryCount=self.count * spacing, pipelineStatistics=statistics
        )
        self._handle = self.on.make(self._owned, info)

    def detach(self) -> ExitStack:
        """Hand the duty of releasing the pool to the caller."""
        return self._owned.pop_all()

    def _check_open(self) -> None:
        self.on.check_open()
        if not self._handle:
            raise InputError(f"This {type(self).__name__} has been closed. Make a new one.")

    @property
    def handle(self) -> int:
        self._check_open()
        return self._handle

    def reset(self, count: int | None = None) -> None:
        """Make the first `count` queries, or all, usable again. It waits for the queue."""
        self.on.execute(lambda commands: self.record_reset(commands, count))

    def record_reset(self, commands: object, count: int | None = None) -> None:
        """Records `reset` as a command, which must stand outside a render pass."""
        queries = self._first(count) * self._spacing
        self.on.vk.vkCmdResetQueryPool(address_of(commands), self.handle, 0, queries)

    def _first(self, count: int | None) -> int:
        return self.count if count is None else self._checked(count - 1) + 1

    def _checked(self, index: int) -> int:
        if not 0 <= index < self.count:
            raise InputError(f"There is no query {index} in a pool of {self.count}. Raise count=.")
        return index

    def _fetch(
        self, first: int, count: int, stride: int, flags: int = 0, fill: int = 0
    ) -> tuple[bool, bytes]:
        """Whether all of some queries have results, and `stride` bytes of each, written over `fill`."""
        on, size = self.on, count * stride
        data = create_string_buffer(bytes([fill]) * size, size)
        code = on.vk.vkGetQueryPoolResults(on.handle, self.handle, first, count, size, data, stride, flags)
        return code == c.Result.SUCCESS, data.raw

    def _await(self, fetch: Callable[[], T | None]) -> T:
        """Calls `fetch` until it gives something, which is due at once since the work has ended."""
        found = wait_for(fetch, min(_RESULT_SECONDS, self.on.deadline))
        if found is None:
            raise DeviceError(
                f"{self.on.physical.name} finished the work, but vkGetQueryPoolResults still gives "
                "VK_NOT_READY. Check that every command buffer that holds a scope or a query was run."
            )
        return found

    def close(self) -> None:
        self._handle = 0
        self.on.release(self.detach())

    def __enter__(self) -> Self:
        with self._acquiring():
            self.reset()
        return self


class CountingPool(QueryPool):
    """Queries that count what happens between `begin` and `end`. Those of one pool cannot nest."""

    passes = 1

    def begin(self, commands: object, index: int = 0) -> None:
        self.on.vk.vkCmdBeginQuery(address_of(commands), self.handle, self._checked(index), 0)

    def end(self, commands: object, index: int = 0) -> None:
        self.on.vk.vkCmdEndQuery(address_of(commands), self.handle, self._checked(index))

    def submit(self, commands: object, pass_index: int = 0) -> None:
        """Submit a finished command buffer for one pass, and wait for it."""
        if not 0 <= pass_index < self.passes:
            raise InputError(f"These counters take passes 0 to {self.passes - 1}; there is no {pass_index}.")
        self._submit(address_of(commands), pass_index)
        self.on.finish()

    def _submit(self, commands: int, pass_index: int) -> None:
        self.on.submit(commands)

    def read(self, count: int | None = None) -> Values:
        """Wait for the queue, and give the results of the first `count` queries, or of all."""
        self.on.finish()
        results = self._await(lambda: self.results(0, self._first(count)))
        return {name: as_column(values) for name, values in results.items()}

    def results(self, first: int, count: int) -> Results | None:
        """The results of some queries, or None if one of them has none yet. It does not wait."""
        raise NotImplementedError

    def run(self, workload: Callable[[Any], object]) -> dict[str, Any]:
        """Count what `workload(command_buffer)` records. It is recorded once and submitted for each pass."""
        self.reset(1)
        with self.on.holding() as owned:
            commands = CommandBuffer(self.on, owned)
            commands.begin(once=False)
            self.begin(commands.handle)
            workload(commands.argument)
            self.end(commands.handle)
            commands.end()
            for pass_index in range(self.passes):
                self.submit(commands.handle, pass_index)
        return {name: values.item() for name, values in self.read(1).items()}


class PipelineStatistics(CountingPool):
    """Counts of vertices, primitives and shader invocations: those in `names`, or all that the queue has."""

    NEEDS = Requirements(features=(STATISTICS_FEATURE,))

    def __init__(self, on: LogicalDevice, names: Sequence[str] | None = None, count: int = 1) -> None:
        super().__init__(on, count)
        on.require("Pipeline statistics", self.NEEDS)
        offered = self.offered(on)
        if names is not None and not (names and set(names) <= set(offered)):
            raise InputError(f"Choose pipeline statistics from: {', '.join(offered)}. Got {names!r}.")
        # Results come in the order of the flag bits, which is that of the table.
        self.names = [name for name in offered if names is None or name in names]
        flags = sum(1 << bit for bit, name in enumerate(STATISTICS) if name in self.names)
        with self._acquiring():
            self._create(c.QUERY_TYPE_PIPELINE_STATISTICS, statistics=flags)

    @staticmethod
    def offered(on: LogicalDevice) -> list[str]:
        """The names of the statistics that a queue can count: those of the stages that it runs."""
        family = on.queue_family
        return [name for name in STATISTICS if (family.compute if "compute" in name else family.graphics)]

    def results(self, first: int, count: int) -> Results | None:
        ready, data = self._fetch(first, count, 8 * len(self.names), c.QUERY_RESULT_64_BIT)
        rows = iter_unpack(f"{len(self.names)}Q", data)
        return dict(zip(self.names, zip(*rows, strict=True), strict=True)) if ready else None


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
        handle = bare_argument(address_of(commands))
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
    on.execute(lambda commands: on.vk.vkCmdSetEvent(address_of(commands), event, STAGE))
    wait, events = on.vk.bare("vkCmdWaitEvents"), pointer(c_uint64(event))

    def write_and_wait(commands: object, stage: int, pool: object, query: int) -> None:
        write(commands, stage, pool, query)
        wait(commands, 1, events, STAGE, STAGE, 0, None, 0, None, 0, None)

    return write_and_wait
