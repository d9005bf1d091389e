"""Turns the events and ticks of one queue's submissions into ranges of GPU time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpugauge.backends.graphics.ticks import TickAxis
from gpugauge.columns.codes import Numbering
from gpugauge.layers import records as r
from gpugauge.model.source import ClockPair
from gpugauge.model.trees import ROOT, ScopeTree
from gpugauge.recording.graphics.counter_totals import CounterTotals
from gpugauge.timeline.clocks import DeviceClock

# The `kind` of each range, by the action that opens it.
KINDS = ("submission", "commands", "pass", "range")
# The fields of a range. Ranges lie one after another in a flat list of integers.
KIND, NAME, SCOPE, START, END = range(5)
FIELDS = 5
# The time of a timestamp that did not arrive.
_MISSING = -1
# Deeper than this, a program is leaking labels.
_DEEPEST = 64
# The name, scope and start of a range that is open. Its start is None if that could not be timed.
_Open = tuple[int, int, int | None]


class Names:
    """The names of a source's ranges, and the tree of its labels."""

    def __init__(self) -> None:
        self.ranges: Numbering[str] = Numbering()
        self.scopes = ScopeTree()
        self.submission = self.ranges.number("submission")
        self._labels: dict[tuple[int, bytes | None], tuple[int, int]] = {}
        self._passes: dict[tuple[int, object], int] = {}

    def label(self, parent: int, raw: bytes | None) -> tuple[int, int]:
        """The number of a label's name, and its scope."""
        if (found := self._labels.get((parent, raw))) is None:
            name = raw.decode(errors="replace") if raw else "(unnamed)"
            found = self._labels[parent, raw] = self.ranges.number(name), self.scopes.child(parent, name)
        return found

    def unnamed_pass(self, place: int, size: tuple[int, int]) -> int:
        """Such a pass is known by its place among those of its frame, and by its size."""
        if (found := self._passes.get((place, size))) is None:
            found = self._passes[place, size] = self.ranges.number(
                f"render pass {place} ({size[0]}×{size[1]})"
            )
        return found


class QueueRanges:
    """Labels may stay open from one submission to the next. Each submission then has a range for its part."""

    def __init__(self, device: int, name: str, bits: int, tick_ns: float) -> None:
        self.device, self.name = device, name
        self.clock: DeviceClock | None = None
        self._axis = TickAxis(bits, tick_ns)
        self.begin()

    def begin(self) -> None:
        """Starts afresh, as after a pause."""
        self._labels: list[bytes | None] = []
        self.lost = self._too_deep = 0
        self._frame: int | None = None
        self._unnamed_passes = 0

    def calibrate(self, pair: ClockPair) -> None:
        pair = self._axis.pair_in_ns(pair)
        self.clock = self.clock or DeviceClock(pair)
        self.clock.calibrate(pair)

    def times(self, runs: Sequence[r.Run]) -> list[list[int]]:
        """The host's time of each slot of each run."""
        sizes = [len(run.ticks) // 8 for run in runs]
        ticks = np.frombuffer(b"".join([run.ticks for run in runs]), np.uint64)
        known = np.flatnonzero(ticks)
        bounds = np.repeat(np.array([(run.submit_ns, run.read_ns) for run in runs], np.int64), sizes, axis=0)[
            known
        ]
        times = np.full(len(ticks), _MISSING)
        if len(known):
            device_ns = self._axis.to_ns(ticks[known], bounds[:, 0], int(bounds[-1, 1]))
            # Where the device's clock cannot be read, the first work is taken to start when it is submitted.
            submit_ns, read_ns = bounds[0].tolist()
            self.clock = self.clock or DeviceClock(
                ClockPair(submit_ns, int(device_ns[0]), read_ns - submit_ns)
            )
            if (on_host := self.clock.on_host(device_ns, bounds[:, 0], bounds[:, 1])) is not None:
                times[known] = on_host
            elif len(runs) > 1:  # the clock jumped among them
                return self.times(runs[: len(runs) // 2]) + self.times(runs[len(runs) // 2 :])
        flat, ends = times.tolist(), np.cumsum(sizes).tolist()
        return [flat[end - size : end] for size, end in zip(sizes, ends, strict=True)]

    def ranges(self, run: r.Run, times: list[int], names: Names, totals: CounterTotals | None) -> list[int]:
        """The fields of the ranges of one run. Its counters go into `totals`."""
        frame, queue_labels, pieces = run.frame, run.labels, run.pieces
        if frame is None or frame != self._frame:
            self._frame, self._unnamed_passes = frame, 0
        found: list[int] = []
        labels: list[_Open] = []
        others: list[list[_Open]] = [[], [], []]  # by kind
        outer = scope = ROOT
        raw_labels = self._labels

        def add(kind: int, opened: _Open, end: int | None) -> None:
            name, scope, start = opened
            if start is None or end is None:
                return
            if _MISSING < start <= end:
                found.extend((kind, name, scope, start, end))
            else:
                self.lost += 1

        for first, events, values in pieces:
            for action, name, slot in events:
                if action == r.COUNT:
                    if totals:
                        in_pass = others[r.OPEN_PASS][-1][0] if others[r.OPEN_PASS] else None
                        totals.begin_stretch(scope, in_pass, values.get(slot) if values else None)
                    continue
                time: Any = times[first + slot] if slot >= 0 else None
                if totals and time is not None:
                    totals.pass_time(time)
                if action == r.OPEN_LABEL:
                    if len(raw_labels) >= _DEEPEST:
                        self._too_deep += 1
                        continue
                    raw_labels.append(name)
                    name, scope = names.label(scope, name)
                    labels.append((name, scope, time))
                elif action == r.CLOSE_LABEL:
                    if self._too_deep:
                        self._too_deep -= 1
                    elif raw_labels:
                        raw_labels.pop()
                        if labels:  # or it closes between two submissions
                            add(r.OPEN_LABEL, labels.pop(), time)
                            scope = labels[-1][1] if labels else ROOT
                elif action == r.OPEN_PASS:
                    if isinstance(name, tuple):
                        self._unnamed_passes += 1
                        others[action].append((names.unnamed_pass(self._unnamed_passes, name), scope, time))
                    else:
                        others[action].append((names.ranges.number(name), scope, time))
                elif action == r.OPEN_COMMANDS:
                    # Labels that are open at the start of a primary buffer may close inside it.
                    others[action].append(
                        (names.ranges.number(name), scope if others[action] else outer, time)
                    )
                elif action == r.OPEN_SUBMISSION:
                    for at, raw in enumerate((*queue_labels, *raw_labels)):
                        name, scope = names.label(scope, raw)
                        labels.append((name, scope, time))
                        outer = scope if at < len(queue_labels) else outer
                    others[action].append((names.submission, outer, time))
                elif action == r.FORGET_LABELS:
                    del labels[len(queue_labels) :], raw_labels[:]
                    scope, self._too_deep = outer, 0
                elif opened := others[action - r.CLOSE_SUBMISSION]:
                    add(action - r.CLOSE_SUBMISSION, opened.pop(), time)
                    while action == r.CLOSE_SUBMISSION and labels:
                        add(r.OPEN_LABEL, labels.pop(), time)
        return found
