"""Reads counters pass by pass, with one query for each range between two marks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gpugauge.backends.counting import Readings
from gpugauge.backends.graphics import WarmCache
from gpugauge.backends.graphics.counters import as_column
from gpugauge.backends.opengl import statistics
from gpugauge.backends.opengl.catalogue import OpenGLCatalogue
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.functions import GLError
from gpugauge.backends.opengl.queries import RangeQuery, Selection
from gpugauge.backends.opengl.statistics import runs_compute_apart

Values = dict[str, list[int | float | None]]

_BLIND_TO_COMPUTE = (
    "Intel's OpenGL driver runs compute shaders where its hardware counters do not see them. "
    "Scopes that only draw have values; count compute work through Vulkan"
)


class _Ranges:
    """The queries of one selection, which are kept from round to round."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._queries: list[RangeQuery[Any]] = []

    def __getitem__(self, index: int) -> RangeQuery[Any]:
        if index == len(self._queries):
            self._queries.append(self._selection.new_query())
        return self._queries[index]

    def read(self, count: int) -> Values:
        results = [query.read() for query in self._queries[:count]]
        return {name: [result.get(key) for result in results] for name, key in self._selection.keys.items()}

    def close(self) -> None:
        while self._queries:
            self._queries.pop().close()


class Collector(WarmCache):
    """Reads the counters `names` for `gg.measure`. Pipeline statistics are read in the first pass."""

    def __init__(self, context: Context, catalogue: OpenGLCatalogue, names: Sequence[str]) -> None:
        self._context = context
        self._names = names
        in_hardware = [name for name in names if name not in statistics.COUNTERS]
        can_tell = runs_compute_apart(context) and catalogue.find(statistics.DISPATCHED) is not None
        self._blind_to_compute = in_hardware if can_tell else []
        pipeline, planned = catalogue.plan([*names, *[statistics.DISPATCHED] * bool(self._blind_to_compute)])
        accepted = [part for selection in planned for part in _accepted(catalogue, selection)]
        self._passes = [[_Ranges(part)] for part in accepted] or [[]]
        self.passes = len(self._passes)
        if pipeline is not None:
            # Begun first and ended last, so that the hardware's counters do not count it.
            self._passes[0].insert(0, _Ranges(pipeline))
        context.finish()  # or the trial queries of `_accepted` would run into the first pass
        self._running: list[_Ranges] = []
        self._range = 0
        self._values: Values = {}

    def begin(self, pass_index: int) -> tuple[object, ...]:
        self._context.require_current()
        self._running = self._passes[pass_index]
        return ()

    def start(self) -> None:
        self._context.barrier()
        self._range = 0
        self._begin_range()

    def mark(self, commands: object = None) -> int:
        if not self._context.is_current():
            return -1
        self._end_range()
        self._range += 1
        self._begin_range()
        return self._range

    def stop(self) -> None:
        self._end_range()
        # Read now: Intel's hardware cannot change to the next pass's metric set while results are unread.
        self._context.finish()
        for ranges in self._running:
            self._values |= ranges.read(self._range + 1)

    def read(self) -> Readings:
        values = {name: self._values[name] for name in self._names}
        missing = {name: "the driver gave no value for it" for name in values if None in values[name]}
        if self._blind_to_compute and any(dispatched := self._values[statistics.DISPATCHED]):
            for name in self._blind_to_compute:
                # Passes may differ in their ranges, which the engine refuses.
                values[name] = [None if ran else v for v, ran in zip(values[name], dispatched, strict=False)]
                missing[name] = _BLIND_TO_COMPUTE
        columns = {name: as_column(column) for name, column in values.items()}
        return Readings(np.arange(self._range + 1, dtype=np.int64), columns, missing=missing)

    def close(self) -> None:
        for selections in self._passes:
            for ranges in selections:
                ranges.close()

    def _begin_range(self) -> None:
        for ranges in self._running:
            ranges[self._range].begin()

    def _end_range(self) -> None:
        for ranges in reversed(self._running):
            ranges[self._range].end()


def _accepted(catalogue: OpenGLCatalogue, selection: Selection) -> Iterator[Selection]:
    """Splits a pass that the driver refuses although it is within the stated limits, as nouveau does."""
    names = list(selection.keys)
    try:
        with selection.new_query() as query, query.counting():
            pass
    except GLError as refusal:
        if len(names) == 1 or refusal.call != "glBeginPerfMonitorAMD":
            raise
        for half in (names[: len(names) // 2], names[len(names) // 2 :]):
            for part in catalogue.plan(half)[1]:
                yield from _accepted(catalogue, part)
    else:
        yield selection
