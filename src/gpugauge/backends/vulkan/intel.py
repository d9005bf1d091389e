"""VK_INTEL_performance_query: opaque reports of the metric set that Metrics Discovery has activated."""

from contextlib import ExitStack
from ctypes import c_uint64
from typing import Literal

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.device import LogicalDevice
from gpugauge.backends.vulkan.functions import address_of, advising, filled, text
from gpugauge.backends.vulkan.physical import INTEL_COUNTERS, Requirements
from gpugauge.backends.vulkan.queries import CountingPool, Results
from gpugauge.model.counters import Counter
from gpugauge.model.errors import InputError

Parameter = Literal["hw_counters_supported", "stream_marker_valid_bits"]
Override = Literal["null_hardware", "flush_gpu_caches"]

REPORT = Counter(
    "intel_report",
    INTEL_COUNTERS,
    "An opaque report, kept as bytes, that only Intel's Metrics Discovery library can decode. "
    "For named values, ask for the other counters.",
    value_type="bytes",
    combine="none",
)

# Only Metrics Discovery tells a report's size. Those of Skylake and Tiger Lake have 536 bytes.
_REPORT_ROOM = 4096
_NO_METRIC_SET = (
    "Intel's Metrics Discovery library has to activate a metric set first. The named counters of "
    "VK_KHR_performance_query work without it."
)
_STREAM_REFUSED = "The counter stream was refused. Close other profilers of this GPU."


class IntelPerformanceQuery(CountingPool):
    """Initialises the extension, makes a pool, acquires a configuration and sets it on the queue.

    With `configure=False` the last two wait for `configure()`. Only reports need them.
    """

    NEEDS = Requirements((INTEL_COUNTERS,))

    def __init__(self, on: LogicalDevice, count: int = 1, *, configure: bool = True) -> None:
        super().__init__(on, count)
        on.require("Intel's reports", self.NEEDS)
        self._configuration = ExitStack()
        self._configured = False
        with self._acquiring() as owned:
            on.finish()
            on.claim_counters(owned)
            on.vk.vkInitializePerformanceApiINTEL(on.handle, s.InitializePerformanceApiInfoINTEL())
            owned.callback(on.vk.vkUninitializePerformanceApiINTEL, on.handle)
            owned.enter_context(self._configuration)
            self._create(c.QUERY_TYPE_PERFORMANCE_QUERY_INTEL, s.QueryPoolPerformanceQueryCreateInfoINTEL())
            if configure:
                self.configure()

    def configure(self) -> None:
        """Count the metric set that is active now, in place of an earlier one."""
        on, vk = self.on, self.on.vk
        self._check_open()
        on.finish()  # a configuration may be released only when nothing runs under it
        self._configured = False
        self._configuration.close()
        info = s.PerformanceConfigurationAcquireInfoINTEL()
        with advising(_NO_METRIC_SET):
            configuration = filled(c_uint64, vk.vkAcquirePerformanceConfigurationINTEL, on.handle, info)
        self._configuration.callback(vk.vkReleasePerformanceConfigurationINTEL, on.handle, configuration)
        with advising(_STREAM_REFUSED):
            vk.vkQueueSetPerformanceConfigurationINTEL(on.queue_handle, configuration)
        self._configured = True

    def parameter(self, name: Parameter) -> int | float | bool | str:
        self._check_open()
        code = _code(c.PERFORMANCE_PARAMETER_TYPES, name)
        ask = self.on.vk.vkGetPerformanceParameterINTEL
        found = filled(s.PerformanceValueINTEL, ask, self.on.handle, code)
        data = found.data
        if (kind := c.PERFORMANCE_VALUE_TYPES[found.type]) == "string":
            return text(data.valueString or b"")
        numbers = {"uint32": data.value32, "uint64": data.value64, "float": data.valueFloat}
        return numbers.get(kind, bool(data.valueBool))  # type: ignore[no-any-return]

    def set_marker(self, commands: object, marker: int) -> None:
        """Sets a number that the reports of later queries in this command buffer carry."""
        info = s.PerformanceMarkerInfoINTEL(marker=_fitted(marker, 64))
        self.on.vk.vkCmdSetPerformanceMarkerINTEL(address_of(commands), info)

    def set_stream_marker(self, commands: object, marker: int) -> None:
        """Sets a number in the stream of reports that Metrics Discovery samples."""
        bits = int(self.parameter("stream_marker_valid_bits"))
        info = s.PerformanceStreamMarkerInfoINTEL(marker=_fitted(marker, bits))
        self.on.vk.vkCmdSetPerformanceStreamMarkerINTEL(address_of(commands), info)

    def set_override(self, commands: object, name: Override, enable: bool = True, parameter: int = 0) -> None:
        kind = _code(c.PERFORMANCE_OVERRIDE_TYPES, name)
        info = s.PerformanceOverrideInfoINTEL(type=kind, enable=enable, parameter=_fitted(parameter, 64))
        self.on.vk.vkCmdSetPerformanceOverrideINTEL(address_of(commands), info)

    def results(self, first: int, count: int) -> Results | None:
        # The driver would hand over a report all the same, of nothing in particular.
        if not self._configured:
            raise InputError("No configuration is set on the queue. Call configure() before submitting.")
        # What the driver writes is equal in both; what it leaves alone is not.
        (ready, zeros), (also_ready, ones) = (self._fetch(first, count, _REPORT_ROOM, 0, x) for x in (0, 255))
        if not (ready and also_ready):
            return None
        size = next((at for at in range(_REPORT_ROOM, 0, -1) if zeros[at - 1] == ones[at - 1]), 0)
        return {REPORT.name: [zeros[at : at + size] for at in range(0, len(zeros), _REPORT_ROOM)]}


def _code(names: tuple[str, ...], name: str) -> int:
    if name not in names:
        raise InputError(f"{INTEL_COUNTERS} has no {name!r}. Choose from: {', '.join(names)}.")
    return names.index(name)


def _fitted(number: int, bits: int) -> int:
    if not 0 <= number < 1 << bits:
        raise InputError(f"{number} does not fit into the {bits} bits that the driver keeps of it.")
    return number
