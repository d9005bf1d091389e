"""GPU time and idle time for each whole stack, which is what a flame graph draws."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.breakdown.busy import readable
from gpugauge.analysis.breakdown.lines import idle_by_cause
from gpugauge.analysis.breakdown.one_pass import Breakdown
from gpugauge.analysis.frames.streams import read_streams
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrays import Ints, take
from gpugauge.columns.codes import Numbering, PairTotals, Totals
from gpugauge.model.stacks import Frame
from gpugauge.model.trees import ROOT, Tree
from gpugauge.parallel.local import Map
from gpugauge.query.catalogue import Catalogue, Role
from gpugauge.query.groups import Group, plan_groups
from gpugauge.query.scan import Chunk
from gpugauge.query.selection import EVERYTHING, Selection
from gpugauge.timeline.intervals import unions
from gpugauge.timeline.nesting import enclosing, nest

# The short name of some work, or else the cause of some idle time.
_Leaf = tuple[str | None, str | None]
SMALLER = "[smaller stacks]"


class StackTime(NamedTuple):
    """The time of one kind of `work`, or of one `cause` of idleness, under one stack."""

    frames: tuple[Frame, ...]  # the outermost first; scopes where the stack is unknown
    work: str | None
    cause: str | None
    gpu_ns: int
    idle_ns: int


class StackTimes:
    """Time by stack and by work or cause, in a form that can be added up over groups."""

    def __init__(self) -> None:
        self._tree, self._leaves, self._ns = Tree(Frame()), Numbering[_Leaf](), PairTotals()

    def graft(self, parents: Sequence[int], frames: Sequence[Frame]) -> Ints:
        """Take in the stacks of a tree with these parents and frames. Gives the node that each has here."""
        nodes = [ROOT]
        for parent, frame in zip(parents[1:], frames[1:], strict=True):
            nodes.append(self._tree.child(nodes[parent], frame))
        return np.array(nodes)

    def add(self, node: Ints, code: Ints, ns: Ints, leaves: Iterable[_Leaf]) -> None:
        """Row i spent `ns[i]` under the stack `node[i]`, on the leaf `leaves[code[i]]`."""
        self._ns.add(node, np.array(self._leaves.numbers(leaves), np.int64)[code], ns)

    def merge(self, other: "StackTimes") -> None:
        node, code, ns = other._ns.columns()
        self.add(self.graft(other._tree.parents, other._tree.names)[node], code, ns, other._leaves.keys)

    def listed(self, most: int | None = None) -> list[StackTime]:
        """The largest first. Those beyond `most` are summed in a last one, whose work is `SMALLER`."""
        node, code, ns = self._ns.columns()
        gpu_ns = ns * np.array([work is not None for work, _ in self._leaves.keys], np.bool_)[code]
        order = np.argsort(-ns, kind="stable")[: np.count_nonzero(ns > 0)]
        chain, leaves, idle_ns = functools.cache(self._tree.chain), self._leaves.keys, ns - gpu_ns
        stacks, codes, *times_ns = (column[order[:most]].tolist() for column in (node, code, gpu_ns, idle_ns))
        work, cause = ([leaves[code][at] for code in codes] for at in range(2))
        found = list(map(StackTime, map(chain, stacks), work, cause, *times_ns))
        if len(rest := order[len(found) :]):
            found.append(StackTime((), SMALLER, None, int(gpu_ns[rest].sum()), int(idle_ns[rest].sum())))
        return found


def time_by_stack(
    capture: CaptureReader, selection: Selection = EVERYTHING, map: Map = map
) -> list[StackTime]:
    """As in a summary's lines, GPU time is that of all work, and idle time that of the steady steps."""
    totals = StackTimes()
    for found in map(functools.partial(_of_group, selection), plan_groups(capture, selection)):
        totals.merge(found)
    return totals.listed()


def _of_group(selection: Selection, group: Group) -> StackTimes:
    catalogue = Catalogue(group, selection)
    breakdown, flames = Breakdown(catalogue, read_streams(catalogue)), Flames(catalogue)
    breakdown.count_stacks(flames)
    return flames.times(breakdown)


class Flames:
    """Counts what a flame graph needs besides a `Breakdown`: the work whose stack is unknown.

    Such work has its scopes as frames. A range has the ranges around it, and only the time outside its own.
    """

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._by_scope = PairTotals()  # and by name
        self._ranges, self._ns_of_range = Tree(0), Totals()  # a tree of names

    def add(self, whole: Chunk) -> None:
        chunk = whole.where(whole.rows["stack"] == ROOT)
        is_range = chunk.rows["role"] >= Role.RANGE.value
        others = chunk.where(~is_range)
        start, end = others.times()
        self._by_scope.add(others.rows["scope"], others.rows["name"], end - start)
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

    def times(self, breakdown: Breakdown) -> StackTimes:
        """What was counted here, and the work and idle time that `breakdown` has by stack."""
        totals, scopes, ranges, stacks = (
            StackTimes(),
            self._catalogue.scopes,
            self._ranges,
            breakdown.stacks.tree,
        )
        names = [(readable(*key), None) for key in self._catalogue.names.keys]
        scope, name, ns = self._by_scope.columns()
        totals.add(
            totals.graft(scopes.parents, [Frame(function=n) for n in scopes.names])[scope], name, ns, names
        )
        if len(ranges) > 1:
            node = totals.graft(ranges.parents, [Frame(function=names[code][0]) for code in ranges.names])
            totals.add(
                node[ranges.parents], np.array(ranges.names), self._ns_of_range.array(len(ranges)), names
            )
        node = totals.graft(stacks.parents, stacks.names)
        stack, code, ns, operations = breakdown.by_stack.by_operation()
        totals.add(node[stack], code, ns, ((operation[0], None) for operation in operations))
        for cause, steady_ns, _ in idle_by_cause(breakdown.accounts.values(), len(stacks)):
            totals.add(node, np.zeros_like(node), steady_ns, [(None, cause)])
        return totals
