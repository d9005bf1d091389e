"""The frames or steps by which two traces are compared, chosen so that a step means the same in both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpugauge.analysis.frames.loops import Loop
from gpugauge.analysis.frames.steps import Steps, start_up_steps
from gpugauge.analysis.frames.streams import Stream, read_streams
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrays import take
from gpugauge.model.units import duration
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.groups import plan_groups
from gpugauge.query.selection import Selection

# A helper process's little loop is not the program's.
_LEAST_SHARE_OF_LEAD = 0.05
# A colder cache can cost a few more slow steps. Beyond that, a longer start-up is a change like any other.
_MORE_START_UP_STEPS = 4


@dataclass(frozen=True)
class SteppedGroup:
    catalogue: Catalogue
    streams: list[Stream]  # the longest of each chosen process


@dataclass(frozen=True)
class SteppedTrace:
    """A trace's groups with the frames or steps to compare it by, and notes for the user on those."""

    groups: list[SteppedGroup]
    notes: list[str]

    @cached_property
    def lead(self) -> Stream | None:
        """The stream of the busiest process."""
        streams = [stream for each in self.groups for stream in each.streams]
        return max(streams, key=lambda stream: (_busy_ns(stream), stream.count), default=None)

    @property
    def loop(self) -> Loop | None:
        return self.lead.steps.loop if self.lead and self.lead.steps else None

    @property
    def is_marked(self) -> bool:
        return self.lead is not None and self.loop is None

    def step_counts(self) -> list[int]:
        """The number of steps in each process that leads."""
        streams = (stream for each in self.groups for stream in each.streams)
        return [stream.count for stream in streams if stream.steps and self.leads(stream)]

    def leads(self, stream: Stream) -> bool:
        """Whether work is counted by this stream: the lead itself, or the steps of a rank beside it."""
        lead = self.lead
        if lead is None or not (lead.steps and stream.steps):
            return stream is lead
        alike = (lead.steps.loop is None) == (stream.steps.loop is None)
        return alike and _busy_ns(stream) >= _LEAST_SHARE_OF_LEAD * _busy_ns(lead)


def align(
    old: CaptureReader | None, new: CaptureReader | None, selection: Selection
) -> tuple[SteppedTrace, SteppedTrace]:
    """Both traces, with steps that mean the same. If both have work, either both have steps or neither."""
    sides = [[Catalogue(group, selection) for group in plan_groups(c)] if c else [] for c in (old, new)]
    traces = list(map(_stepped, sides))
    if not all(capture and capture.parts("work") for capture in (old, new)):
        return traces[0], traces[1]
    notes = []
    if traces[0].is_marked != traces[1].is_marked:
        notes.append("Only one trace has marked frames or steps, so both are compared as if neither had.")
        traces = [_stepped(s, marks=False) if t.is_marked else t for s, t in zip(sides, traces, strict=True)]
    if not traces[0].is_marked and not _same_loop(*traces):
        options = [
            [traces[0], _stepped(sides[1], traces[0].loop, marks=False)] if traces[0].loop else traces,
            [_stepped(sides[0], traces[1].loop, marks=False), traces[1]] if traces[1].loop else traces,
        ]
        without = [_with_streams(trace, lambda _: None) for trace in traces]
        traces = max((pair for pair in options if _same_loop(*pair)), key=_how_telling, default=without)
    before, after = traces
    if before.lead and before.lead.steps:
        baseline = before.lead.steps
        after = _with_streams(after, lambda stream: _with_start_up_like(baseline, stream))
        steps = after.lead and after.lead.steps
        if steps and _start_up_ns(steps) > _allowed_start_up_ns(baseline):
            took, was = (duration(_start_up_ns(side)) for side in (steps, baseline))
            notes += [f"Start-up took {took}, against {was} in the old run. Only steady steps are compared."]
    return before, replace(after, notes=[*after.notes, *notes])


def _stepped(catalogues: list[Catalogue], like: Loop | None = None, marks: bool = True) -> SteppedTrace:
    groups, notes = [], []
    for catalogue in catalogues:
        streams = sorted(read_streams(catalogue, like, marks), key=lambda stream: stream.count)
        wanted = catalogue.wanted_processes()
        longest = {s.process: s for s in streams if wanted[s.process] and len(s.steady_rows()["end"])}
        groups.append(SteppedGroup(catalogue, list(map(_without_first_frames, longest.values()))))
        notes += [stream.note for stream in streams if stream.note]
    return SteppedTrace(groups, notes)


def _without_first_frames(stream: Stream) -> Stream:
    """A swap chain's first frames load and compile too, which would weigh more in the shorter trace."""
    time_ns = stream.rows["end"] - stream.rows["start"]
    if stream.steps or len(time_ns) < 3:
        return stream
    first = min(start_up_steps(time_ns), 1 + _MORE_START_UP_STEPS)
    return replace(stream, rows=take(stream.rows, slice(first, None)))


def _busy_ns(stream: Stream) -> float:
    return float(np.maximum(stream.rows["gpu"], 0).sum(dtype=np.float64))


def _same_loop(old: SteppedTrace, new: SteppedTrace) -> bool:
    return bool(old.loop and new.loop and old.loop.others & new.loop.others)


def _how_telling(pair: list[SteppedTrace]) -> tuple[bool, int]:
    """Of two ways to align, that with confirmed steps is the better, and then that with more."""
    return all(p.loop and p.loop.confirmed for p in pair), min(p.lead.count if p.lead else 0 for p in pair)


def _with_streams(trace: SteppedTrace, change: Callable[[Stream], Stream | None]) -> SteppedTrace:
    groups = [replace(each, streams=list(filter(None, map(change, each.streams)))) for each in trace.groups]
    return replace(trace, groups=groups)


def _with_start_up_like(baseline: Steps, stream: Stream) -> Stream:
    """After its first step, a run may start up about as long as the baseline did. The rest is judged."""
    if stream.steps is None:
        return stream
    steps = stream.steps
    # The first turn that is found is often just a part of the program's first step, which compiles.
    first = 2 if steps.loop else 1
    spent_ns = np.cumsum((steps.end_ns - steps.start_ns)[first:])
    within = first + int(np.searchsorted(spent_ns, _allowed_start_up_ns(baseline), side="right"))
    steady = steps.steady.copy()
    steady[min(within, int(baseline.steady.argmax()) + _MORE_START_UP_STEPS) : steady.argmax()] = True
    return replace(stream, steps=replace(steps, steady=steady))


def _start_up_ns(steps: Steps) -> int:
    return int((steps.end_ns - steps.start_ns)[: steps.steady.argmax()].sum())


def _allowed_start_up_ns(baseline: Steps) -> float:
    usual_ns = float(np.median(baseline.end_ns - baseline.start_ns))
    return 2 * _start_up_ns(baseline) + _MORE_START_UP_STEPS * usual_ns
