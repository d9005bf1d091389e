"""Turns submissions that have run into rows of the tables `work` and `frame_counters`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.backends.graphics.ticks import TickAxis
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, labels, labels_by
from gpugauge.layers.records import Run
from gpugauge.model.source import ClockPair
from gpugauge.model.trees import ROOT
from gpugauge.recording.graphics.layouts import (
    END,
    KIND,
    KINDS,
    NAME,
    SCOPE,
    START,
    Layout,
    Layouts,
    QueueState,
)
from gpugauge.timeline.clocks import DeviceClock

NO_FRAME = -1
# The time of a timestamp that did not arrive.
_MISSING = -1


class Queue:
    """One queue or context: its clock, and what its submissions hand on to each other."""

    def __init__(self, device: int, name: str, bits: int, tick_ns: float) -> None:
        self.device, self.name = device, name
        self.clock: DeviceClock | None = None
        self.state = QueueState()
        self._axis = TickAxis(bits, tick_ns)
        self._frame: int | None = None

    def calibrate(self, pair: ClockPair) -> None:
        pair = self._axis.pair_in_ns(pair)
        self.clock = self.clock or DeviceClock(pair)
        self.clock.calibrate(pair)

    def layout(self, run: Run, layouts: Layouts) -> Layout:
        if self.state.unnamed_passes and (run.frame is None or run.frame != self._frame):
            self.state = QueueState(*self.state[:2])
        layout = layouts.of(run.events, run.labels, self.state)
        self.state, self._frame = layout.state, run.frame
        return layout

    def times(self, runs: Sequence[Run]) -> list[Ints]:
        """For each run, the host's time of each of its slots."""
        sizes = [len(run.ticks) // 8 for run in runs]
        ticks = np.frombuffer(b"".join([run.ticks for run in runs]), np.uint64)
        times, known = np.full(len(ticks), _MISSING), np.flatnonzero(ticks)
        if len(known):
            bounds = np.array([(run.submit_ns, run.read_ns) for run in runs], np.int64)
            earliest_ns, latest_ns = np.repeat(bounds, sizes, axis=0)[known].T
            device_ns = self._axis.to_ns(ticks[known], earliest_ns, int(latest_ns[-1]))
            if self.clock is None:  # it cannot be read, so the first work is taken to start when submitted
                error_ns = int(latest_ns[0] - earliest_ns[0])
                self.clock = DeviceClock(ClockPair(int(earliest_ns[0]), int(device_ns[0]), error_ns))
            if (on_host := self.clock.on_host(device_ns, earliest_ns, latest_ns)) is not None:
                times[known] = on_host
            elif len(runs) > 1:  # the clock jumped among them
                return self.times(runs[: len(runs) // 2]) + self.times(runs[len(runs) // 2 :])
        return [times[end - size : end] for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


class Submission(NamedTuple):
    run: Run
    queue: Queue
    layout: Layout
    times: Ints


@dataclass
class Work:
    """The submissions of one frame, or one submission outside frames. `layouts` numbers its names."""

    layouts: Layouts
    submissions: list[Submission]
    frame: int = NO_FRAME  # its `id` in the table `frames`


def work_rows(works: Sequence[Work], layouts: Layouts) -> tuple[pa.Table, int]:
    """The ranges of some work, and how many were lost because a timestamp did not arrive or made no sense."""
    every = [one for work in works for one in work.submissions]
    of = np.repeat(np.arange(len(every)), [len(one.layout.ranges) for one in every])
    ranges = np.concatenate([one.layout.ranges for one in every]).T
    first_slot = np.cumsum([0, *(len(one.times) for one in every)])[of]
    start, end = np.concatenate([one.times for one in every])[ranges[[START, END]] + first_slot]
    usable = np.flatnonzero((start != _MISSING) & (start <= end))
    # Each range comes before those inside it.
    order = usable[np.lexsort([key[usable] for key in (ranges[SCOPE], ranges[KIND], -end, start)])]
    shared = [
        (work.frame, one.queue.device, one.run.queue, one.run.thread, one.run.submit_ns)
        for work in works
        for one in work.submissions
    ]
    frame, device, queue, thread, submit_ns = np.array(shared, np.int64)[of[order]].T
    queue_names = {one.run.queue: one.queue.name for one in every}
    rows = {
        "device": column(device),
        "queue": labels_by(queue, queue_names.__getitem__),
        "thread": column(thread),
        "name": labels_by(ranges[NAME, order], layouts.names.keys.__getitem__),
        "kind": labels(ranges[KIND, order], KINDS),
        "frame": column(frame, frame == NO_FRAME),
        "submit_ns": column(submit_ns),
        "start_ns": column(start[order]),
        "end_ns": column(end[order]),
    }
    return pa.table(rows | layouts.scopes.columns(ranges[SCOPE, order], "scope")), len(of) - len(order)


COUNTER_COLUMNS = ("frame", "device", "start_ns", "end_ns", "render_pass", "counter", "value", "report")
_Counted = tuple[Mapping[str, Any], int]  # the values of a stretch, and its time


def counter_rows(work: Work, combine: Mapping[str, str]) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """The scope and COUNTER_COLUMNS of each counter's total in the whole work, each label and each pass.

    A place lacks a counter unless all of its stretches have it. `combine` says how each counter adds up.
    """
    for device in dict.fromkeys(one.queue.device for one in work.submissions):
        own = [one for one in work.submissions if one.queue.device == device]
        known = np.concatenate([one.times[one.times != _MISSING] for one in own]).tolist() or [
            own[0].run.submit_ns
        ]
        shared = None if work.frame == NO_FRAME else work.frame, device, min(known), max(known)
        by_place: defaultdict[tuple[int, str | None], list[_Counted]] = defaultdict(list)
        for run, _, layout, times in own:
            for piece, key, scope, in_pass, start, end in layout.stretches:
                values, time_ns = (
                    (run.counters[piece] or {}).get(key, {}),
                    max(int(times[end] - times[start]), 1),
                )
                pass_name = None if in_pass is None else work.layouts.names.keys[in_pass]
                places = [(node, None) for node in (ROOT, *work.layouts.scopes.lineage(scope))]
                for place in (*places, (ROOT, pass_name)) if pass_name else places:
                    by_place[place].append((values, time_ns))
                reports = (name for name in values if combine[name] == "none")  # which cannot be added up
                yield from ((scope, (*shared, pass_name, name, None, values[name])) for name in reports)
        for (scope, pass_name), counted in by_place.items():
            for name, count in Counter(name for values, _ in counted for name in values).items():
                if count == len(counted) and combine[name] != "none":
                    yield scope, (*shared, pass_name, name, _total(name, combine[name], counted), None)


def _total(name: str, combine: str, counted: list[_Counted]) -> float | None:
    """A ratio is the mean of its stretches by their time. One with nothing to divide is NaN, and left out."""
    weighted = [(values[name], time_ns) for values, time_ns in counted if not math.isnan(values[name])]
    if not weighted:
        return None
    if combine == "ratio":
        return float(np.average([value for value, _ in weighted], weights=[ns for _, ns in weighted]))
    return float({"max": max, "min": min}.get(combine, sum)([value for value, _ in weighted]))
