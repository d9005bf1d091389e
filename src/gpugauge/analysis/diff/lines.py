"""Which lines of the program take more or less of the GPU's time. A line is followed if an edit moved it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import zip_longest

from gpugauge.analysis.diff.pace import Pace
from gpugauge.analysis.diff.results import LineChange
from gpugauge.analysis.results import LineSummary, Summary

# Lines have no intervals, so only a plain change is listed: this share of the line, and of all lines.
_LEAST_OF_LINE, _LEAST_OF_ALL = 0.1, 0.01

Pair = tuple[LineSummary | None, LineSummary | None]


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
