"""Which time a summary knows about, and which part of that its findings and its budget judge."""

from dataclasses import dataclass

import numpy as np

from gpugauge.analysis.frames.steps import Steps
from gpugauge.columns.arrays import Ints
from gpugauge.query.selection import Selection
from gpugauge.timeline.intervals import IntervalSet


@dataclass(frozen=True)
class Steady:
    """The steady steps or, where there are none, all the time from the first work to the last."""

    window: IntervalSet
    steps: int
    step_ends_ns: Ints  # of all steps, start-up's too


def find_steady(of_processes: list[Steps], active: IntervalSet, selection: Selection) -> Steady:
    """A user who chooses a window means all of it, so then every step inside it counts."""
    windows = []
    for steps in of_processes:
        judged = steps.steady
        if selection.has_window:
            judged = (steps.start_ns >= selection.from_ns) & (steps.end_ns <= selection.to_ns)
        if (count := int(np.count_nonzero(judged))) > 1:
            windows.append(
                Steady(IntervalSet(steps.start_ns[judged], steps.end_ns[judged]), count, steps.end_ns)
            )
    longest = max(windows, key=lambda steady: steady.window.length, default=None)
    if longest is None or longest.window.length <= (active.length // 2 if selection.has_window else 0):
        return Steady(active, 0, np.zeros(0, np.int64))
    # Processes that share a GPU may take their steps together, or one after the other.
    whole = IntervalSet(
        *(np.concatenate([getattr(w.window, edge) for w in windows]) for edge in ("start", "end"))
    )
    return Steady(whole, round(longest.steps * whole.length / longest.window.length), longest.step_ends_ns)
