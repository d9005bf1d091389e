"""Keeps vkCmdExecuteCommands out of a command buffer while hardware counters are active in it.

Vulkan forbids that (VUID-vkCmdExecuteCommands-commandBuffer-07594), and drivers count nothing sensible then.
The workload makes the call itself, so it is caught in the loader's table of the device's functions. A program
that has looked up its own pointer to the function goes round that table.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_uint32, c_void_p, cast
from typing import Any

from gpugauge.backends.vulkan.device import LogicalDevice

_NAME = "vkCmdExecuteCommands"
_PROTOTYPE = CFUNCTYPE(None, c_void_p, c_uint32, c_void_p)
# The table begins with the functions of Vulkan 1.0.
_CORE_FUNCTIONS = 122

# The command buffers that are guarded, each with the calls that it was spared.
_guarded: dict[int, list[int]] = {}


@functools.cache  # another thread may still be inside it when the table is put back
def _guard(address: int) -> Any:
    execute = _PROTOTYPE(address)

    def guard(commands: int, count: int, secondaries: int) -> None:
        if commands in _guarded:
            _guarded[commands].append(count)
        else:
            execute(commands, count, secondaries)

    return _PROTOTYPE(guard)


@contextmanager
def without_secondaries(on: LogicalDevice, commands: int) -> Iterator[list[int]]:
    """Drops such calls on `commands`. Gives a list that gets an item for each."""
    address = on.vk.address(_NAME)
    table = (c_void_p * _CORE_FUNCTIONS).from_address(c_void_p.from_address(commands).value or 0)
    places = [place for place, function in enumerate(table) if function == address]
    dropped = _guarded[commands] = []
    for place in places:
        table[place] = cast(_guard(address), c_void_p).value
    try:
        yield dropped
    finally:
        for place in places:
            table[place] = address
        del _guarded[commands]
