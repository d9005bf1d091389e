"""Which part of a run its findings and its budget judge."""

from dataclasses import dataclass

import numpy as np

from gpugauge.analysis.frames.steps import Steps
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.query.selection import Selection
from gpugauge.timeline.intervals import IntervalSet


@dataclass(frozen=True)
class Steady:
    known: IntervalSet  # the time in which idleness is known
    window: IntervalSet  # the steady steps or, where there are none, all the known time
    steps: int
    step_ends_ns: Ints  # of all steps, start-up's too


def find_steady(of_processes: list[Steps], known: IntervalSet, selection: Selection) -> Steady:
    found = []
    for steps in of_processes:
        judged = _judged(steps, known, selection)
        if (count := int(np.count_nonzero(judged))) > 1:
            window = IntervalSet(steps.start_ns[judged], steps.end_ns[judged])
            found.append(Steady(known, window, count, steps.end_ns))
    longest = max(found, key=lambda steady: steady.window.length, default=None)
    if longest is None or longest.window.length <= (known.length // 2 if selection.has_window else 0):
        return Steady(known, known, 0, np.zeros(0, np.int64))
    # Processes that share a GPU may take their steps together, or one after the other.
    windows = [steady.window for steady in found]
    whole = IntervalSet(np.concatenate([w.start for w in windows]), np.concatenate([w.end for w in windows]))
    return Steady(
        known, whole, round(longest.steps * whole.length / longest.window.length), longest.step_ends_ns
    )


def _judged(steps: Steps, known: IntervalSet, selection: Selection) -> Bools:
    """A user who chooses a window means all of it. No step counts that spans a hole in the capture."""
    judged = steps.steady
    if selection.has_window:
        judged = (steps.start_ns >= selection.from_ns) & (steps.end_ns <= selection.to_ns)
    holes = IntervalSet(known.end[:-1], known.start[1:])
    whole: Bools = holes.within(steps.start_ns, steps.end_ns) == 0
    return judged & whole
