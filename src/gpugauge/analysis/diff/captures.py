"""Reads each side for what it holds, and puts the whole diff together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpugauge.analysis import caveats
from gpugauge.analysis.diff.conditions import trace_differences
from gpugauge.analysis.diff.gate import gaps_in, gaps_in_job, judge, shares_nothing
from gpugauge.analysis.diff.lines import line_changes
from gpugauge.analysis.diff.measurements import measurement_changes
from gpugauge.analysis.diff.pace import Pace, paces_of
from gpugauge.analysis.diff.results import Changes, Diff, batch_of
from gpugauge.analysis.diff.traces import trace_changes
from gpugauge.analysis.distributed.ranks import missing_ranks
from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.measurements import Stored, read_measurements
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.source import Source
from gpugauge.parallel.local import local_map
from gpugauge.query.selection import EVERYTHING, Selection


@dataclass(frozen=True)
class Side:
    name: str
    measurements: Sequence[Stored]
    capture: CaptureReader | None = None  # for its trace; it must stay open until the diff is made

    @property
    def sources(self) -> list[Source]:
        return self.capture.sources if self.capture else []


def read_side(capture: CaptureReader, selection: Selection = EVERYTHING) -> Side:
    stored = [s for s in read_measurements(capture) if selection.wants(s.source.pid, s.source.program)]
    return Side(capture.name, stored, capture)


def diff_sides(
    old: Side,
    new: Side,
    fail_above: float | None = None,
    allow_vanished: bool = False,
    selection: Selection = EVERYTHING,
) -> Diff:
    """`fail_above` is a percentage."""
    paces = paces_of(old.capture, new.capture, selection)
    traces = trace_changes(*paces, trace_differences(old.capture, new.capture))
    changes = Changes.ranked(
        batch_of(measurement_changes(old.measurements, new.measurements)), *traces.batches
    )
    whole = list(changes.of_kind("measurement", "work", "frames"))
    warnings = []
    for side, pace, found in zip(
        (old, new), paces, ([c.old for c in whole], [c.new for c in whole]), strict=True
    ):
        if side.capture and (not any(found) or (selection.frame_on and not pace.lead)):
            summarise(side.capture, selection)  # raises the error that says why there is nothing
        warnings += [f"{side.name}: {warning}" for warning in _warnings(side, pace)]
    if fail_above is None and shares_nothing(changes):
        warnings.append("The two share nothing: no measurement, kernel or scope is in both.")
    gaps = [*gaps_in(old.name, old.sources), *gaps_in(new.name, new.sources)]
    gaps += gaps_in_job(new.name, (old.sources, new.sources), [pace.step_counts() for pace in paces])
    lines, checksums = [], {}
    comparable = traces.length and (traces.length.by != "time" or traces.length.confirmed)
    if (
        comparable
        and old.capture
        and new.capture
        and old.capture.parts("stacks")
        and new.capture.parts("stacks")
    ):
        before, after = (summarise(capture, selection, local_map) for capture in (old.capture, new.capture))
        lines, checksums = line_changes(before, after, paces), after.checksums
    return Diff(
        old=old.name,
        new=new.name,
        warnings=list(dict.fromkeys(warnings)),
        differences=list(dict.fromkeys(each for change in whole for each in change.differences)),
        length=traces.length,
        changes=changes,
        lines=lines,
        checksums=checksums,
        gate=None if fail_above is None else judge(changes, traces.length, gaps, fail_above, allow_vanished),
    )


def _warnings(side: Side, pace: Pace) -> Iterator[str]:
    if pace.groups:
        yield from caveats.software_warnings(side.sources)
    yield from caveats.source_warnings(side.sources)
    present = len({source.rank for source in side.sources} - {None})
    yield from caveats.rank_warnings(missing_ranks(side.sources), present, set(), frozenset())
    yield from pace.notes
