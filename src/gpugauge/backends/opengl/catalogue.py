"""The counters of one context: its pipeline statistics, and those of one vendor extension."""

from collections.abc import Callable, Sequence
from functools import partial

from gpugauge.backends.graphics.counters import Catalogue
from gpugauge.backends.opengl import amd, intel, statistics
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import Selection
from gpugauge.model.counters import Counter
from gpugauge.model.errors import InputError

# In order of preference. Where a driver has both, they reach the same hardware, and Intel's describes it.
VENDORS: dict[str, Callable[[Context], intel.MetricSets | amd.Monitors]] = {
    intel.EXTENSION: intel.MetricSets,
    amd.EXTENSION: amd.Monitors,
}


class OpenGLCatalogue(Catalogue):
    """Lists, finds and plans a context's counters. `extension` chooses the vendor extension."""

    def __init__(self, context: Context, extension: str | None = None) -> None:
        if extension is not None and extension not in VENDORS:
            raise InputError(f"extension is {' or '.join(map(repr, VENDORS))}; got {extension!r}.")
        self._context = context
        self._statistics = statistics.targets(context)
        self.extension = extension or next((name for name in VENDORS if name in context.extensions), None)
        self._vendor = VENDORS[self.extension](context) if self.extension else None
        super().__init__([*self._statistics, *(self._vendor.named if self._vendor else ())], self._counter)

    def _counter(self, name: str) -> Counter:
        if self._vendor is None or name in self._statistics:
            return statistics.COUNTERS[name]
        return self._vendor.describe(name)

    def passes(self, names: Sequence[str]) -> int:
        pipeline, passes = self.plan(names)
        return len(passes) or int(pipeline is not None)

    def plan(self, names: Sequence[str]) -> tuple[Selection | None, list[Selection]]:
        """Splits counters into the statistics, which fit beside any pass, and one selection for each pass."""
        if unknown := [name for name in names if name not in self._names]:
            raise InputError(
                f"{self._context.renderer} has no counter {unknown[0]!r}. See `gpugauge counters`."
            )
        counted = [name for name in dict.fromkeys(names) if name in self._statistics]
        others = [name for name in dict.fromkeys(names) if name not in counted]
        pipeline = Selection(partial(statistics.Statistics, counted, self._context), {n: n for n in counted})
        return pipeline if counted else None, self._vendor.plan(others) if self._vendor else []
