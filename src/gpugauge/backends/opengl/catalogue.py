"""The counters of one context: its pipeline statistics, and those of one vendor extension."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial

from gpugauge.backends.graphics.counters import INTEL_CYCLES, INTEL_PRESETS, STATISTICS_PRESETS, presets_among
from gpugauge.backends.opengl import statistics
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.vendors import RADEON_CYCLES, RADEON_PRESETS, VENDORS, Selection
from gpugauge.model.counters import Counter
from gpugauge.model.errors import InputError


class Catalogue:
    """Lists, finds and plans a context's counters. `extension` chooses the vendor extension."""

    def __init__(self, context: Context, extension: str | None = None) -> None:
        if extension is not None and extension not in VENDORS:
            raise InputError(f"extension is {' or '.join(map(repr, VENDORS))}; got {extension!r}.")
        self._context = context
        self._statistics = statistics.targets(context)
        self.extension = extension or next((name for name in VENDORS if name in context.extensions), None)
        self._vendor = VENDORS[self.extension](context) if self.extension else None
        self._names = dict.fromkeys([*self._statistics, *(self._vendor.named if self._vendor else ())])

    def counters(self) -> Sequence[Counter]:
        return self._counters

    @cached_property
    def _counters(self) -> Sequence[Counter]:
        return tuple(map(self._describe, self._names))

    def find(self, name: str) -> Counter | None:
        return self._describe(name) if name in self._names else None

    def _describe(self, name: str) -> Counter:
        if self._vendor is None or name in self._statistics:
            return statistics.COUNTERS[name]
        return self._vendor.describe(name)

    def presets(self) -> Mapping[str, Sequence[str]]:
        return presets_among(self._names, STATISTICS_PRESETS, INTEL_PRESETS, RADEON_PRESETS)

    def cycles(self) -> str | None:
        return next((name for name in (INTEL_CYCLES, *RADEON_CYCLES) if name in self._names), None)

    def passes(self, names: Sequence[str]) -> int:
        alongside, passes = self.plan(names)
        return len(passes) or int(alongside is not None)

    def plan(self, names: Sequence[str]) -> tuple[Selection | None, list[Selection]]:
        """Splits counters into the statistics, which fit beside any pass, and one selection for each pass."""
        counted: list[str] = []
        others: list[str] = []
        for name in dict.fromkeys(names):
            if name not in self._names:
                raise InputError(
                    f"{self._context.renderer} has no counter {name!r}. See `gpugauge counters`."
                )
            (counted if name in self._statistics else others).append(name)
        alongside = Selection(partial(statistics.Statistics, counted, self._context), {n: n for n in counted})
        return alongside if counted else None, self._vendor.plan(others) if self._vendor else []
