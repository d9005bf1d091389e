"""GPU time and idle time for each whole stack, which is what a flame graph draws."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.breakdown.budget import LABELS
from gpugauge.analysis.breakdown.busy import readable
from gpugauge.analysis.breakdown.lines import idle_by_part
from gpugauge.analysis.breakdown.one_pass import Breakdown
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrays import Ints, take
from gpugauge.columns.codes import Totals, sums
from gpugauge.model.stacks import Frame
from gpugauge.model.trees import ROOT, Tree
from gpugauge.parallel.local import Map
from gpugauge.query.catalogue import Catalogue, Role
from gpugauge.query.groups import Group, plan_groups
from gpugauge.query.scan import Chunk
from gpugauge.query.selection import EVERYTHING, Selection
from gpugauge.timeline.intervals import unions
from gpugauge.timeline.nesting import enclosing, nest

_Key = tuple[tuple[Frame, ...], str | None, str | None]


class StackTime(NamedTuple):
    """The time of one kind of `work`, or of one `cause` of idleness, under one stack."""

    frames: tuple[Frame, ...]  # the outermost first; scopes where the stack is unknown
    work: str | None
    cause: str | None
    gpu_ns: int
    idle_ns: int


class StackTimes(Counter[_Key]):
    """Time by stack and by work or cause, in a form that can be added up over groups."""

    def listed(self) -> list[StackTime]:
        return [StackTime(*key, ns if key[1] else 0, 0 if key[1] else ns) for key, ns in self.items() if ns]


def time_by_stack(
    capture: CaptureReader, selection: Selection = EVERYTHING, map: Map = map
) -> list[StackTime]:
    """As in a summary's lines, GPU time is that of all work, and idle time that of the steady steps."""
    totals = StackTimes()
    for found in map(functools.partial(_of_group, selection), plan_groups(capture, selection)):
        totals.update(found)
    return totals.listed()


def _of_group(selection: Selection, group: Group) -> StackTimes:
    breakdown = Breakdown(group, selection, several_ranks=False)
    breakdown.count(stackless := WorkWithoutStack(breakdown.catalogue))
    return stack_times(breakdown, stackless)


class WorkWithoutStack:
    """Work whose stack is unknown, with its scopes as frames.

    A range has the ranges around it as its frames, and only the time that no range inside it has.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._by_scope: list[tuple[Ints, Ints]] = []  # keys of scope and name, and their times
        self._ranges, self._ns_of_range = Tree(-1), Totals()

    def add(self, whole: Chunk) -> None:
        chunk = whole.where(whole.rows["stack"] == ROOT)
        is_range = chunk.rows["role"] >= Role.RANGE.value
        others = chunk.where(~is_range)
        start, end = others.times()
        keys, code = np.unique(
            others.rows["scope"].astype(np.int64) << 32 | others.rows["name"], return_inverse=True
        )
        self._by_scope.append((keys, sums(code, end - start)))
        if is_range.any():
            self._add_ranges(chunk.where(is_range))

    def _add_ranges(self, ranges: Chunk) -> None:
        rows, (start, end) = ranges.rows, ranges.times()
        # A submission holds its commands even if their times are equal.
        order = np.lexsort((-rows["role"], rows["start"]))
        rows, start, end = take(rows, order), start[order], end[order]
        parent = enclosing(rows["start"], rows["end"], rows["queue"])
        node = nest(parent, rows["name"], range(len(self._catalogue.names)), self._ranges)
        own_ns, inner = end - start, parent >= 0
        covered_ns = unions(parent[inner], start[inner], end[inner])
        own_ns[: len(covered_ns)] -= covered_ns
        self._ns_of_range.add_rows(node, own_ns)

    def times(self) -> StackTimes:
        names, totals = [readable(*key) for key in self._catalogue.names.keys], StackTimes()
        frames_of = functools.cache(lambda scope: _frames(self._catalogue.scopes.chain(scope)))
        for keys, times_ns in self._by_scope:
            for key, ns in zip(keys.tolist(), times_ns.tolist(), strict=True):
                totals[frames_of(key >> 32), names[key & 0xFFFFFFFF], None] += ns
        for node in range(ROOT + 1, len(self._ranges)):
            *outer, name = (names[code] for code in self._ranges.chain(node))
            totals[_frames(outer), name, None] += self._ns_of_range[node]
        return totals


def _frames(names: Iterable[str]) -> tuple[Frame, ...]:
    return tuple(Frame(function=name) for name in names)


def stack_times(breakdown: Breakdown, stackless: WorkWithoutStack) -> StackTimes:
    chain, totals = functools.cache(breakdown.stacks.tree.chain), stackless.times()
    for site, name, ns in breakdown.sites.timed(breakdown.catalogue):
        if site.stack != ROOT:
            totals[chain(site.stack), name, None] += ns
    for part, steady_ns, _ in idle_by_part(list(breakdown.ledger.values()), len(breakdown.stacks)):
        for node in np.flatnonzero(steady_ns).tolist():
            totals[chain(node), None, LABELS[part].removeprefix("idle: ")] += int(steady_ns[node])
    return totals
