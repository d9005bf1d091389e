"""What limits each kernel, why it is slow, and on which lines."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpugauge.analysis.kernels.groups import KernelGroup, kernel_groups, time_by_bound
from gpugauge.model.locations import line_text
from gpugauge.model.measurement import Figures
from gpugauge.model.names import distinct_short_names
from gpugauge.model.units import counted
from gpugauge.reports.document import (
    MOST_BRIEF_ROWS,
    Advice,
    Block,
    Column,
    Paragraph,
    Place,
    SourceText,
    Table,
    number,
    share,
    source_line,
    text,
    time,
)
from gpugauge.reports.text import clipped

_MOST_CAUSES = 5
_MOST_KERNELS_WITH_LINES = 3
# A line or a reason with less of the samples is not shown.
_HOT = 0.02
_MOST_REASONS = 3
# NVIDIA's names for what a warp is doing, in plain words.
_REASONS = {
    "selected": "running",
    "not_selected": "ready to run",
    "long_scoreboard": "waiting on memory",
    "short_scoreboard": "waiting on shared memory or a special function",
    "lg_throttle": "memory queue full",
    "mio_throttle": "shared memory queue full",
    "tex_throttle": "texture queue full",
    "math_pipe_throttle": "arithmetic pipe busy",
    "wait": "waiting on arithmetic",
    "barrier": "at a barrier",
    "membar": "at a memory fence",
    "drain": "finishing its stores",
    "gmma": "waiting on tensor cores",
    "warpgroup_arrive": "waiting on tensor cores",
    "branch_resolving": "branching",
    "no_instructions": "fetching instructions",
    "imc_miss": "fetching constants",
}


def source_of(checksums: Mapping[str, str], folders: Sequence[Path] = ()) -> SourceText:
    """Finds a line's text in `folders`, the working folder or a library's, if its file is unchanged."""
    places = [*folders, Path(), *map(Path, sys.path)]
    return lambda location: line_text(location, checksums.get(location.file), places)


def kernel_blocks(figures: Figures) -> list[Block]:
    """The causes first. A few dispatches are shown one by one, and many by name."""
    groups = kernel_groups(figures, by_name=len(figures.dispatches) > MOST_BRIEF_ROWS)
    names = distinct_short_names(group.name for group in groups)
    named = [(names[group.name], group) for group in groups]
    blocks: list[Block] = [*advice(named, figures.time.value)]
    # Some causes cannot show in a graph, or without a kernel's code, from which its local memory is known.
    kernels = [each for each in figures.dispatches if each.stalls]
    if not blocks and kernels and all(each.local_bytes is not None and not each.graph for each in kernels):
        blocks.append(Paragraph("Nothing to mend was found.", "good"))
    blocks += [verdict_table(named, "Dispatch"), _bounds(figures)]
    sampled = [(name, group) for name, group in named if group.stalls]
    for name, group in sampled[:_MOST_KERNELS_WITH_LINES]:
        blocks += [
            Paragraph(f"Warps of {name}: {reasons_text(group.stalls)}", "heading"),
            _lines(name, group),
        ]
    return blocks


def advice(named: Sequence[tuple[str, KernelGroup]], whole_ns: float | None) -> list[Advice]:
    """The costliest causes. With `whole_ns`, the kernels are of one measurement, which takes that long."""
    found = [
        Advice(
            title=cause.title if len(named) == 1 else f"{cause.title}, in {name}",
            evidence=cause.evidence,
            next_step=cause.next_step,
            at_stake_ns=cause.at_stake_ns,
            share=cause.at_stake_ns / whole_ns if cause.at_stake_ns and whole_ns else None,
            location=cause.location,
            link=None if whole_ns is None else Place(dispatch=group.longest),
        )
        for name, group in named
        for cause in group.causes
    ]
    return sorted(found, key=lambda each: -(each.at_stake_ns or 0))[:_MOST_CAUSES]


def verdict_table(named: Sequence[tuple[str, KernelGroup]], heading: str, linked: bool = True) -> Table:
    rows = [(name, group, group.verdict) for name, group in named if group.verdict]
    any_repeated = any(group.count != 1 for _, group in named)
    columns = [
        Column(heading, lambda r: text(r[0], clipped(r[1].name))),
        Column("Calls", lambda r: number(r[1].count if any_repeated else None)),
        Column("Time", lambda r: time(r[1].time_ns)),
        Column("Limit", lambda r: text(r[2].bound)),
        Column("Of peak", lambda r: share(None if (peak := r[2].percent_of_peak) is None else peak / 100)),
        Column("Flop/byte", lambda r: number(r[2].intensity, 2)),
        Column("Evidence", lambda r: text(r[2].evidence)),
    ]
    link = (lambda r: Place(dispatch=r[1].longest)) if linked else None
    return Table(
        "What limits each kernel", rows, columns, link=link, rest=shorter_ones, rest_in="in .kernels"
    )


def shorter_ones(rest: Sequence[object]) -> str:
    return counted(len(rest), "shorter one")


def reasons_text(stalls: Mapping[str, float]) -> str:
    """The largest reasons, as in "waiting on memory 82%, running 6%"."""
    largest = list(stalls.items())[:_MOST_REASONS]
    return ", ".join(
        f"{_REASONS.get(reason, reason.replace('_', ' '))} {part:.0%}"
        for at, (reason, part) in enumerate(largest)
        if not at or part >= _HOT
    )


def _bounds(figures: Figures) -> Block:
    totals = time_by_bound(figures) if len(figures.dispatches) > 1 else {}
    whole_ns = sum(totals.values()) or 1
    columns = [
        Column("Limit", lambda row: text(row[0])),
        Column("Time", lambda row: time(row[1])),
        Column("Share", lambda row: share(row[1] / whole_ns)),
    ]
    return Table("Time by limit", list(totals.items()), columns, whole=True)


def _lines(name: str, group: KernelGroup) -> Table:
    columns = [
        Column("Line", lambda line: text(line.location)),
        Column(
            "Share",
            lambda line: share(line.share),
            help="Of the warps' time. A wait for a load or a barrier counts on the line that it waits for.",
        ),
        Column("Doing", lambda line: text(reasons_text(line.stalls))),
        Column("Source", lambda line: source_line(line.location)),
    ]
    hot = [line for line in group.lines if line.share >= _HOT]
    return Table(f"Hot lines of {name}", hot, columns, rest_in="in .lines")
