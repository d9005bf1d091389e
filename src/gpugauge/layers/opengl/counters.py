"""Counters in an OpenGL context.

Queries of one kind do not nest, so a submission is counted in stretches, from each debug group's edge to the
next, and the collector adds them up. Where the counters need several passes, frames take turns at them.
"""

from collections import defaultdict
from time import perf_counter_ns
from typing import Any

from gpugauge.backends.opengl import statistics
from gpugauge.backends.opengl.catalogue import OpenGLCatalogue
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import NOT_DELIVERED, RangeQuery, Selection
from gpugauge.layers import records as r
from gpugauge.layers.log import log
from gpugauge.model.errors import GaugeError

# Results follow their timestamps at once, if they come at all.
_PATIENCE_NS = 1_000_000_000

# The queries of one stretch, each with its selection and whether its values count.
Stretch = list[tuple[Selection, RangeQuery[Any], bool]]


class Counting:
    """The counter queries of one context. `resume` and `pause` go around each stretch."""

    def __init__(self, context: Context) -> None:
        catalogue = OpenGLCatalogue(context)
        names = [counter.name for counter in log.choose_counters(catalogue, context.renderer)]
        self._statistics, self._turns = catalogue.plan(names)
        self._targets = {target for name, target in statistics.targets(context).items() if name in names}
        # Intel's hardware cannot change to another metric set while results are unread.
        self.must_read_before_turn = len(self._turns) > 1 and "Intel" in context.vendor
        self._stretches: list[Stretch] = []
        self._active: Stretch = []
        self._spare: defaultdict[int, list[RangeQuery[Any]]] = defaultdict(list)  # by `id` of the selection

    def resume(self, turn: int) -> r.Event:
        """Begins a stretch, and gives its event."""
        hardware = self._turns[turn % len(self._turns)] if self._turns else None
        stretch = self._active = []
        self._stretches.append(stretch)
        for selection in filter(None, (self._statistics, hardware)):
            spare = self._spare[id(selection)]
            try:
                query = spare.pop() if spare else selection.new_query()
                query.begin()
                stretch.append((selection, query, True))
            except GaugeError as error:
                self._drop(selection, error)
        return r.COUNT, None, len(self._stretches) - 1

    def pause(self) -> None:
        active, self._active = self._active, []
        for selection, query, _ in active[::-1]:
            try:
                query.end()
            except GaugeError as error:
                active[:] = [each for each in active if each[1] is not query]
                self._drop(selection, error)

    def discard_hardware(self) -> None:
        """The hardware's counters miss work of this stretch, so their values are unknown."""
        self._active[:] = [(one, query, one is self._statistics) for one, query, _ in self._active]

    def leave_to_program(self, target: int | None) -> None:
        """Leaves the query `target`, or else the hardware's counters, to the program from now on."""
        ours = self._turns if target is None else [self._statistics] * (target in self._targets)
        if lost := [selection for selection in ours if selection]:
            self._active[:] = [(one, query, False) for one, query, _ in self._active]
            self.pause()
            for selection in lost:
                self._drop(selection, GaugeError("The program runs such queries itself."))

    def _drop(self, selection: Selection, error: GaugeError) -> None:
        log.fail(f"These counters are not read any more ({', '.join(selection.keys)})", error)
        self._statistics = None if selection is self._statistics else self._statistics
        self._turns = [other for other in self._turns if other is not selection]

    def take(self) -> list[Stretch]:
        """The stretches of the submission that has just closed."""
        taken, self._stretches = self._stretches, []
        return taken

    def read(self, stretches: list[Stretch], submit_ns: int, wait: bool) -> dict[int, dict[str, Any]] | None:
        """The values of each stretch of a submission whose timestamps have come, or None for not yet."""
        values: dict[int, dict[str, Any]] = {at: {} for at in range(len(stretches))}
        queries = [(at, *each) for at, stretch in enumerate(stretches) for each in stretch]
        try:
            if not wait and not all(query.available() for _, _, query, _ in queries):
                if perf_counter_ns() - submit_ns < _PATIENCE_NS:
                    return None
                raise GaugeError(f"The driver did not deliver them. {NOT_DELIVERED}")
            for at, selection, query, counts in queries:
                result = query.read()
                values[at] |= {
                    name: result[key] for name, key in selection.keys.items() if counts and key in result
                }
        except GaugeError as error:
            for selection in list(self._turns):
                self._drop(selection, error)
        for _, selection, query, _ in queries:
            self._spare[id(selection)].append(query)
        return values
