"""Reads each side for what it holds, finds the lines that changed, and puts the whole diff together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest

from gpugauge.analysis import caveats
from gpugauge.analysis.breakdown.lines import CodeTimes
from gpugauge.analysis.breakdown.one_pass import Breakdown
from gpugauge.analysis.diff.alignment import SteppedGroup, SteppedTrace, align
from gpugauge.analysis.diff.conditions import trace_differences
from gpugauge.analysis.diff.gate import gaps_in, gaps_in_job, judge, shares_nothing
from gpugauge.analysis.diff.measurements import measurement_changes
from gpugauge.analysis.diff.results import Changes, Diff, LineChange, batch_of
from gpugauge.analysis.diff.traces import trace_changes
from gpugauge.analysis.results import LineSummary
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
    """The old or the new run of a diff."""

    name: str
    measurements: Sequence[Stored]
    capture: CaptureReader | None = None  # for its trace; it must stay open until the diff is made

    @property
    def sources(self) -> list[Source]:
        return self.capture.sources if self.capture else []


def read_side(capture: CaptureReader, selection: Selection = EVERYTHING) -> Side:
    stored = [s for s in read_measurements(capture) if selection.wants_source(s.source)]
    return Side(capture.name, stored, capture)


def diff_sides(
    old: Side,
    new: Side,
    fail_above: float | None = None,
    allow_vanished: bool = False,
    selection: Selection = EVERYTHING,
) -> Diff:
    """Compare two runs. With `fail_above`, a percentage, the result has a gate too."""
    traces = align(old.capture, new.capture, selection)
    length, batches = trace_changes(*traces, trace_differences(old.capture, new.capture))
    changes = Changes.ranked(batch_of(measurement_changes(old.measurements, new.measurements)), *batches)
    whole = list(changes.of_kind("measurement", "work", "frames"))
    warnings, has_figures = [], (any(c.old for c in whole), any(c.new for c in whole))
    for side, trace, has_any in zip((old, new), traces, has_figures, strict=True):
        if side.capture and (not has_any or (selection.frame_on and not trace.lead)):
            summarise(side.capture, selection)  # raises the error that says why there is nothing
        warnings += [f"{side.name}: {warning}" for warning in _warnings(side, trace)]
    if fail_above is None and shares_nothing(changes):
        warnings.append("The two share nothing: no measurement, kernel or scope is in both.")
    lacks = [*gaps_in(old.name, old.sources), *gaps_in(new.name, new.sources)]
    lacks += gaps_in_job(new.name, (old.sources, new.sources), [trace.step_counts() for trace in traces])
    code = CodeTimes(), CodeTimes()
    if length and length.is_known and all(s.capture and s.capture.parts("stacks") for s in (old, new)):
        for own, trace in zip(code, traces, strict=True):
            for of_group in local_map(_code_times, trace.groups):
                own.merge(of_group)
    return Diff(
        old=old.name,
        new=new.name,
        warnings=list(dict.fromkeys(warnings)),
        differences=list(dict.fromkeys(each for change in whole for each in change.differences)),
        length=length,
        changes=changes,
        lines=_line_changes(*code),
        checksums=code[1].checksums,
        gate=None if fail_above is None else judge(changes, length, lacks, fail_above, allow_vanished),
    )


def _warnings(side: Side, trace: SteppedTrace) -> Iterator[str]:
    if trace.groups:
        yield from caveats.software_warnings(side.sources)
    yield from caveats.source_warnings(side.sources)
    yield from caveats.missing_rank_warnings(side.sources)
    yield from trace.notes


def _code_times(group: SteppedGroup) -> CodeTimes:
    breakdown = Breakdown(group.catalogue, group.streams)
    breakdown.count_stacks()
    return breakdown.code_times()


def _line_changes(old: CodeTimes, new: CodeTimes) -> list[LineChange]:
    """The largest effect first. Times are those of a steady step or, without steps, of the whole trace."""

    def times_ns(line: LineSummary | None) -> tuple[int, int]:
        if line and old.has_steps and new.has_steps:
            return line.step_gpu_ns or 0, line.step_idle_ns or 0
        return (line.gpu_ns, line.idle_ns + line.unsteady_idle_ns) if line else (0, 0)

    changes, pairs = [], list(_pairs(old, new))
    whole_ns = sum(sum(times_ns(before)) for before, _ in pairs)
    for before, after in pairs:
        old_ns, new_ns = times_ns(before), times_ns(after)
        effect_ns = sum(new_ns) - sum(old_ns)
        if abs(effect_ns) > max(_LEAST_OF_LINE * sum(old_ns), _LEAST_OF_ALL * whole_ns):
            change = LineChange(
                old_location=before.location if before else None,
                new_location=after.location if after else None,
                old_gpu_ns=old_ns[0],
                new_gpu_ns=new_ns[0],
                old_idle_ns=old_ns[1],
                new_idle_ns=new_ns[1],
                effect_ns=effect_ns,
            )
            changes.append(change)
    return sorted(changes, key=lambda change: -abs(change.effect_ns))


def _pairs(old: CodeTimes, new: CodeTimes) -> Iterator[Pair]:
    """Each old line with its new one, which is followed if an edit moved it."""
    functions: dict[tuple[str, str | None], tuple[list[LineSummary], ...]] = defaultdict(lambda: ([], []))
    for side, code in enumerate((old, new)):
        for line in sorted(code.line_summaries(), key=lambda line: line.line or 0):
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
    """A capture holds no source text, so the lines of an edited function are told by what they do."""
    before, after = ([line.main_work or line.idle_cause for line in side] for side in (old, new))
    for _, i, i_end, j, j_end in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        yield from zip_longest(old[i:i_end], new[j:j_end])
