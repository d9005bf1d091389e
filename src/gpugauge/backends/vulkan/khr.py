"""VK_KHR_performance_query: a queue family's hardware counters, by name, over several passes."""

import re
from collections import Counter as Tally
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from ctypes import c_uint32
from dataclasses import dataclass
from struct import iter_unpack
from typing import Any, cast

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.device import CommandBuffer, LogicalDevice
from gpugauge.backends.vulkan.functions import advising, filled, text
from gpugauge.backends.vulkan.physical import COUNTERS_FEATURE, KHR_COUNTERS, Requirements
from gpugauge.backends.vulkan.queries import CountingPool, Results, Values
from gpugauge.model.counters import Counter, ValueType
from gpugauge.model.errors import InputError

_LOCK_SECONDS = 2.0
_LOCK_REFUSED = (
    "The profiling lock was refused. Close other profilers of this GPU, and check that this user may read "
    "its counters. Timing works without the lock."
)
_UNITS = {
    "generic": None,
    "percentage": "%",
    "nanoseconds": "ns",
    "bytes_per_second": "bytes/s",
    "hertz": "Hz",
}
# Each value is a union of 8 bytes.
_FORMATS = {"int32": "i4x", "int64": "q", "uint32": "I4x", "uint64": "Q", "float32": "f4x", "float64": "d"}
_ADDITIVE_UNITS = ("generic", "nanoseconds", "bytes", "cycles")
# The unit does not always tell: anv's "EU AVG IPC Rate" has none, and radv gives its hit ratios in bytes.
_RATIO_NAME = re.compile(r"\b(ratio|rate|avg|average)\b", re.IGNORECASE)


@dataclass(frozen=True)
class KhrCounter:
    counter: Counter
    index: int
    scope: str  # what a query must enclose: "command_buffer", "render_pass" or "command"
    uuid: bytes


def list_counters(on: LogicalDevice) -> dict[str, KhrCounter]:
    """A queue family's counters by name. Where several share a name, each has "#" and its index added."""
    physical = on.physical
    if KHR_COUNTERS not in physical.extensions:
        return {}
    enumerate_counters = physical.vk.vkEnumeratePhysicalDeviceQueueFamilyPerformanceQueryCountersKHR
    count = c_uint32()
    enumerate_counters(physical.handle, on.family, count, None, None)
    kinds = s.array(s.PerformanceCounterKHR, [s.PerformanceCounterKHR()] * count.value)
    texts = s.array(s.PerformanceCounterDescriptionKHR, [s.PerformanceCounterDescriptionKHR()] * count.value)
    enumerate_counters(physical.handle, on.family, count, kinds, texts)
    uses = Tally(described.name for described in texts)
    counters = {}
    for index, (kind, described) in enumerate(zip(kinds, texts, strict=True)):
        name = text(described.name) + (f"#{index}" if uses[described.name] > 1 else "")
        scope = c.PERFORMANCE_COUNTER_SCOPES[kind.scope]
        counters[name] = KhrCounter(_describe(name, kind, described), index, scope, bytes(kind.uuid))
    return counters


def _describe(name: str, kind: Any, described: Any) -> Counter:
    unit = c.PERFORMANCE_COUNTER_UNITS[kind.unit]
    if unit in _ADDITIVE_UNITS and _RATIO_NAME.search(name):
        unit, adds = "generic", False
    else:
        adds = unit in _ADDITIVE_UNITS
    return Counter(
        name,
        text(described.category),
        text(described.description) or None,
        _UNITS.get(unit, unit),
        cast(ValueType, c.PERFORMANCE_COUNTER_STORAGES[kind.storage]),
        "sum" if adds else "ratio",
        (0.0, 100.0) if unit == "percentage" else None,
    )


def count_passes(on: LogicalDevice, counters: Sequence[KhrCounter]) -> int:
    count = on.physical.vk.vkGetPhysicalDeviceQueueFamilyPerformanceQueryPassesKHR
    passes: int = filled(c_uint32, count, on.physical.handle, _selection(on, counters)).value
    return passes


def _selection(on: LogicalDevice, counters: Sequence[KhrCounter]) -> Any:
    indices = s.array(c_uint32, [counter.index for counter in counters])
    return s.QueryPoolPerformanceCreateInfoKHR(
        queueFamilyIndex=on.family, counterIndexCount=len(indices), pCounterIndices=indices
    )


class KhrPerformanceQuery(CountingPool):
    """Holds the profiling lock and a pool for the counters in `names`, which take `passes` submissions.

    Begin a command buffer that uses it only after entering, and reset or free that before leaving. With
    `lock=False` it relies on the lock of another, which must outlast it.
    """

    NEEDS = Requirements((KHR_COUNTERS,), (COUNTERS_FEATURE,))
    counters_of = staticmethod(list_counters)

    def __init__(self, on: LogicalDevice, names: Sequence[str], count: int = 1, lock: bool = True) -> None:
        super().__init__(on, count)
        on.require("Hardware counters", self.NEEDS)
        self.counters = _chosen(list_counters(on), names)
        self.passes = count_passes(on, self.counters)
        self._submitted: set[int] = set()
        with self._acquiring() as owned:
            if lock:
                _lock(on, owned)
            self._create(c.QUERY_TYPE_PERFORMANCE_QUERY_KHR, _selection(on, self.counters))

    def reset(self, count: int | None = None) -> None:
        with self.on.holding() as owned:
            commands = CommandBuffer(self.on, owned)
            commands.begin(once=False)
            self.record_reset(commands.handle, count)
            commands.end()
            # Once would do for the drivers, but the validation layer keeps a query's state for each pass.
            for pass_index in range(self.passes):
                self.on.submit(commands.handle, pass_index=pass_index)
            self.on.finish()

    def record_reset(self, commands: object, count: int | None = None) -> None:
        """Records the reset of the queries. It may not go into the same command buffer as `begin`."""
        super().record_reset(commands, count)
        self._submitted.clear()

    def _submit(self, commands: int, pass_index: int) -> None:
        self.on.submit(commands, pass_index=pass_index)
        self._submitted.add(pass_index)

    def read(self, count: int | None = None) -> Values:
        # Not left to the driver: radv has answered with success after one pass of two.
        if len(self._submitted) < self.passes:
            raise InputError(
                f"These counters take {self.passes} passes, and {len(self._submitted)} ran. "
                "Call submit(command_buffer, pass_index) for each."
            )
        return super().read(count)

    def results(self, first: int, count: int) -> Results | None:
        counters = [chosen.counter for chosen in self.counters]
        ready, data = self._fetch(first, count, 8 * len(counters))
        rows = iter_unpack("=" + "".join(_FORMATS[counter.value_type] for counter in counters), data)
        results: Results = {
            counter.name: values if counter.value_type.startswith("u") else list(map(float, values))
            for counter, values in zip(counters, zip(*rows, strict=True), strict=True)
        }
        return results if ready else None


def _chosen(offered: Mapping[str, KhrCounter], names: Sequence[str]) -> list[KhrCounter]:
    unknown = [name for name in names if name not in offered]
    if unknown or not names:
        raise InputError(
            f"Name one or more of the queue's {len(offered)} counters; got {unknown or names!r}. "
            "KhrPerformanceQuery.counters_of(on) lists them."
        )
    return [offered[name] for name in dict.fromkeys(names)]


def _lock(on: LogicalDevice, owned: ExitStack) -> None:
    on.finish()  # this also lets go of a lock that a stuck submission has kept
    on.claim_counters(owned)
    info = s.AcquireProfilingLockInfoKHR(timeout=int(min(_LOCK_SECONDS, on.deadline) * 1e9))
    with advising(_LOCK_REFUSED):
        on.vk.vkAcquireProfilingLockKHR(on.handle, info)
    owned.callback(on.vk.vkReleaseProfilingLockKHR, on.handle)
