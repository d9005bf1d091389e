"""Works out from a submission's events which ranges it holds, and between which of its timestamps each lies.

A program repeats the same few submissions, so each distinct one is worked out once.
"""

import functools
import marshal
from typing import Any, NamedTuple

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Numbering
from gpugauge.layers import records as r
from gpugauge.model.trees import ROOT, ScopeTree

# The `kind` of each range, by the action that opens it.
KINDS = ("submission", "commands", "pass", "range")
# The columns of `Layout.ranges`.
KIND, NAME, SCOPE, START, END = range(5)
# Deeper than this, a program is leaking labels.
_DEEPEST = 64
_LAYOUTS_KEPT = 256


class QueueState(NamedTuple):
    """What one submission hands on to the next on its queue."""

    labels: tuple[bytes | None, ...] = ()  # those that its command buffers left open
    too_deep: int = 0  # how many more are open
    unnamed_passes: int = 0  # in the frame so far


class Stretch(NamedTuple):
    """Where counters ran, from one event to the next."""

    piece: int
    key: int  # among the piece's counter values
    scope: int
    in_pass: int | None  # the pass's name
    start: int  # the nearest slots around it
    end: int


class Layout(NamedTuple):
    ranges: Ints  # a row for each, whose START and END are slots
    stretches: list[Stretch]
    state: QueueState  # after it


class Layouts:
    """Also numbers the names of the ranges, and keeps the tree of the labels."""

    def __init__(self) -> None:
        self.names: Numbering[str] = Numbering()
        self.scopes = ScopeTree()
        self.of = functools.lru_cache(_LAYOUTS_KEPT)(self._work_out)

    def _work_out(self, events: bytes, queue_labels: tuple[bytes, ...], state: QueueState) -> Layout:
        walk = _Walk(self, queue_labels, state)
        last = r.UNTIMED
        for piece, (first_slot, own) in enumerate(marshal.loads(events)):
            for action, name, slot in own:
                if action == r.COUNT:
                    walk.count(piece, slot)
                    continue
                if slot != r.SAME:
                    last = r.UNTIMED if slot == r.UNTIMED else first_slot + slot
                walk.step(action, name, last)
        return walk.layout()


class _Walk:
    """Each kind of range has a stack of its own, since a label may cross the edges of the others.

    A label that is open from one submission to the next has a range in each, without the time between them.
    """

    def __init__(self, layouts: Layouts, queue_labels: tuple[bytes, ...], state: QueueState) -> None:
        self._names, self._scopes, self._queue_labels = layouts.names, layouts.scopes, queue_labels
        self._labels, self._too_deep, self._unnamed_passes = list(state.labels), *state[1:]
        self._open: list[list[tuple[int, int, int]]] = [[] for _ in KINDS]  # name, scope and slot
        self._scope = self._queue_scope = ROOT
        self._ranges: list[tuple[int, ...]] = []
        self._stretches: list[Stretch] = []
        self._running: list[tuple[Any, ...]] = []  # stretches since the last timestamp
        self._last_slot = 0

    def layout(self) -> Layout:
        state = QueueState(tuple(self._labels), self._too_deep, self._unnamed_passes)
        return Layout(np.array(self._ranges, np.int64).reshape(-1, END + 1), self._stretches, state)

    def count(self, piece: int, key: int) -> None:
        passes = self._open[r.OPEN_PASS]
        self._running.append((piece, key, self._scope, passes[-1][0] if passes else None, self._last_slot))

    def step(self, action: int, name: Any, slot: int) -> None:
        if slot != r.UNTIMED:
            self._stretches += [Stretch._make((*fields, slot)) for fields in self._running]
            self._running, self._last_slot = [], slot
        if action == r.OPEN_LABEL and len(self._labels) >= _DEEPEST:
            self._too_deep += 1
        elif action == r.OPEN_LABEL:
            self._labels.append(name)
            self._open_label(name, slot)
        elif action == r.CLOSE_LABEL and self._too_deep:
            self._too_deep -= 1
        elif action == r.CLOSE_LABEL and self._labels:
            self._labels.pop()
            self._close(r.OPEN_LABEL, slot)
        elif action == r.FORGET_LABELS:
            del self._open[r.OPEN_LABEL][len(self._queue_labels) :]
            self._labels, self._too_deep, self._scope = [], 0, self._queue_scope
        elif action == r.OPEN_SUBMISSION:
            self._open_submission(slot)
        elif action == r.OPEN_COMMANDS:
            # Labels that are open at the start of a primary buffer may close inside it.
            scope = self._scope if self._open[action] else self._queue_scope
            self._open[action].append((self._names.number(name), scope, slot))
        elif action == r.OPEN_PASS:
            self._open[action].append((self._names.number(self._pass_name(name)), self._scope, slot))
        elif action not in (r.CLOSE_LABEL, r.SUSPEND):
            self._close(action - r.CLOSE_SUBMISSION, slot)
            while action == r.CLOSE_SUBMISSION and self._open[r.OPEN_LABEL]:
                self._close(r.OPEN_LABEL, slot)

    def _open_submission(self, slot: int) -> None:
        for name in self._queue_labels:
            self._open_label(name, slot)
        self._queue_scope = self._scope
        for raw in self._labels:
            self._open_label(raw, slot)
        self._open[r.OPEN_SUBMISSION].append((self._names.number("submission"), self._queue_scope, slot))

    def _open_label(self, raw: bytes | None, slot: int) -> None:
        name = raw.decode(errors="replace") if raw else "(unnamed)"
        self._scope = self._scopes.child(self._scope, name)
        self._open[r.OPEN_LABEL].append((self._names.number(name), self._scope, slot))

    def _pass_name(self, name: str | tuple[int, int]) -> str:
        """A pass without a name comes with its size, and is known by that and by its place in its frame."""
        if isinstance(name, str):
            return name
        self._unnamed_passes += 1
        return f"render pass {self._unnamed_passes} ({name[0]}×{name[1]})"

    def _close(self, kind: int, slot: int) -> None:
        if not self._open[kind]:  # as for a label that closes between two submissions
            return
        name, scope, start = self._open[kind].pop()
        if kind == r.OPEN_LABEL:
            self._scope = self._scopes.parents[scope]
        if r.UNTIMED not in (start, slot):
            self._ranges.append((kind, name, scope, start, slot))
