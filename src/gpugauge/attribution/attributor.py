"""Gives GPU work its launch, stack, scope, operator and frame, as the rows of a trace come in."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.attribution.frames import Frames
from gpugauge.attribution.launches import latest_launches_ns, with_launches
from gpugauge.attribution.ranges import STEP_NAME, HeldRanges, innermost_of, joined, only, thread_keys
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import (
    UNKNOWN,
    column,
    integers,
    integers_of,
    label_codes,
    same_label,
    with_columns,
)
from gpugauge.columns.codes import named, paired_rows
from gpugauge.model.tables import LABEL, STEPS, Batch
from gpugauge.model.trees import ROOT, ScopeTree
from gpugauge.timeline.nesting import assign_scopes, enclosing, nest

_OF_LAUNCH = ("pid", "thread", "start_ns", "end_ns", "correlation", "stack")
_OF_STEP = ("pid", "start_ns", "end_ns")


class Attributor:
    """Joins one source's rows, whose times are on one clock. An imported trace may be given all at once.

    In each round, give it the host's calls and ranges, and then `attribute` the work. Then call `retire` with
    a horizon: a time such that all work launched before it has been given. What ended earlier is forgotten.

    `live_since_ns` is when the live recording of one process began. Such work is placed even if its launch
    went unseen, and each range or kernel that matches `frame_on` ends one of its `frames`.
    """

    def __init__(self, live_since_ns: int | None = None, frame_on: re.Pattern[str] | None = None) -> None:
        self._live, self._frame_on = live_since_ns is not None, frame_on
        self._calls, self._scopes, self._operators = HeldRanges(), HeldRanges(), HeldRanges()
        self.frames = Frames(live_since_ns, marked=frame_on is not None)
        self._with_tasks: Ints = np.empty(0, np.int64)  # threads on which a scope has been suspended
        self._nested: tuple[pa.Table, ScopeTree, Ints] | None = None

    def add_calls(self, calls: pa.Table) -> None:
        """Take the rows of `calls` that may have launched work."""
        self._calls.add(calls.select([name for name in _OF_LAUNCH if name in calls.column_names]))

    def add_ranges(self, closed: pa.Table) -> None:
        """Take ranges that have ended. Those of every origin nest into one another by their times.

        A range is a step if it is named ProfilerStep#N, an operator if its column `operator` says so, and
        else a scope. An operator's `shapes`, `dtypes` and `stack` go to the work that it launched.
        """
        for held, rows in self._by_role(closed):
            held.add(rows)
        if (suspended := integers_of(closed, "suspended", 0) > 0).any():
            self._with_tasks = np.union1d(self._with_tasks, integers(closed["thread"])[suspended])
        if self._frame_on is not None:
            self.frames.end_at(integers(closed["end_ns"])[self._ends_frame(closed)])

    def set_open_ranges(self, *tables: pa.Table) -> None:
        """Take the ranges that are open now, in place of those given before.

        They end at STILL_OPEN, or in the last round at the end of the recording.
        """
        self._nested = None
        for held in (self._scopes, self._operators, self.frames.ranges):
            held.still_open = []
        for table in tables:
            for held, rows in self._by_role(table):
                held.still_open.append(rows)

    def attribute(self, work: pa.Table, final: bool = False) -> pa.Table:
        """The work with its launch, stack, scope, operator and frame. Values that it already has are kept.

        In a live recording, work after the last frame gets the next frame's number, unless this is `final`.
        There, the work's own scope, such as a Vulkan label, goes inside the scope that submitted it.
        """
        work = with_launches(work, self._calls.rows())
        at_ns = latest_launches_ns(work) if self._live else integers_of(work, "submit_ns", UNKNOWN)
        if self._frame_on is not None:
            self.frames.end_at(at_ns[self._ends_frame(work)] + 1)
        found = self._scope_columns(work, at_ns) | self._operator_columns(work, at_ns)
        found["frame"] = self.frames.of(at_ns, integers_of(work, "pid"), final)
        if self._live:
            work = work.select([name for name in work.column_names if name not in ("scope", "scope_levels")])
        return with_columns(work, **_where_null(work, found))

    def retire(self, horizon_ns: int) -> list[Batch]:
        """Rows of `scopes` and `frames` for those that ended before the horizon, which are then forgotten."""
        rows, tree, node = self._nested_scopes()
        # A task's scope comes as one range for each time that it ran, of which the last stands for all.
        stored = self._scopes.forget(horizon_ns) & (integers_of(rows, "suspended", 0) == 0)
        self._nested = None
        self._calls.forget(horizon_ns)
        self._operators.forget(horizon_ns)
        rows = only(rows, stored)
        start, entered = integers(rows["start_ns"]), integers_of(rows, "entered_ns", UNKNOWN)
        scopes = with_columns(
            rows.select([name for name in ("pid", "thread", "end_ns") if name in rows.column_names]),
            start_ns=column(np.where(entered == UNKNOWN, start, entered)),
            **tree.columns(node[stored], "path"),
        )
        return [Batch("scopes", scopes), Batch("frames", self.frames.retire(horizon_ns))]

    def _by_role(self, ranges: pa.Table) -> Iterator[tuple[HeldRanges, pa.Table]]:
        """The steps, operators and scopes among the ranges, each with the place where they are held."""
        self._nested = None
        ranges = with_columns(ranges, name=ranges["name"].cast(LABEL))
        step = named(ranges, STEP_NAME)
        operator = (integers_of(ranges, "operator", 0) > 0) & ~step
        if step.any():
            steps = only(ranges, step)
            steps = steps.select([name for name in _OF_STEP if name in steps.column_names])
            yield self.frames.ranges, with_columns(steps, stream=same_label(STEPS, len(steps)))
        yield self._operators, only(ranges, operator)
        yield self._scopes, only(ranges, ~step & ~operator)

    def _ends_frame(self, rows: pa.Table) -> Bools:
        codes, names = label_codes(rows["name"])
        fits = [bool(self._frame_on and self._frame_on.search(name)) for name in names]
        ends: Bools = np.array([*fits, False])[codes] & (integers_of(rows, "suspended", 0) == 0)
        return ends

    def _nested_scopes(self) -> tuple[pa.Table, ScopeTree, Ints]:
        """The scopes that are held, and the node of each. The tree is made anew so that it cannot grow."""
        if self._nested is None:
            rows, tree = self._scopes.rows(), ScopeTree()
            parent = enclosing(integers(rows["start_ns"]), integers(rows["end_ns"]), thread_keys(rows))
            codes, names = label_codes(rows["name"])
            names = [name or "(unnamed)" for name in [*names, ""]]
            self._nested = rows, tree, nest(parent, codes % len(names), names, tree)
        return self._nested

    def _scope_columns(self, work: pa.Table, at_ns: Ints) -> dict[str, pa.Array]:
        scopes, tree, node = self._nested_scopes()
        start, end, owner = (integers(scopes[name]) for name in ("start_ns", "end_ns", "thread"))
        thread, found = integers_of(work, "thread"), np.full(len(work), ROOT)
        for rows, own in paired_rows(integers_of(work, "pid"), integers_of(scopes, "pid")):
            scope = assign_scopes(
                at_ns[rows], thread[rows], start[own], end[own], owner[own], self._with_tasks
            )
            found[rows] = np.append(node[own], ROOT)[scope]
        if "scope" in work.column_names and self._live:
            labels = ScopeTree()
            pairs, pair = np.unique(found << 32 | labels.nodes(work, "scope"), return_inverse=True)
            chains = (tree.chain(key >> 32) + labels.chain(key & 0xFFFFFFFF) for key in pairs.tolist())
            found = np.array(tree.add_all(chains), np.int64)[pair]
        elif "scope" in work.column_names:  # its own scope keeps its own levels, even null ones
            found[integers(work["scope"].is_valid()) > 0] = ROOT
        return tree.columns(found, "scope")

    def _operator_columns(self, work: pa.Table, at_ns: Ints) -> dict[str, pa.Array]:
        operators = self._operators.rows()
        found = innermost_of(at_ns, thread_keys(work), operators, thread_keys(operators))
        row = column(found, found < 0)
        taken = {"op": "name", "shapes": "shapes", "dtypes": "dtypes", "stack": "stack"}
        return {to: operators[name].take(row) for to, name in taken.items() if name in operators.column_names}


def _where_null(work: pa.Table, found: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """The work's own values, and the found ones where it has none. An operator's stack goes first."""
    for name in found.keys() & set(work.column_names):
        first, second = (found[name], work[name]) if name == "stack" else (work[name], found[name])
        if first.null_count < len(first):
            both = joined([pa.table({name: first}), pa.table({name: second.cast(first.type)})])[name]
            second = both.take(column(np.arange(len(first)) + len(first) * integers(first.is_null())))
        found[name] = second
    return found
