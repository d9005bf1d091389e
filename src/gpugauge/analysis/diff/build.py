"""Reads each side for what it holds, and puts the whole diff together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest

from gpugauge.analysis import caveats
from gpugauge.analysis.diff.alignment import Pace, paces_of
from gpugauge.analysis.diff.conditions import trace_differences
from gpugauge.analysis.diff.gate import gaps_in, gaps_in_job, judge, shares_nothing
from gpugauge.analysis.diff.measurements import measurement_changes
from gpugauge.analysis.diff.results import Changes, Diff, LineChange, batch_of
from gpugauge.analysis.diff.traces import trace_changes
from gpugauge.analysis.distributed.ranks import missing_ranks
from gpugauge.analysis.results import LineSummary, Summary
from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.measurements import Stored, read_measurements
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.source import Source
from gpugauge.parallel.local import local_map
from gpugauge.query.selection import EVERYTHING, Selection

# Lines have no intervals, so only a plain change is listed: this share of the line, and of all lines.
_LEAST_OF_LINE, _LEAST_OF_ALL = 0.1, 0.01

Pair = tuple[LineSummary | None, LineSummary | None]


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


def line_changes(old: Summary, new: Summary, paces: tuple[Pace, Pace]) -> list[LineChange]:
    """The largest effect first. Times are those of a steady step or, without steps, of the whole trace."""
    scales = [_steps_in_one(summary, pace) for summary, pace in zip((old, new), paces, strict=True)]

    def times_ns(line: LineSummary | None, scale: float) -> tuple[int, int]:
        if line is None:
            return 0, 0
        if not all(scales):
            return line.gpu_ns, line.idle_ns + line.unsteady_idle_ns
        return round(scale * (line.step_gpu_ns or 0)), round(scale * (line.step_idle_ns or 0))

    changes, whole_ns = [], sum(sum(times_ns(line, scales[0])) for line in old.lines)
    for before, after in _pairs(old, new):
        old_ns, new_ns = times_ns(before, scales[0]), times_ns(after, scales[1])
        effect_ns = sum(new_ns) - sum(old_ns)
        if abs(effect_ns) > max(_LEAST_OF_LINE * sum(old_ns), _LEAST_OF_ALL * whole_ns):
            changes.append(
                LineChange(
                    old_location=before.location if before else None,
                    new_location=after.location if after else None,
                    old_gpu_ns=old_ns[0],
                    new_gpu_ns=new_ns[0],
                    old_idle_ns=old_ns[1],
                    new_idle_ns=new_ns[1],
                    effect_ns=effect_ns,
                )
            )
    return sorted(changes, key=lambda change: -abs(change.effect_ns))


def _steps_in_one(summary: Summary, pace: Pace) -> float:
    """How many of the summary's steps make one of the diff's, which may be the other trace's. 0 for none."""
    if not (summary.steady and pace.lead and pace.lead.steps):
        return 0.0
    ratio = summary.steady.count / pace.lead.steps.steady_count
    return 1.0 if 2 / 3 < ratio < 3 / 2 else ratio


def _pairs(old: Summary, new: Summary) -> Iterator[Pair]:
    functions: defaultdict[tuple[str, str | None], tuple[list[LineSummary], ...]] = defaultdict(
        lambda: ([], [])
    )
    for side, summary in enumerate((old, new)):
        for line in sorted(summary.lines, key=lambda line: line.line or 0):
            functions[line.file, line.function][side].append(line)
    for (file, _), (before, after) in functions.items():
        checksums = old.checksums.get(file), new.checksums.get(file)
        same_numbers = {line.line for line in before} == {line.line for line in after}
        if checksums[0] == checksums[1] and (checksums[0] or same_numbers):
            olds, news = ({line.line: line for line in side} for side in (before, after))
            yield from ((olds.get(number), news.get(number)) for number in olds | news)
        else:
            yield from _aligned(before, after)


def _aligned(old: Sequence[LineSummary], new: Sequence[LineSummary]) -> Iterator[Pair]:
    """A capture holds no source text, so the lines of an edited function are told by what they launch."""
    before, after = ([line.main_work for line in side] for side in (old, new))
    for _, i, i_end, j, j_end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        yield from zip_longest(old[i:i_end], new[j:j_end])
