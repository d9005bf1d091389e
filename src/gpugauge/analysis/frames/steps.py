"""A process's steps on the GPU's timeline, and the one rule for which of them are steady."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpugauge.analysis.frames.loops import Loop
from gpugauge.analysis.results import StepOrigin
from gpugauge.columns.arrays import Bools, Ints, Rows
from gpugauge.query.groups import Member

# A step that compiles, tunes or captures a graph takes many times as long as the others.
_WARMING_UP = 1.5
# A quick step can come before the one that captures a graph or compiles for a second shape.
_ALWAYS_SUSPECT = 3
_FEWEST_TO_SPARE_ONE = 3


@dataclass(frozen=True)
class Steps:
    """Each step lasts from the end of the previous one's GPU work to the end of its own.

    The host runs ahead and then waits, so on its own clock a steady loop can look fast or uneven.
    """

    process: int  # its code in the catalogue
    origin: StepOrigin
    start_ns: Ints
    end_ns: Ints
    # False for start-up, and for a step that was cut off or lacks rows. A slow step in the middle is steady.
    steady: Bools
    loop: Loop | None = None  # of steps that were found

    @property
    def steady_count(self) -> int:
        return int(np.count_nonzero(self.steady))


def steps_of(
    process: int, frames: Rows, origin: StepOrigin, members: Sequence[Member], loop: Loop | None
) -> Steps:
    """`frames` has each step's "start" and "end", and where they are known, "done" and "work".

    Those are the end of its GPU work and its count of rows. `members` are the sources that they come from.
    """
    end = np.maximum.accumulate(np.maximum(frames["end"], frames.get("done", frames["end"])))
    start = np.append(frames["start"][:1], np.maximum(frames["start"][1:], end[:-1]))
    steady = np.ones(len(end), np.bool_)
    recorded = any(member.source.kind == "recording" for member in members)
    # A profiler is mostly started after the warm-up, and its two steps are too few to do without one.
    if len(end) >= (_FEWEST_TO_SPARE_ONE if origin == "marked" and not recorded else 2):
        steady[: start_up_steps(end - start)] = False
    if "work" in frames and np.count_nonzero(steady) > 1:
        steady[-1] = frames["work"][-1] >= 0.9 * np.median(frames["work"][steady][:-1])
    for first_ns, last_ns in (hole for member in members for hole in member.holes_ns if hole[0] < hole[1]):
        steady &= (end <= first_ns) | (start >= last_ns)
    return Steps(process, origin, start, end, steady, loop)


def start_up_steps(time_ns: Ints) -> int:
    """The first step and the slow ones after it, as long as they are fewer than half."""
    slow = time_ns[: (len(time_ns) - 1) // 2] > _WARMING_UP * np.median(time_ns[1:])
    count = int(np.flatnonzero(slow[:_ALWAYS_SUSPECT]).max(initial=0)) + 1
    return count + int(np.append(slow[count:], False).argmin())
