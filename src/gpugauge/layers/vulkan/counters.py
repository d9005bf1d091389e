"""Counters in the program's command buffers.

Queries of one kind can neither nest nor cross the edge of a subpass. So a command buffer is counted in
stretches, from each label, pass or call of a secondary buffer to the next, and the collector adds them up.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from gpugauge.backends.graphics.counters import STATISTICS
from gpugauge.backends.vulkan import intel, khr
from gpugauge.backends.vulkan.catalogue import VulkanCatalogue
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.queries import CountingPool, PipelineStatistics
from gpugauge.layers import records as r
from gpugauge.layers.log import log
from gpugauge.model.errors import GaugeError

_BLOCK = 64
_QUERIES = 8192


class Counters:
    """The query pools of one queue family.

    A driver reads a set of several passes only by running the same commands once for each, which a layer
    may not do. So the hardware's counters are split into sets of one pass, and frames take `turns` at them.
    """

    def __init__(self, on: LogicalDevice, owned: ExitStack, first: "Counters | None") -> None:
        """`first` is the device's first family, which alone has the hardware's counters."""
        self.statistics: CountingPool | None = None
        self.turns: list[CountingPool] = []
        self.free_blocks = list(range(0, _QUERIES, _BLOCK))[::-1]
        catalogue = VulkanCatalogue(on)
        self.names: list[str] = (
            first.names if first else [c.name for c in log.choose_counters(catalogue, on.physical.name)]
        )
        request = catalogue.request([name for name in self.names if catalogue.find(name)])
        # A queue that cannot draw has drawn nothing.
        self.zeros = {name: 0 for name in self.names if name in STATISTICS and name not in request.statistics}
        try:
            if request.statistics:
                self.statistics = _kept(PipelineStatistics(on, request.statistics, _QUERIES), owned)
            if first is None and on.enables(khr.KhrPerformanceQuery.NEEDS):
                for names in _single_passes(on, request.hardware):
                    pool = khr.KhrPerformanceQuery(on, names, _QUERIES, lock=not self.turns)
                    self.turns.append(_kept(pool, owned))
            if first is None and request.report and self.turns:
                log.warn(
                    f"{intel.REPORT.name} cannot be read beside other hardware counters. Ask for it alone."
                )
            elif first is None and request.report:
                self.turns.append(_kept(intel.IntelPerformanceQuery(on, _QUERIES), owned))
        except GaugeError as error:
            log.fail("Some counters are not read", error)


def _kept(pool: CountingPool, owned: ExitStack) -> CountingPool:
    owned.enter_context(pool.detach())
    return pool


def _single_passes(on: LogicalDevice, wanted: Sequence[khr.KhrCounter]) -> Iterator[list[str]]:
    sets: list[list[khr.KhrCounter]] = []
    for counter in wanted:
        if counter.scope != "command" or khr.count_passes(on, [counter]) > 1:
            log.warn(
                f"{counter.counter.name} can be read only by gg.measure, which runs the work as it needs."
            )
        elif fitting := next((one for one in sets if khr.count_passes(on, [*one, counter]) == 1), None):
            fitting.append(counter)
        else:
            sets.append([counter])
    return ([counter.counter.name for counter in one] for one in sets)


class Counting:
    """The counter queries of one command buffer."""

    def __init__(self, counters: Counters, commands: int, secondary: bool) -> None:
        self.counters, self._commands, self._secondary = counters, commands, secondary
        self._blocks: list[int] = []
        self.pools: list[CountingPool] = []
        self.stretches: list[tuple[int, int]] = []  # the first query of each, and one for each view
        self.own_queries = 0  # how many of the program's statistics are active
        self._active: int | None = None
        self._used = 0

    def begin(self, turn: int) -> None:
        counters = self.counters
        # A primary buffer and its secondaries must share one hardware pool, whenever each was recorded.
        turns = [] if self._secondary and len(counters.turns) > 1 else counters.turns
        self.pools = [counters.statistics] if counters.statistics else []
        self.pools += [turns[turn % len(turns)]] if turns else []
        self.stretches, self.own_queries, self._active, self._used = [], 0, None, 0

    def resume(self, views: int) -> r.Event:
        """Begins a stretch, or with 0 `views` notes one that cannot be counted. Gives its event."""
        if self._used % _BLOCK + views > _BLOCK:
            self._used += -self._used % _BLOCK
        if views and self._used == _BLOCK * len(self._blocks) and self.counters.free_blocks:
            self._blocks.append(self.counters.free_blocks.pop())
        if not views or self.own_queries or self._used == _BLOCK * len(self._blocks):
            return r.COUNT, None, r.UNTIMED
        self._active = self._blocks[self._used // _BLOCK] + self._used % _BLOCK
        self._used += views
        for pool in self.pools:
            pool.begin(self._commands, self._active)
        self.stretches.append((self._active, views))
        return r.COUNT, None, self._active

    def pause(self) -> bool:
        """Ends the stretch that is being counted. Gives whether there was one."""
        if (query := self._active) is not None:
            self._active = None
            for pool in reversed(self.pools):
                pool.end(self._commands, query)
        return query is not None

    def spans(self) -> list[tuple[int, int, int]]:
        used = zip(self._blocks, range(self._used, 0, -_BLOCK), strict=False)
        return [(pool.handle, first, min(_BLOCK, left)) for first, left in used for pool in self.pools]

    def free(self) -> None:
        self.counters.free_blocks += self._blocks


class CounterRun:
    """The counter queries of one submission, as they were when it was submitted."""

    def __init__(self, owners: list[Counting | None]) -> None:
        """`owners` has, for each piece of the submission's events, whose queries it refers to."""
        self._owners = owners
        self._recorded = {each: (each.pools, each.stretches) for each in owners if each}
        self.spans = tuple(span for each in self._recorded for span in each.spans())

    def read(self, call_driver: bool) -> list[Any]:
        """For each piece, the values of its stretches by their first query."""
        values = {
            each: {first: each.counters.zeros | _values(pools, first, views) for first, views in stretches}
            for each, (pools, stretches) in self._recorded.items()
            if call_driver
        }
        return [each and values.get(each) for each in self._owners]


def _values(pools: Sequence[CountingPool], first: int, views: int) -> dict[str, Any]:
    """With several views, a driver may spread a count over their queries, or put it all into the first."""
    found: dict[str, Any] = {}
    for pool in pools:
        adds = isinstance(pool, PipelineStatistics)
        results = pool.results(first, views if adds else 1) or {}
        found |= {name: sum(values) if adds else values[0] for name, values in results.items()}
    return found
