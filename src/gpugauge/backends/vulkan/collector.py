"""Runs the passes of a set of counters, with a query for each range between two marks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, c_uint32, c_void_p, cast
from dataclasses import dataclass
from functools import cache, partial
from threading import get_ident
from typing import Any

import numpy as np

from gpugauge.backends.counting import Readings, different_work
from gpugauge.backends.graphics import WarmCache
from gpugauge.backends.vulkan.catalogue import Request
from gpugauge.backends.vulkan.device import CommandBuffer, LogicalDevice
from gpugauge.backends.vulkan.functions import address_of
from gpugauge.backends.vulkan.intel import IntelPerformanceQuery
from gpugauge.backends.vulkan.khr import KhrPerformanceQuery
from gpugauge.backends.vulkan.queries import CountingPool, PipelineStatistics, Values
from gpugauge.model.errors import InputError

# A command buffer may use only one pool of hardware counters, so the pool cannot grow.
MOST_RANGES = 2048

_EXECUTE = "vkCmdExecuteCommands"
_EXECUTE_TYPE = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p)
# The loader's table of a device's functions begins with the functions of Vulkan 1.0.
_CORE_FUNCTIONS = 122

# The command buffers in which hardware counters are running, and whether each has tried to execute another.
_guarded: dict[int, bool] = {}


@dataclass(frozen=True)
class _Stage:
    """The passes of one extension. Only one extension can hold the hardware at a time."""

    passes: range
    openers: list[Callable[[], CountingPool]]  # the first pool submits; others count in its first pass


def _stages(on: LogicalDevice, request: Request) -> list[_Stage]:
    stages = []
    if request.hardware:
        names = [each.counter.name for each in request.hardware]
        opener = partial(KhrPerformanceQuery, on, names, MOST_RANGES)
        stages.append(_Stage(range(request.hardware_passes), [opener]))
    last_pass = range(request.passes - 1, request.passes)
    if request.report:
        stages.append(_Stage(last_pass, [partial(IntelPerformanceQuery, on, MOST_RANGES)]))
    if request.statistics:
        stages = stages or [_Stage(last_pass, [])]
        stages[0].openers.append(partial(PipelineStatistics, on, request.statistics, MOST_RANGES))
    return stages


class VulkanCollector(WarmCache):
    """Reads the counters of `request` for `gg.measure`, in a command buffer of its own."""

    def __init__(self, on: LogicalDevice, request: Request) -> None:
        self._on = on
        self.passes = request.passes
        self._stages = _stages(on, request)
        self._whole_buffer = [one.counter.name for one in request.hardware if one.scope == "command_buffer"]
        self._values: Values = {}
        self._thread = get_ident()
        self._pass = self._range = self._ranges = 0
        self._stage: _Stage | None = None
        self._held, self._guard = ExitStack(), ExitStack()
        self._pools: list[CountingPool] = []
        self._counting: list[CountingPool] = []

    def begin(self, pass_index: int) -> tuple[object, ...]:
        stage = next(stage for stage in self._stages if pass_index in stage.passes)
        if stage is not self._stage:
            self._enter(stage)
        self._pass = pass_index
        self._commands.begin()
        return (self._commands.argument,)

    def _enter(self, stage: _Stage) -> None:
        self.close()
        self._stage, self._pools = stage, []
        for opener in stage.openers:
            self._pools.append(pool := opener())
            self._held.enter_context(pool.detach())
        # Made last, so that it is freed first: the profiling lock has to outlast it.
        self._commands = CommandBuffer(self._on, self._held)

    def start(self) -> None:
        assert self._stage is not None
        if self._whole_buffer:  # its query must be the first command, so the setup goes ahead on its own
            self._commands.submit()
            self._commands.wait()
            self._commands.begin()
        else:
            self._commands.barrier()
        if not isinstance(self._pools[0], PipelineStatistics):
            self._guard.enter_context(guard_secondaries(self._on))
            _guarded[self._commands.handle] = False
            self._guard.callback(_guarded.pop, self._commands.handle)
        self._range = 0
        self._counting = self._pools if self._pass == self._stage.passes[0] else self._pools[:1]
        self._begin_range()

    def mark(self, commands: object = None) -> int:
        if not self._counting or (commands is None and get_ident() != self._thread):
            return -1  # another thread must not write into our command buffer
        if commands is not None and address_of(commands) != self._commands.handle:
            raise InputError(
                "With counters, scopes must stand in the command buffer that the workload is given."
            )
        if self._whole_buffer:
            raise InputError(
                f"{self._whole_buffer[0]!r} counts only whole command buffers. Measure it without scopes."
            )
        if self._range + 1 == MOST_RANGES:
            raise InputError(
                f"With counters, a Vulkan workload can enter at most {MOST_RANGES // 2 - 1:,} scopes."
            )
        self._end_range()
        self._range += 1
        self._begin_range()
        return self._range

    def _begin_range(self) -> None:
        for pool in self._counting:
            pool.begin(self._commands.handle, self._range)

    def _end_range(self) -> None:
        for pool in reversed(self._counting):
            pool.end(self._commands.handle, self._range)

    def stop(self) -> None:
        assert self._stage is not None
        self._end_range()
        self._counting, dropped = [], _guarded.get(self._commands.handle)
        self._guard.close()
        if dropped:
            raise InputError(
                "The workload calls vkCmdExecuteCommands, which Vulkan forbids while hardware counters run. "
                "Record its commands into the buffer that it is given, or use `gpugauge run --counters`, "
                "which counts inside secondary command buffers."
            )
        if self._pass == 0:
            self._ranges = self._range + 1
        elif self._range + 1 != self._ranges:
            raise different_work(f"one entered {self._ranges // 2} scopes, and another {self._range // 2}")
        self._commands.end()
        if self._pass == self._stage.passes[0]:
            for pool in self._pools:
                pool.reset(self._ranges)
        self._pools[0].submit(self._commands.handle, self._pass - self._stage.passes[0])
        if self._pass == self._stage.passes[-1]:
            for pool in self._pools:
                self._values |= pool.read(self._ranges)

    def read(self) -> Readings:
        values, self._values = self._values, {}
        undefined = [name for name, own in values.items() if own.dtype.kind == "f" and np.isnan(own).all()]
        reason = "the driver gave NaN, as it does for a ratio of which nothing was counted"
        return Readings(np.arange(self._ranges), values, missing=dict.fromkeys(undefined, reason))

    def close(self) -> None:
        self._guard.close()
        if self._stage is not None:
            self._stage = None
            self._on.release(self._held.pop_all())


@cache  # another thread may still be inside it when the table is put back
def _guard_for(address: int) -> Any:
    execute = _EXECUTE_TYPE(address)

    def guard(commands: int, count: int, secondaries: int) -> None:
        if commands in _guarded:
            _guarded[commands] = True
        else:
            execute(commands, count, secondaries)

    return _EXECUTE_TYPE(guard)


@contextmanager
def guard_secondaries(on: LogicalDevice) -> Iterator[None]:
    """Drops each vkCmdExecuteCommands in a command buffer whose hardware counters are running.

    Vulkan forbids that call (VUID-vkCmdExecuteCommands-commandBuffer-07594), and a query cannot be put around
    a submission instead. The workload makes the call itself, so it is caught in the loader's table of the
    device's functions. Only a pointer that was looked up before the guard began goes round it.
    """
    address = on.vk.address(_EXECUTE)
    table = (c_void_p * _CORE_FUNCTIONS).from_address(c_void_p.from_address(on.handle).value or 0)
    places = [place for place, function in enumerate(table) if function == address]
    for place in places:
        table[place] = cast(_guard_for(address), c_void_p).value
    try:
        yield
    finally:
        for place in places:
            table[place] = address
