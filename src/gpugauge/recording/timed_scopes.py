"""Logs the scopes that `gg.record` times on a graphics device, and pairs them with their timestamps.

A mark is the number of a timestamp that the back end has written into the program's commands.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, labels, labels_by
from gpugauge.model.errors import GaugeError
from gpugauge.model.scopes import Listener, Scope, place_in
from gpugauge.model.trees import ScopeTree
from gpugauge.recording.writer import tell

# A closed scope has six fields: its names from the outermost, its thread, and for each of its two ends the
# host's time and the mark, or -1. In an array of scopes, each field is a row and each scope a column.
PATH, THREAD, ENTERED, FIRST, LEFT, LAST, _RUNS, _ACTIVE = range(8)
FIELDS = 6
# In place of LEFT: it is a debug group, or its task has only paused, so that it has no row in `scopes`. Or
# it is a WebGPU pass, whose label is its last name.
GPU_ONLY, PASS = -1, -2
# The rows of an array of marks that have arrived.
MARK, TIME, SENT_AFTER = range(3)
_Stack = list[tuple[Scope, tuple[str, ...], int, int]]

# A command buffer may run again at any time, so scopes are kept after they have run. Most never run again:
# of those that ran once, only as many are kept as Vulkan has room for.
_MOST_THAT_RAN_ONCE = 16384
_MOST_OTHERS = 65536
_MOST_STRAY_MARKS = _MOST_STRAY_NAMES = 4096


def no_mark(commands: object) -> int:
    return -1


class _Thread(threading.local):
    def __init__(self, stacks: dict[threading.Thread, tuple[int, _Stack]]) -> None:
        self.own: tuple[int, _Stack] = threading.get_native_id(), []
        stacks[threading.current_thread()] = self.own


class MarkLog(Listener):
    """Listens to scopes on the program's threads, and calls `mark` at both ends of each.

    An error in `mark` is counted, and never reaches the program. `catch_up` is called once `scopes_left` has
    run out, before a scope begins, so that its time counts only against the scopes around it. The fields are
    kept in one flat list, since objects for each scope would cost more.
    """

    def __init__(self, on_frame: Callable[[], None]) -> None:
        self.on_frame, self.scopes_left = on_frame, sys.maxsize
        self.mark: Callable[[object], int] = no_mark
        self.catch_up: Callable[[], None] = lambda: None
        self.refused = 0  # how often `mark` has raised
        self.refusals: dict[type[Exception], str] = {}  # a warning for each kind of error
        self._stacks: dict[threading.Thread, tuple[int, _Stack]] = {}
        self._local = _Thread(self._stacks)
        self._closed: list[Any] = []

    def enter(self, entered: Scope) -> None:
        self.scopes_left = left = self.scopes_left - 1
        if left < 0:
            self.catch_up()
        stack = self._local.own[1]
        path = (*stack[-1][1], entered.name) if stack else (entered.name,)
        try:
            stack.append((entered, path, perf_counter_ns(), self.mark(entered.commands)))
        except Exception as error:
            stack.append((entered, path, perf_counter_ns(), -1))
            self._refuse(error)

    def exit(self, left: Scope) -> None:
        thread, stack = self._local.own
        at = -1 if stack and stack[-1][0] is left else place_in(stack, left)
        if at is None:
            return
        _, path, start_ns, first = stack[at]
        try:
            self._closed.extend((path, thread, start_ns, first, perf_counter_ns(), self.mark(left.commands)))
        except Exception as error:
            self._closed.extend((path, thread, start_ns, first, perf_counter_ns(), -1))
            self._refuse(error)
        finally:
            del stack[at]

    def begin_pass(self, names: tuple[str, ...], is_pass: bool) -> Callable[[int, int], None]:
        """A `PassListener`, which notes a pass or a debug group under the scopes that are open now."""
        self.scopes_left = left = self.scopes_left - 1
        if left < 0:
            self.catch_up()
        (thread, stack), start_ns = self._local.own, perf_counter_ns()
        path, kind = (*stack[-1][1], *names) if stack else names, PASS if is_pass else GPU_ONLY
        return lambda first, last: self._closed.extend((path, thread, start_ns, first, kind, last))

    def suspend(self, paused: Scope) -> tuple[int, int] | None:
        """Ends a stretch of a scope when its task pauses.

        A scope with a command buffer of its own needs no mark for that, and may not be given one.
        """
        thread, stack = self._local.own
        if (at := place_in(stack, paused)) is None:
            return None
        _, path, start_ns, first = stack.pop(at)
        if paused.commands is None:
            self._closed.extend((path, thread, start_ns, first, GPU_ONLY, self._mark_if_possible()))
        return start_ns, first

    def resume(self, resumed: Scope, state: tuple[int, int] | None) -> None:
        stack = self._local.own[1]
        start_ns, first = state or (perf_counter_ns(), -1)
        path = (*stack[-1][1], resumed.name) if stack else (resumed.name,)
        stack.append(
            (resumed, path, start_ns, self._mark_if_possible() if resumed.commands is None else first)
        )

    def _mark_if_possible(self) -> int:
        try:
            return self.mark(None)
        except Exception as error:
            self._refuse(error)
            return -1

    def _refuse(self, error: Exception) -> None:
        self.refused += 1
        if type(error) not in self.refusals:
            cause = str(error) if isinstance(error, GaugeError) else repr(error)
            self.refusals[type(error)] = warning = f"Some scopes have no GPU time. {cause}"
            tell(warning)

    def still_open(self) -> list[tuple[tuple[str, ...], int, int, int]]:
        """The first four fields of each open scope. Any one thread may ask."""
        opened, stacks, alive = [], self._stacks.copy(), set(threading.enumerate())
        for owner, (thread, stack) in stacks.items():
            if owner not in alive and not stack:
                del self._stacks[owner]
            opened += [(path, thread, start_ns, first) for _, path, start_ns, first in stack.copy()]
        return opened

    def take_closed(self) -> list[Any]:
        """The fields of the closed scopes, one scope after another. Any one thread may ask."""
        closed = self._closed.copy()
        del self._closed[: len(closed)]
        return closed


class TimedScopes:
    """Holds closed scopes until their marks arrive. A scope runs again each time its command buffer does."""

    def __init__(self) -> None:
        self.lost = self.added = self.marked = 0  # counts of scopes
        self._tree, self._nodes_kept = ScopeTree(), 0
        self._scopes = np.empty((8, 0), np.int64)  # by first mark
        self._waiting = np.empty((3, 0), np.int64)  # in the order in which they came
        self._forgotten_until = -1
        self._round = 0

    def add(self, closed: list[Any]) -> pa.Table:
        """Take over the scopes that a `MarkLog` has closed, and give their rows of the `scopes` table."""
        self._round += 1
        self._forget()
        added = np.zeros((8, len(closed) // FIELDS), np.int64)
        if closed:
            paths = closed[PATH::FIELDS]
            node_of = {path: self._tree.add(path) for path in dict.fromkeys(paths)}
            closed[PATH::FIELDS] = map(node_of.__getitem__, paths)
            added[:FIELDS] = np.array(closed, np.int64).reshape(-1, FIELDS).T
            added[_ACTIVE] = self._round
            marked = added.compress((added[FIRST] >= 0) & (added[LAST] > added[FIRST]), axis=1)
            self.added, self.marked = self.added + added.shape[1], self.marked + marked.shape[1]
            scopes = np.concatenate([self._scopes, marked], axis=1)
            self._scopes = scopes.take(np.argsort(scopes[FIRST], kind="stable"), axis=1)
        left = added.compress(added[LEFT] >= 0, axis=1)
        thread, start_ns, end_ns = map(column, left[[THREAD, ENTERED, LEFT]])
        rows = {"thread": thread, "start_ns": start_ns, "end_ns": end_ns}
        return pa.table(rows | self._tree.columns(left[PATH], "path"))

    def work_columns(self, scopes: Ints) -> dict[str, pa.Array]:
        """The name, kind and scope of their rows in the table `work`."""
        nodes, is_pass = scopes[PATH], scopes[LEFT] == PASS
        inside = np.where(is_pass, np.take(self._tree.parents, nodes), nodes) if is_pass.any() else nodes
        names = {
            "name": labels_by(nodes, self._tree.names.__getitem__),
            "kind": labels(is_pass, ("range", "pass")),
        }
        return names | self._tree.columns(inside, "scope")

    def runs(self, arrived: Sequence[Ints], open_marks: Sequence[int]) -> tuple[Ints, Ints, Ints]:
        """Takes marks that have arrived, and finds the runs of scopes that now have both ends.

        Gives three arrays with a column for each run: its scope, its first mark's arrival and its last's.
        """
        waited = self._waiting.shape[1]
        arrivals = np.concatenate([self._waiting, *arrived], axis=1)
        marks = arrivals[MARK]
        scope = _places(marks, self._scopes[FIRST])
        first = np.flatnonzero(scope >= 0)
        last = _next_arrivals(marks, self._scopes[LAST, scope[first]], first)
        first, last = first[last >= 0], last[last >= 0]
        np.add.at(self._scopes[_RUNS], scope[first], 1)
        self._scopes[_ACTIVE, scope[first]] = self._round

        unused = np.ones(len(marks), np.bool_)
        unused[first] = unused[last] = False
        awaited = unused & ((scope >= 0) | np.isin(marks, open_marks))
        stray = np.flatnonzero(unused & ~awaited)
        self.lost += int(np.count_nonzero(marks[stray[stray >= waited]] <= self._forgotten_until))
        # A scope that is still open may yet end on one of these.
        awaited[stray[-_MOST_STRAY_MARKS:]] = True
        self._waiting = arrivals[:, awaited]
        return (
            self._scopes.take(scope[first], axis=1),
            arrivals.take(first, axis=1),
            arrivals.take(last, axis=1),
        )

    def _forget(self) -> None:
        scopes = self._scopes
        once = scopes[_RUNS] == 1
        kept = np.ones(len(once), np.bool_)
        kept[np.flatnonzero(once)[:-_MOST_THAT_RAN_ONCE]] = False
        others = np.flatnonzero(~once)
        kept[others[np.argsort(scopes[_ACTIVE, others], kind="stable")[:-_MOST_OTHERS]]] = False
        if not kept.all():
            self._forgotten_until = max(self._forgotten_until, int(scopes[LAST, ~kept].max()))
            self._scopes = scopes = scopes.compress(kept, axis=1)
        # A program may give every scope a name of its own.
        if len(self._tree) > 2 * self._nodes_kept + _MOST_STRAY_NAMES:
            old, self._tree = self._tree, ScopeTree()
            used, place = np.unique(scopes[PATH], return_inverse=True)
            scopes[PATH] = np.array([self._tree.add(old.chain(node)) for node in used.tolist()], int)[place]
            self._nodes_kept = len(self._tree)


def _places(values: Ints, rising: Ints) -> Ints:
    """The index of each value in the sorted array `rising`, or -1."""
    at = np.searchsorted(rising, values)
    return np.where(np.append(rising, -1)[at] == values, at, -1)


def _next_arrivals(marks: Ints, wanted: Ints, after: Ints) -> Ints:
    """The first index in `marks` of each wanted mark beyond an index, or -1."""
    order = np.argsort(marks, kind="stable")
    keys = marks[order] * len(marks) + order
    found = np.append(order, -1)[np.searchsorted(keys, wanted * len(marks) + after)]
    return np.where(marks[found] == wanted, found, -1)
