"""What each scope launched, and how long the GPU stood idle while it was open."""

from functools import partial

import numpy as np

from gpugauge.analysis.results import ScopeSummary
from gpugauge.analysis.summary.gaps import LONG_GAP_NS
from gpugauge.columns.codes import Totals, map_rows
from gpugauge.query.catalogue import NO_SCOPE, Catalogue, has_times, intervals
from gpugauge.query.groups import Group
from gpugauge.query.selection import FOREVER
from gpugauge.query.sweep import Bundle, Chunk, Rows, Sweep, bundles, read_columns, take
from gpugauge.timeline.intervals import IntervalSet, merge, unions


class Scopes:
    def __init__(self, group: Group, catalogue: Catalogue, window: IntervalSet, steady_from_ns: int) -> None:
        self._catalogue, self._window, self._steady_from_ns = catalogue, window, steady_from_ns
        on_host = bundles(group, "scopes")
        self._host = Sweep(on_host, self._load) if on_host else None
        self._count, self._busy_ns = Totals(), Totals()
        self._calls, self._open_ns, self._idle_ns, self._long_idle_ns = Totals(), Totals(), Totals(), Totals()
        self._parents: list[int] = [NO_SCOPE]
        self._depths: list[int] = [0]

    def add_work(self, chunk: Chunk) -> None:
        """Charge each row to its scope and to those around it, one level at a time from the deepest."""
        chunk = chunk.where(chunk.rows["scope"] != NO_SCOPE)
        self._link_parents()
        parents, depths = np.array(self._parents), np.array(self._depths)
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
        idle_from, idle_to = window.until(np.append(chunk.lo, end)), window.until(np.append(start, chunk.hi))
        gap_from = np.maximum(idle_from, window.until(np.array([self._steady_from_ns])))
        long = idle_to - gap_from >= LONG_GAP_NS
        # Before the first work and after the last there is idleness, but no gap.
        long[0] &= chunk.lo > selection.from_ns
        long[-1] &= chunk.hi < min(selection.to_ns, FOREVER)
        idle, long_idle = IntervalSet(idle_from, idle_to), IntervalSet(gap_from[long], idle_to[long])
        for whole in self._host.chunks(chunk.hi):
            if ranges := whole.cut(selection.from_ns, selection.to_ns):
                scope, (start, end) = ranges.rows["scope"], ranges.times()
                self._calls.add(np.bincount(scope[ranges.fresh]))
                self._open_ns.add(unions(scope, start, end))
                start, end = window.until(start), window.until(end)
                self._idle_ns.add(unions(scope, idle.until(start), idle.until(end)))
                self._long_idle_ns.add(unions(scope, long_idle.until(start), long_idle.until(end)))

    def long_gaps(self) -> dict[str, int]:
        """For each scope, the length of the long gaps while it was open."""
        paths = self._catalogue.scopes.keys
        return {path: lost for code, path in enumerate(paths) if path and (lost := self._long_idle_ns[code])}

    def summaries(self) -> list[ScopeSummary]:
        return [
            ScopeSummary(
                path=path,
                calls=self._calls[code] or None,
                host_ns=self._open_ns[code] if self._calls[code] else None,
                work_count=self._count[code],
                busy_ns=self._busy_ns[code],
                idle_ns=self._idle_ns[code] if self._calls[code] and self._window.length else None,
            )
            for code, path in enumerate(self._catalogue.scopes.keys)
            if path and (self._count[code] or self._calls[code])
        ]

    def _link_parents(self) -> None:
        paths = self._catalogue.scopes.keys
        while len(self._parents) < len(paths):
            path = paths[len(self._parents)] or ""
            self._parents.append(self._catalogue.scope(path.rpartition("/")[0]))
            self._depths.append(path.count("/") + 1)

    def _load(self, bundle: Bundle) -> Rows:
        member, catalogue = bundle.member, self._catalogue
        scopes = read_columns(bundle.parts, "scopes", ["pid", "path", "start_ns", "end_ns"])
        rows = intervals(member, scopes)
        rows["scope"] = map_rows(catalogue.scope, scopes["path"])
        process = map_rows(partial(catalogue.process, member), scopes["pid"])
        return take(rows, has_times(rows) & catalogue.wanted_processes()[process])
