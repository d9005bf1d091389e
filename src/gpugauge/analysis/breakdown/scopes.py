"""What each scope launched, and how long the GPU stood idle while it was open."""

from functools import partial
from typing import Any

import numpy as np

from gpugauge.analysis.breakdown.gap_causes import LONG_GAP_NS
from gpugauge.analysis.breakdown.host import ScopeRows
from gpugauge.analysis.results import ScopeSummary
from gpugauge.columns.arrays import Bools, Ints, Rows, take
from gpugauge.columns.codes import Totals, map_rows
from gpugauge.model.tables import FOREVER
from gpugauge.model.trees import ROOT
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.scan import Bundle, Chunk, Scan, has_times, intervals
from gpugauge.timeline.intervals import IntervalSet, merge, unions


class Scopes:
    def __init__(
        self, stored: ScopeRows, catalogue: Catalogue, window: IntervalSet, steady: IntervalSet
    ) -> None:
        self._catalogue, self._window, self._steady = catalogue, window, steady
        self._stored = stored
        self._host = Scan(stored.bundles, self._load) if stored.bundles else None
        self._count, self._busy_ns = Totals(), Totals()
        self._calls, self._open_ns, self._idle_ns, self._long_idle_ns = Totals(), Totals(), Totals(), Totals()
        self._parents = self._depths = np.zeros(0, np.int64)

    def add(self, chunk: Chunk) -> None:
        """Charge each row to its scope and to those around it, one level at a time from the deepest."""
        chunk = chunk.where(chunk.rows["scope"] != ROOT)
        tree, known = self._catalogue.scopes, len(self._parents)
        parents = self._parents = np.append(self._parents, np.array(tree.parents[known:], np.int64))
        depths = self._depths = np.append(self._depths, np.array(tree.depths[known:], np.int64))
        start, end = chunk.times()
        scope = chunk.rows["scope"].astype(np.int64)
        for depth in range(depths[scope].max(initial=0), 0, -1):
            rows = np.flatnonzero(depths[scope] == depth)
            here = scope[rows]
            self._count.add(np.bincount(here[chunk.fresh[rows]]))
            self._busy_ns.add(unions(here, start[rows], end[rows]))
            scope[rows] = parents[here]

    def add_idleness(self, chunk: Chunk) -> None:
        """`chunk` has the work of all processes, since a GPU that runs another's is not idle."""
        if self._host is None:
            return
        selection, window = self._catalogue.selection, self._window
        start, end = merge(*chunk.times())
        gap_from, gap_to = np.append(chunk.lo, end), np.append(start, chunk.hi)
        long = self._steady.within(gap_from, gap_to) >= LONG_GAP_NS
        # Before the first work and after the last there is idleness, but no gap.
        long[0] &= chunk.lo > selection.from_ns
        long[-1] &= chunk.hi < min(selection.to_ns, FOREVER)
        idle = IntervalSet(window.until(gap_from), window.until(gap_to))
        long_idle = IntervalSet(self._steady.until(gap_from[long]), self._steady.until(gap_to[long]))
        for whole in self._host.chunks(chunk.hi):
            if ranges := whole.cut(selection.from_ns, selection.to_ns):
                scope, (start, end) = ranges.rows["scope"], ranges.times()
                self._calls.add(np.bincount(scope[ranges.fresh]))
                self._open_ns.add(unions(scope, start, end))
                for totals, axis, gaps in (
                    (self._idle_ns, window, idle),
                    (self._long_idle_ns, self._steady, long_idle),
                ):
                    if gaps.length:
                        totals.add(unions(scope, gaps.until(axis.until(start)), gaps.until(axis.until(end))))

    def long_gaps(self) -> Ints:
        """For each scope, the length of the long gaps in the steady time while it was open."""
        return self._long_idle_ns.array(len(self._catalogue.scopes))

    def summaries(self) -> list[ScopeSummary]:
        """The busiest first."""
        tree = self._catalogue.scopes
        levels: list[tuple[str, ...]] = list(zip(tree.names))
        for node in np.flatnonzero(tree.parents).tolist():
            levels[node] = levels[tree.parents[node]] + levels[node]
        totals = (self._calls, self._open_ns, self._count, self._busy_ns, self._idle_ns)
        calls, open_ns, count, busy_ns, idle_ns = (figure.array(len(tree)) for figure in totals)
        order = np.argsort(-busy_ns, kind="stable")
        order = order[(order != ROOT) & (count + calls > 0)[order]]
        chains, opened = list(map(levels.__getitem__, order.tolist())), calls > 0

        def known(values: Ints, where: Bools | bool = True) -> list[Any]:
            listed: list[Any] = np.where(where, values, np.array(None))[order].tolist()
            return listed

        on_host = known(calls, opened), known(open_ns, opened)
        on_gpu = known(count), known(busy_ns), known(idle_ns, opened & (self._window.length > 0))
        return list(map(ScopeSummary, map("/".join, chains), chains, *on_host, *on_gpu))

    def _load(self, bundle: Bundle) -> Rows:
        member, catalogue = bundle.member, self._catalogue
        scopes = self._stored.read(bundle)
        rows = intervals(member, scopes)
        rows["scope"] = catalogue.scopes.nodes(scopes, "path")
        process = map_rows(partial(catalogue.process, member), scopes["pid"])
        return take(rows, has_times(rows) & catalogue.wanted_processes()[process])
