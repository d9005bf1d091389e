"""GL_INTEL_performance_query: fixed sets of counters, each read as one block."""

import struct
from ctypes import Array, byref, c_char, c_uint, c_uint64, create_string_buffer
from dataclasses import dataclass
from typing import Literal

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import NOT_DELIVERED, RangeQuery
from gpugauge.model.counters import ValueType
from gpugauge.model.errors import DeviceError, InputError

EXTENSION = "GL_INTEL_performance_query"

Kind = Literal["event", "duration_norm", "duration_raw", "throughput", "raw", "timestamp"]

_KINDS: dict[int, Kind] = {
    native.GL_PERFQUERY_COUNTER_EVENT_INTEL: "event",
    native.GL_PERFQUERY_COUNTER_DURATION_NORM_INTEL: "duration_norm",
    native.GL_PERFQUERY_COUNTER_DURATION_RAW_INTEL: "duration_raw",
    native.GL_PERFQUERY_COUNTER_THROUGHPUT_INTEL: "throughput",
    native.GL_PERFQUERY_COUNTER_RAW_INTEL: "raw",
    native.GL_PERFQUERY_COUNTER_TIMESTAMP_INTEL: "timestamp",
}
_TYPES: dict[int, ValueType] = {
    native.GL_PERFQUERY_COUNTER_DATA_UINT32_INTEL: "uint32",
    native.GL_PERFQUERY_COUNTER_DATA_UINT64_INTEL: "uint64",
    native.GL_PERFQUERY_COUNTER_DATA_FLOAT_INTEL: "float32",
    native.GL_PERFQUERY_COUNTER_DATA_DOUBLE_INTEL: "float64",
    native.GL_PERFQUERY_COUNTER_DATA_BOOL32_INTEL: "bool",
}
_FORMATS = {"uint32": "=I", "uint64": "=Q", "float32": "=f", "float64": "=d", "bool": "=I"}
# Mesa may begin a query on a thread of its own, and then tells of a refusal only when the query is read.
_REFUSED = f"A query of another metric set may have been active or unread. {NOT_DELIVERED}"


@dataclass(frozen=True)
class QueryCounter:
    id: int
    name: str
    description: str
    kind: Kind
    type: ValueType
    offset: int
    maximum: int | None  # for a count, the most in one second


@dataclass(frozen=True)
class MetricSet:
    """A fixed set of counters that are read together. The extension calls it a query type."""

    id: int
    name: str
    data_bytes: int
    system_wide: bool  # other contexts' work is counted too
    counters: tuple[QueryCounter, ...]


def metric_sets(context: Context | None = None) -> list[MetricSet]:
    context = context or Context()
    context.require(EXTENSION)
    sets, query = [], c_uint()
    with context.checked("Listing the counters of glGetFirstPerfQueryIdINTEL"):
        context.gl.glGetFirstPerfQueryIdINTEL(byref(query))
        if not query:
            context.gl.glGetError()  # an empty list comes with GL_INVALID_OPERATION
        while query:
            sets.append(_metric_set(context, query.value))
            asked, query.value = query.value, 0
            context.gl.glGetNextPerfQueryIdINTEL(asked, byref(query))
    return sets


def _text_buffer(context: Context, longest: int) -> Array[c_char]:
    return create_string_buffer(context.integer(longest) + 1)


def _metric_set(context: Context, query: int) -> MetricSet:
    name = _text_buffer(context, native.GL_PERFQUERY_QUERY_NAME_LENGTH_MAX_INTEL)
    size, count, _instances, capabilities = facts = [c_uint() for _ in range(4)]
    context.gl.glGetPerfQueryInfoINTEL(query, len(name), name, *map(byref, facts))
    system_wide = bool(capabilities.value & native.GL_PERFQUERY_GLOBAL_CONTEXT_INTEL)
    counters = _counters(context, query, count.value)
    return MetricSet(query, name.value.decode(errors="replace"), size.value, system_wide, counters)


def _counters(context: Context, query: int, count: int) -> tuple[QueryCounter, ...]:
    name = _text_buffer(context, native.GL_PERFQUERY_COUNTER_NAME_LENGTH_MAX_INTEL)
    about = _text_buffer(context, native.GL_PERFQUERY_COUNTER_DESC_LENGTH_MAX_INTEL)
    offset, _size, kind, data_type, maximum = facts = (c_uint(), c_uint(), c_uint(), c_uint(), c_uint64())
    counters = []
    for counter in range(1, count + 1):
        context.gl.glGetPerfCounterInfoINTEL(
            query, counter, len(name), name, len(about), about, *map(byref, facts)
        )
        if data_type.value in _TYPES:
            counters.append(
                QueryCounter(
                    id=counter,
                    name=name.value.decode(errors="replace"),
                    description=about.value.decode(errors="replace"),
                    kind=_KINDS.get(kind.value, "raw"),
                    type=_TYPES[data_type.value],
                    offset=offset.value,
                    maximum=maximum.value or None,
                )
            )
    return tuple(counters)


def decode(result: bytes, metric_set: MetricSet) -> dict[str, int | float]:
    try:
        return {
            c.name: struct.unpack_from(_FORMATS[c.type], result, c.offset)[0] for c in metric_set.counters
        }
    except struct.error:
        raise DeviceError(
            f"glGetPerfQueryDataINTEL gave {len(result)} bytes for {metric_set.name}, which has "
            f"{metric_set.data_bytes}. Update the driver."
        ) from None


class PerformanceQuery(RangeQuery[str]):
    """One query of a metric set. Read or close it before a query of another set begins."""

    def __init__(self, metric_set: MetricSet, context: Context | None = None) -> None:
        super().__init__(context)
        self.context.require(EXTENSION)
        if not isinstance(metric_set, MetricSet):
            raise InputError(f"A PerformanceQuery takes one of metric_sets(); got {metric_set!r}.")
        self.metric_set = metric_set
        self._result = b""
        self._handle = c_uint()
        with self.context.checked("glCreatePerfQueryINTEL"):
            self.context.gl.glCreatePerfQueryINTEL(metric_set.id, byref(self._handle))

    def _begin(self) -> None:
        self._result = b""
        with self.context.checked("glBeginPerfQueryINTEL", _REFUSED):
            self.context.gl.glBeginPerfQueryINTEL(self._handle)

    def _end(self) -> None:
        with self.context.checked("glEndPerfQueryINTEL"):
            self.context.gl.glEndPerfQueryINTEL(self._handle)

    def _available(self) -> bool:
        """Tries to read the result, the only way to ask for it. The extension's wait has no deadline."""
        if not self._result:
            data, written = create_string_buffer(self.metric_set.data_bytes), c_uint()
            with self.context.checked("glGetPerfQueryDataINTEL", _REFUSED):
                self.context.gl.glGetPerfQueryDataINTEL(
                    self._handle, native.GL_PERFQUERY_DONOT_FLUSH_INTEL, len(data), data, byref(written)
                )
            self._result = data.raw[: written.value]
        return bool(self._result)

    def _values(self) -> dict[str, int | float]:
        return decode(self._result, self.metric_set)

    def _delete(self) -> None:
        # Mesa waits here for a query that is still running.
        self.context.call_when_responsive(lambda: self.context.gl.glDeletePerfQueryINTEL(self._handle))
