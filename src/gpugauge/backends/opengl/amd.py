"""GL_AMD_performance_monitor, which Mesa also offers on Intel, Qualcomm and NVIDIA hardware."""

import re
import struct
from collections.abc import Hashable, Iterable, Mapping, Sequence
from ctypes import byref, c_int, c_uint, create_string_buffer
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from gpugauge.backends.graphics.counters import radeon_names
from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import RangeQuery, Selection
from gpugauge.model.counters import Combine, Counter, ValueType
from gpugauge.model.errors import DeviceError, InputError

EXTENSION = "GL_AMD_performance_monitor"

CounterType = Literal["uint32", "uint64", "float32", "percentage"]

_TYPES: dict[int, CounterType] = {
    native.GL_UNSIGNED_INT: "uint32",
    native.GL_UNSIGNED_INT64_AMD: "uint64",
    native.GL_FLOAT: "float32",
    native.GL_PERCENTAGE_AMD: "percentage",
}
_FORMATS = {"uint32": "I", "uint64": "Q", "float32": "f", "percentage": "f"}
_VALUES = {kind: struct.Struct(f"={code}") for kind, code in _FORMATS.items()}
_RANGES = {kind: struct.Struct(f"=2{code}") for kind, code in _FORMATS.items()}
_RECORD_HEAD = struct.Struct("=II")
_LONGEST_NAME = 1023
# These events have the same numbers on all of radeonsi's chips.
_RADEON_MEANINGS = {
    **dict.fromkeys(radeon_names("GRBM", 0), ("Clock cycles that elapsed", "cycles")),
    **dict.fromkeys(
        radeon_names("GRBM", 2), ("Clock cycles in which the graphics engine was active", "cycles")
    ),
    **dict.fromkeys(radeon_names("SQ", 4), ("Waves launched by all shader stages", "waves")),
    **dict.fromkeys(radeon_names("SQ_CS", 4), ("Waves launched by compute shaders", "waves")),
}


class MonitorCounter(NamedTuple):
    """One counter of a group. Its `id` is unique only inside that group."""

    group: int
    id: int
    name: str
    type: CounterType
    range: tuple[float, float]


@dataclass(frozen=True)
class Group:
    id: int
    name: str
    max_active: int
    counters: tuple[MonitorCounter, ...]


def groups(context: Context | None = None) -> list[Group]:
    """Every group with its counters. A group may be empty."""
    context = context or Context()
    context.require(EXTENSION)
    with context.checked("Listing the counters of glGetPerfMonitorGroupsAMD"):
        count = c_int()
        context.gl.glGetPerfMonitorGroupsAMD(byref(count), 0, None)
        ids = (c_uint * count.value)()
        context.gl.glGetPerfMonitorGroupsAMD(byref(count), len(ids), ids)
        return [_group(context, group) for group in ids]


def setting(context: Context, group: int, name: str) -> Hashable | None:
    """The state of shared hardware that a group needs. Groups with different ones cannot share a pass."""
    if "Intel" in context.vendor:
        # A group is a metric set. iris takes two without an error, and reads both from the first.
        return group
    # radeonsi's sequencer has one mask of shader stages, and a group for each value of it.
    stages = re.fullmatch(r"(SQ(?:_(?:ES|GS|VS|PS|LS|HS|CS))?)[\d_]*", name)
    return stages[1] if stages else None


def _about(context: Context, group: int) -> tuple[str, int, int]:
    """A group's name, its number of counters, and how many of them can be active at once."""
    name, count, max_active = create_string_buffer(_LONGEST_NAME + 1), c_int(), c_int()
    context.gl.glGetPerfMonitorGroupStringAMD(group, _LONGEST_NAME, None, name)
    context.gl.glGetPerfMonitorCountersAMD(group, byref(count), byref(max_active), 0, None)
    return name.value.decode(errors="replace"), count.value, max_active.value


def _group(context: Context, group: int) -> Group:
    group_name, count, max_active = _about(context, group)
    ids = (c_uint * count)()
    context.gl.glGetPerfMonitorCountersAMD(group, byref(c_int()), byref(c_int()), count, ids)
    get_name = context.gl.unconverted("glGetPerfMonitorCounterStringAMD")
    get_info = context.gl.unconverted("glGetPerfMonitorCounterInfoAMD")
    name, code, limits = create_string_buffer(_LONGEST_NAME + 1), c_uint(), create_string_buffer(16)
    name_at, code_at, limits_at = byref(name), byref(code), byref(limits)
    counters = []
    for counter in ids:
        get_name(group, counter, _LONGEST_NAME, None, name_at)
        get_info(group, counter, native.GL_COUNTER_TYPE_AMD, code_at)
        # A type from outside the specification has no known size, so its records could not be read.
        if kind := _TYPES.get(code.value):
            get_info(group, counter, native.GL_COUNTER_RANGE_AMD, limits_at)
            text = name.value.decode(errors="replace")
            counters.append(MonitorCounter(group, counter, text, kind, _RANGES[kind].unpack_from(limits)))
    return Group(group, group_name, max_active, tuple(counters))


def decode(result: bytes, selected: Iterable[MonitorCounter]) -> dict[MonitorCounter, int | float]:
    """Parses a monitor's result: records of group, counter and value, in any order and without padding."""
    by_id = {(counter.group, counter.id): counter for counter in selected}
    values, at = {}, 0
    try:
        while at < len(result):
            counter = by_id[_RECORD_HEAD.unpack_from(result, at)]
            value = _VALUES[counter.type]
            (values[counter],) = value.unpack_from(result, at + _RECORD_HEAD.size)
            at += _RECORD_HEAD.size + value.size
    except (KeyError, struct.error):
        raise DeviceError(
            f"glGetPerfMonitorCounterDataAMD gave {len(result)} bytes, and the record at byte {at} is cut "
            "short or of a counter that was not selected. Update the driver."
        ) from None
    return values


class Monitor(RangeQuery[MonitorCounter]):
    """One performance monitor. `read` leaves out a counter for which the driver gave no record."""

    def __init__(self, counters: Iterable[MonitorCounter] = (), context: Context | None = None) -> None:
        super().__init__(context)
        self.context.require(EXTENSION)
        self.selected: frozenset[MonitorCounter] = frozenset()
        self._name = c_uint()
        with self.context.checked("glGenPerfMonitorsAMD"):
            self.context.gl.glGenPerfMonitorsAMD(1, byref(self._name))
        try:
            self.select(counters)
        except BaseException:
            self.close()
            raise

    def select(self, counters: Iterable[MonitorCounter]) -> None:
        """Adds counters. Changing the selection discards a result that was not read."""
        self._expect("select counters of", "new", "ended")
        added = frozenset(counters)
        self._check_fit(self.selected | added)
        self._switch(True, added)

    def deselect(self, counters: Iterable[MonitorCounter]) -> None:
        self._expect("deselect counters of", "new", "ended")
        self._switch(False, counters)

    def _check_fit(self, counters: Iterable[MonitorCounter]) -> None:
        """Refuses counters that cannot be read together. The driver objects only at `begin`, or never."""
        settings = {}
        for group, members in _by_group(counters).items():
            with self.context.checked(
                "glGetPerfMonitorCountersAMD", "Take counters from this context's groups()."
            ):
                name, _, max_active = _about(self.context, group)
            if len(members) > max_active:
                raise InputError(
                    f"{len(members)} counters of the group {name} were selected, and {max_active} can be "
                    "active at once. Run the work once for each part, as gg.measure does."
                )
            if (needed := setting(self.context, group, name)) is not None:
                settings[needed] = name
        if len(settings) > 1:
            raise InputError(
                f"{self.context.renderer} cannot count the groups {' and '.join(sorted(settings.values()))} "
                "at once. Run the work once for each, as gg.measure does."
            )

    def _switch(self, on: bool, counters: Iterable[MonitorCounter]) -> None:
        for group, members in _by_group(counters).items():
            self.state = "new"
            ids = (c_uint * len(members))(*(counter.id for counter in members))
            with self.context.checked("glSelectPerfMonitorCountersAMD"):
                self.context.gl.glSelectPerfMonitorCountersAMD(self._name, on, group, len(ids), ids)
            self.selected = self.selected.union(members) if on else self.selected.difference(members)

    def _begin(self) -> None:
        if not self.selected:
            raise InputError("This Monitor has no counters. Select some before `begin`.")
        advice = "The driver cannot count these counters together, or another monitor is active."
        with self.context.checked("glBeginPerfMonitorAMD", advice):
            self.context.gl.glBeginPerfMonitorAMD(self._name)

    def _end(self) -> None:
        with self.context.checked("glEndPerfMonitorAMD"):
            self.context.gl.glEndPerfMonitorAMD(self._name)

    def _available(self) -> bool:
        return any(self._data(native.GL_PERFMON_RESULT_AVAILABLE_AMD, 4))

    def _values(self) -> dict[MonitorCounter, int | float]:
        (size,) = _VALUES["uint32"].unpack(self._data(native.GL_PERFMON_RESULT_SIZE_AMD, 4))
        return decode(self._data(native.GL_PERFMON_RESULT_AMD, size), self.selected)

    def _data(self, what: int, size: int) -> bytes:
        data, written = create_string_buffer(size), c_int(size)
        with self.context.checked("glGetPerfMonitorCounterDataAMD"):
            self.context.gl.glGetPerfMonitorCounterDataAMD(self._name, what, size, data, byref(written))
        return data.raw[: written.value]

    def _delete(self) -> None:
        self.context.gl.glDeletePerfMonitorsAMD(1, byref(self._name))


def _by_group(counters: Iterable[MonitorCounter]) -> Mapping[int, list[MonitorCounter]]:
    members: dict[int, list[MonitorCounter]] = {}
    for counter in counters:
        if not isinstance(counter, MonitorCounter):
            raise InputError(f"A Monitor takes the counters that groups() lists; got {counter!r}.")
        members.setdefault(counter.group, []).append(counter)
    return members


class Monitors:
    """The counters of GL_AMD_performance_monitor. A name that several groups have becomes GROUP/NAME."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._groups = {group.id: group for group in groups(context) if group.max_active > 0}
        counters = [counter for group in self._groups.values() for counter in group.counters]
        self.named = {counter.name: counter for counter in counters}
        if len(self.named) < len(counters):
            repeated = {counter.name for counter in counters if self.named[counter.name] is not counter}
            self.named = {}
            for counter in counters:
                name = counter.name
                name = f"{self._groups[counter.group].name}/{name}" if name in repeated else name
                self.named[f"{name}#{counter.id}" if name in self.named else name] = counter

    def describe(self, name: str) -> Counter:
        counter = self.named[name]
        group = self._groups[counter.group]
        description, unit = _RADEON_MEANINGS.get(name, (None, None))
        value_type: ValueType = "float32" if counter.type == "percentage" else counter.type
        combine: Combine = "sum"
        if counter.type == "percentage":
            unit = "%"
        if value_type == "float32" or "Frequency" in name:
            combine = "ratio"
        elif group.name == "GPIN":  # constants of the chip
            combine = "max"
        return Counter(
            name, group.name, description, unit, value_type, combine, counter.range, group.max_active
        )

    def plan(self, names: Sequence[str]) -> list[Selection]:
        demands = [
            Demand(wanted, group.max_active, setting(self._context, group.id, group.name))
            for group in self._groups.values()
            if (wanted := [name for name in names if self.named[name].group == group.id])
        ]
        parts = [{name: self.named[name] for name in part} for part in pack_groups(demands)]
        return [Selection(partial(Monitor, keys.values(), self._context), keys) for keys in parts]


class Demand(NamedTuple):
    """The counters wanted of one group. Groups with different settings cannot share a pass; None fits all."""

    names: Sequence[str]
    max_active: int
    setting: Hashable | None


def pack_groups(demands: Sequence[Demand]) -> list[list[str]]:
    """Gives the counters of each pass, in the fewest passes.

    Each setting gets passes of its own, and groups without one go beside those. No plan is shorter, since
    every group needs its own number of passes and settings cannot overlap.
    """
    lengths: dict[Hashable, int] = {}
    for demand in demands:
        needed = -(-len(demand.names) // demand.max_active)
        lengths[demand.setting] = max(lengths.get(demand.setting, 0), needed)
    starts: dict[Hashable, int] = {None: 0}
    used = 0
    for own, length in lengths.items():
        if own is not None:
            starts[own], used = used, used + length
    passes: list[list[str]] = [[] for _ in range(max(used, lengths.get(None, 0)))]
    for demand in demands:
        for at, name in enumerate(demand.names):
            passes[starts[demand.setting] + at // demand.max_active].append(name)
    return passes
