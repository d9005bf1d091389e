"""Adds up the counters of a frame's stretches: for the whole frame, for each label and for each pass."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpugauge.model.trees import ROOT, ScopeTree

Place = tuple[int, int | None]  # a scope, and the name of a pass, of which at most one is set


@dataclass
class _Stretch:
    scope: int
    in_pass: int | None
    values: Mapping[str, Any]
    weight_ns: int = 1


class CounterTotals:
    """The counters of one frame on one device, or of one submission in a program without frames."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._running: list[_Stretch] = []  # those since the last timestamp
        self.start_ns = self.end_ns = 0

    def begin_stretch(self, scope: int, in_pass: int | None, values: Mapping[str, Any] | None) -> None:
        """`values` is None for work that could not be counted."""
        self._stretches.append(stretch := _Stretch(scope, in_pass, values or {}))
        self._running.append(stretch)

    def pass_time(self, time_ns: int) -> None:
        for stretch in self._running:
            stretch.weight_ns = max(time_ns - self.end_ns, 1)
        self._running.clear()
        if time_ns > 0:
            self.start_ns, self.end_ns = self.start_ns or time_ns, time_ns

    def totals(self, scopes: ScopeTree, combine: Mapping[str, str]) -> Iterator[tuple[Place, str, Any]]:
        """Each place's value of each counter. A place lacks a counter unless all of its stretches have it."""
        by_place: defaultdict[Place, list[_Stretch]] = defaultdict(list)
        for stretch in self._stretches:
            for scope in (ROOT, *scopes.lineage(stretch.scope)):
                by_place[scope, None].append(stretch)
            if stretch.in_pass is not None:
                by_place[ROOT, stretch.in_pass].append(stretch)
            for name, value in stretch.values.items():
                if isinstance(value, bytes):  # reports cannot be added up
                    yield (stretch.scope, stretch.in_pass), name, value
        for place, stretches in by_place.items():
            for name, count in Counter(name for stretch in stretches for name in stretch.values).items():
                if count == len(stretches) and combine[name] != "none":
                    yield (
                        place,
                        name,
                        _combined(combine[name], [(s.values[name], s.weight_ns) for s in stretches]),
                    )


def _combined(how: str, weighted: list[tuple[float, int]]) -> float | None:
    """A ratio is the mean of its stretches by their time. One with nothing to divide is NaN, and left out."""
    weighted = [(value, weight) for value, weight in weighted if value == value]
    values = [value for value, _ in weighted]
    if not values:
        return None
    if how == "ratio":
        return sum(value * weight for value, weight in weighted) / sum(weight for _, weight in weighted)
    return {"max": max, "min": min}.get(how, sum)(values)
