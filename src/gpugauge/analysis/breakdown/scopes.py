"""What each scope launched, and how long the GPU stood idle while it was open."""

from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.structs import astuple

from gpugauge.analysis.breakdown.budget import LONG_GAP_NS
from gpugauge.analysis.results import ScopeSummary
from gpugauge.columns.arrays import Bools, Ints, Rows, take
from gpugauge.columns.codes import Totals
from gpugauge.model.tables import FOREVER
from gpugauge.model.trees import ROOT
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.scan import Bundle, Chunk, Scan, bundles
from gpugauge.timeline.intervals import IntervalSet, merge, unions


class Scopes:
    """Counts each scope's work in `add`, and its time on the host in `add_idleness`."""

    def __init__(self, catalogue: Catalogue, window: IntervalSet, steady: IntervalSet) -> None:
        self._catalogue, self._window, self._steady = catalogue, window, steady
        self.bundles = bundles(catalogue.group, "scopes")
        # `Host` reads the same bundles at about the same time.
        self.read = lru_cache(4)(
            lambda bundle: catalogue.read(bundle, "pid", "thread", "path", "scope_levels")
        )
        self._opened = Scan(self.bundles, self._load, catalogue.selection)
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
        """Count the GPU's idle time in each open scope, from a chunk with the work of all processes."""
        if not self.bundles:
            return
        selection, window, steady = self._catalogue.selection, self._window, self._steady
        start, end = merge(*chunk.times())
        gap_from, gap_to = np.append(chunk.lo, end), np.append(start, chunk.hi)
        long = steady.within(gap_from, gap_to) >= LONG_GAP_NS
        # Before the first work and after the last there is idleness, but no gap.
        long[0] &= chunk.lo > selection.from_ns
        long[-1] &= chunk.hi < min(selection.to_ns, FOREVER)
        idle = IntervalSet(window.until(gap_from), window.until(gap_to))
        long_idle = IntervalSet(steady.until(gap_from[long]), steady.until(gap_to[long]))
        for opened in self._opened.chunks(chunk.hi):
            scope, (start, end) = opened.rows["scope"], opened.times()
            self._calls.add(np.bincount(scope[opened.fresh]))
            self._open_ns.add(unions(scope, start, end))
            for totals, axis, gaps in (self._idle_ns, window, idle), (self._long_idle_ns, steady, long_idle):
                if gaps.length:
                    totals.add(unions(scope, gaps.until(axis.until(start)), gaps.until(axis.until(end))))

    def long_gaps(self) -> Ints:
        """For each scope, the length of the long gaps in the steady time while it was open."""
        return self._long_idle_ns.array(len(self._catalogue.scopes))

    def summaries(self) -> list[ScopeSummary]:
        """A summary's row for each scope, with the busiest first."""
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
        scopes, rows = self.read(bundle)
        rows = rows | {"scope": self._catalogue.scopes.nodes(scopes, "path")}
        return take(rows, self._catalogue.is_wanted(rows))


def merged_scopes(own: list[ScopeSummary], others: list[ScopeSummary]) -> list[ScopeSummary]:
    """The scopes of two groups, with those of one path added up. The busiest first."""
    if not (own and others):
        return own or others
    merged = {scope.levels: scope for scope in own}
    for scope in others:
        if earlier := merged.get(scope.levels):
            figures = zip(astuple(earlier)[2:], astuple(scope)[2:], strict=True)
            sums: list[Any] = [a if b is None else b + (a or 0) for a, b in figures]
            scope = ScopeSummary(scope.path, scope.levels, *sums)
        merged[scope.levels] = scope
    return sorted(merged.values(), key=lambda scope: -scope.busy_ns)
