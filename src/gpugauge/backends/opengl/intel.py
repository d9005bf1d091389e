"""GL_INTEL_performance_query: fixed sets of counters, each read as one block."""

import re
import struct
from collections.abc import Collection, Mapping, Sequence
from ctypes import Array, byref, c_char, c_uint, c_uint64, create_string_buffer
from dataclasses import dataclass
from functools import partial

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import NOT_DELIVERED, RangeQuery, Selection
from gpugauge.model.counters import Combine, Counter, ValueType
from gpugauge.model.errors import DeviceError, InputError

EXTENSION = "GL_INTEL_performance_query"

_TYPES: dict[int, ValueType] = dict(
    zip(native.INTEL_TYPES, ("uint32", "uint64", "float32", "float64", "bool"), strict=True)
)
_FORMATS = {"uint32": "=I", "uint64": "=Q", "float32": "=f", "float64": "=d", "bool": "=I"}
# Mesa may begin a query on a thread of its own, and then tells of a refusal only when the query is read.
_REFUSED = f"A query of another metric set may have been active or unread. {NOT_DELIVERED}"


@dataclass(frozen=True)
class QueryCounter:
    """One counter of a metric set, and its `offset` in that set's result."""

    id: int
    name: str
    description: str
    kind: str  # "event", "duration_norm", "duration_raw", "throughput", "raw" or "timestamp"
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
            texts = name.value.decode(errors="replace"), about.value.decode(errors="replace")
            types = native.INTEL_KINDS.get(kind.value, "raw"), _TYPES[data_type.value]
            counters.append(QueryCounter(counter, *texts, *types, offset.value, maximum.value or None))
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


class MetricSets:
    """The counters of GL_INTEL_performance_query. One that several sets have is listed under the first."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # The raw sets are reports for Intel's Metrics Discovery library, which has to configure them.
        self._sets = {s.id: s for s in metric_sets(context) if not s.name.startswith("Intel_Raw_")}
        self.named: dict[str, dict[int, QueryCounter]] = {}
        for metric_set in self._sets.values():
            for counter in metric_set.counters:
                self.named.setdefault(counter.name, {})[metric_set.id] = counter

    def describe(self, name: str) -> Counter:
        first, counter = next(iter(self.named[name].items()))
        # Mesa ends each description with the unit.
        parts = re.fullmatch(r"(.*?)\s*Unit: (.+?)\.?", counter.description, re.DOTALL)
        description, unit = (parts[1], parts[2]) if parts else (counter.description, None)
        combine = _combine(counter, unit)
        return Counter(
            name=name,
            group=self._sets[first].name,
            description=description or None,
            unit="%" if unit == "percent" else unit,
            value_type=counter.type,
            combine=combine,
            range=(0, counter.maximum) if counter.maximum and combine == "ratio" else None,
            max_active=len(self._sets[first].counters),
        )

    def plan(self, names: Sequence[str]) -> list[Selection]:
        return [
            Selection(partial(PerformanceQuery, self._sets[chosen], self._context), {n: n for n in part})
            for chosen, part in cover({name: self.named[name] for name in names}).items()
        ]


def _combine(counter: QueryCounter, unit: str | None) -> Combine:
    if counter.kind == "timestamp" or counter.type == "bool":
        return "max"
    is_rate = counter.kind == "duration_norm" or counter.type.startswith("float") or unit == "Hz"
    return "ratio" if is_rate else "sum"


def cover(sets_of: Mapping[str, Collection[int]]) -> dict[int, list[str]]:
    """Chooses the fewest metric sets that hold all counters, and gives the counters to take from each.

    `sets_of` has, for each counter, the sets that hold it.
    """
    choices = sorted(dict.fromkeys(map(tuple, sets_of.values())), key=len)
    chosen = _fewest(choices, len(choices))
    assert chosen is not None  # one set for each choice always does
    taken: dict[int, list[str]] = {one: [] for one in chosen}
    for name, sets in sets_of.items():
        taken[next(one for one in chosen if one in sets)].append(name)
    return taken


def _fewest(choices: Sequence[tuple[int, ...]], most: int) -> list[int] | None:
    """At most `most` sets that include one of each choice, or None.

    It branches on the choice with the fewest sets. Most have one, so the search stays small.
    """
    if not choices:
        return []
    best = None
    for one in choices[0]:
        unmet = [sets for sets in choices if one not in sets]
        if most > 0 and (rest := _fewest(unmet, most - 1)) is not None:
            best, most = [one, *rest], len(rest)
    return best
