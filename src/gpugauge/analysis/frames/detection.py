"""Cuts the work of a source without marks into steps: where its loop turns, or by the user's pattern."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpugauge.analysis.frames.loops import (
    WIDTHS,
    Loop,
    find_loop,
    is_regular,
    purposes_of,
    run_tokens,
    token_of,
)
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Bools, Ints, Rows, by_start, join, take
from gpugauge.columns.arrow import integers, label_codes, searched
from gpugauge.columns.codes import map_rows, rows_of_each
from gpugauge.model.trees import levels_of
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.groups import Member
from gpugauge.query.scan import NEVER, TIMES, Bundle, Scan, bundles, has_times, intervals, times

# The loop is learned from this many rows in the middle, so a step can have a third as many.
_SAMPLE_ROWS = 1 << 18
_FEWEST_ROWS = 4
# Each process takes half a millisecond, and a trace of a whole machine can have tens of thousands.
_MOST_PROCESSES = 256
# The operating system's packets and jobs have no names that say what they do.
_NAMELESS_KINDS = ("packet", "job")
# XLA's autotuner checks memory and results with these kernels, at most this many rows after each trial began.
_XLA_CHECK, _TRIAL_ROWS = re.compile(r"RedzoneAllocatorKernel|RepeatBufferKernel|xla_fp_comparison"), 6


@dataclass(frozen=True)
class Cut:
    """The steps of one process. `rows` has each one's "start", "end", "gpu" busy time and count of "work"."""

    rows: Rows
    loop: Loop | None  # None if the pattern cut them
    note: str | None = None


def cut_steps(
    member: Member, catalogue: Catalogue, pattern: re.Pattern[str] | None, like: Loop | None
) -> dict[int, Cut]:
    """The steps of each process that has any, by its code. Memory grows with the steps, not with the work."""
    work = _Work(member, catalogue, pattern)
    loops = work.loops(like)
    scope_ends = _scope_ends(member, catalogue, pattern) if pattern else {}
    cutters: dict[int, _Cutter] = {}
    for rows in work.in_order() if loops or pattern else ():
        for process, own in rows_of_each(rows["process"]):
            if process not in cutters and (pattern or process in loops):
                cutters[process] = _Cutter(loops.get(process), scope_ends.get(process))
            if process in cutters:
                cutters[process].add(take(rows, own))
    cuts = {
        process: cutter.by_pattern() if pattern else cutter.by_loop() for process, cutter in cutters.items()
    }
    return {process: cut for process, cut in cuts.items() if cut}


class _Work:
    """Reads a source's work twice: a sample to learn from, and then all of it."""

    def __init__(self, member: Member, catalogue: Catalogue, pattern: re.Pattern[str] | None) -> None:
        self._member, self._catalogue, self._pattern = member, catalogue, pattern
        self._bundles = bundles([member], "work")
        self._sampled: dict[int, Rows] = {}

    def loops(self, like: Loop | None) -> dict[int, Loop]:
        total = sum(bundle.rows for bundle in self._bundles)
        first, before, pieces = max(0, (total - _SAMPLE_ROWS) // 2), 0, []
        for bundle in self._bundles:
            if first - bundle.rows < before < first + _SAMPLE_ROWS:
                rows = self._sampled[id(bundle)] = by_start(self._load(bundle, to_learn=True))
                pieces.append(take(rows, slice(max(0, first - before), first + _SAMPLE_ROWS - before)))
            before += bundle.rows
        sample = by_start(join(pieces)) if pieces else None
        loops = {}
        counts = np.bincount(sample["process"]) if sample else np.empty(0, np.int64)
        busiest = set(np.argsort(-counts, kind="stable")[:_MOST_PROCESSES].tolist())
        for process, own in rows_of_each(sample["process"]) if sample else ():
            if process not in busiest:
                continue
            rows = take(sample or {}, own)
            if len(rows["token"]) >= _FEWEST_ROWS and (loop := find_loop(rows, total <= _SAMPLE_ROWS, like)):
                loops[process] = loop
        return loops

    def in_order(self) -> Iterator[Rows]:
        def load(bundle: Bundle) -> Rows:
            rows = self._sampled.pop(id(bundle), None) or self._load(bundle, to_learn=False)
            return {name: values for name, values in rows.items() if name not in ("purpose", "launch")}

        return (take(chunk.rows, chunk.fresh) for chunk in Scan(self._bundles, load).chunks())

    def _load(self, bundle: Bundle, to_learn: bool) -> Rows:
        member, pattern = self._member, self._pattern
        extra = ["direction", "correlation"] * to_learn + ["submit_ns"] * bool(pattern)
        work = read_columns(bundle.parts, "work", ["pid", "device", "name", "kind", *TIMES, *extra])
        rows = intervals(member, work)
        rows["process"] = map_rows(partial(self._catalogue.process, member), work["pid"])
        code, names = label_codes(work["name"])
        rows["token"] = np.array([*map(token_of, names), 0])[code] + (integers(work["device"]) << 32)
        if to_learn:
            rows["purpose"] = purposes_of(code, names, work["direction"])
            launch = integers(work["correlation"])
            rows["launch"] = np.where(launch > 0, launch, -rows["start"])
        if pattern:
            rows["matches"] = map_rows(lambda name: bool(pattern.search(name or "")), work["name"]) > 0
            submit = times(member, work["submit_ns"])
            rows["submit"] = np.where(submit == NEVER, rows["start"], submit)
        named_kind = map_rows(lambda kind: kind not in _NAMELESS_KINDS or bool(pattern), work["kind"]) > 0
        return take(rows, has_times(rows) & named_kind & ~_in_trials(code, names))


def _in_trials(code: Ints, names: Sequence[str]) -> Bools:
    """Which rows are trials of XLA's autotuner. In a short run they can outnumber the program's own work."""
    checks = np.flatnonzero(np.isin(code, searched(_XLA_CHECK, names)))
    near = np.zeros(len(code), np.bool_)
    near[(checks[:, None] + np.arange(-_TRIAL_ROWS, 2)).clip(0, len(code) - 1)] = True
    return near


def _scope_ends(member: Member, catalogue: Catalogue, pattern: re.Pattern[str]) -> Mapping[int, Ints]:
    """For each process, when its scopes whose own names match ended on the host."""

    def matches(path: str | None, levels: str | None) -> bool:
        return any(map(pattern.search, levels_of(path, levels)[-1:]))

    ends = defaultdict(list)
    for bundle in bundles([member], "scopes"):
        scopes = read_columns(bundle.parts, "scopes", ["pid", "path", "scope_levels", "end_ns"])
        end = times(member, scopes["end_ns"])
        wanted = (map_rows(matches, scopes["path"], scopes["scope_levels"]) > 0) & (end != NEVER)
        process = map_rows(partial(catalogue.process, member), scopes["pid"])
        for code, own in rows_of_each(process[wanted]):
            ends[code].append(end[wanted][own])
    return {process: np.sort(np.concatenate(found)) for process, found in ends.items()}


class _Cutter:
    """Takes one process's work in the order of time, and keeps its running totals wherever a step may end.

    The totals are "work", the number of rows so far, "gpu", the busy time so far, and "end", the latest end.
    """

    def __init__(self, loop: Loop | None, scope_ends: Ints | None) -> None:
        self._loop, self._scope_ends = loop, scope_ends
        self._first_ns = NEVER
        self._totals: Rows = {name: np.zeros(1, np.int64) for name in ("work", "gpu", "end")}
        self._recent: Ints = np.empty(0, np.int64)  # the last few tokens
        self._due: Ints = np.empty(0, np.int64)  # rows that end a step, and have not come yet
        self._scopes_passed = 0
        self._turns: list[Rows] = []
        self._matches: list[Rows] = []

    def add(self, rows: Rows) -> None:
        start, end, seen = rows["start"], rows["end"], int(self._totals["work"][0])
        if not seen:
            self._first_ns = self._totals["end"][0] = int(start[0])
        reach = np.maximum.accumulate(np.append(self._totals["end"], end))
        busy = np.maximum(end - np.maximum(start, reach[:-1]), 0)
        # Place i holds the totals before row i.
        gpu = np.cumsum(np.append(self._totals["gpu"], busy))
        totals = {"work": np.arange(seen, seen + len(end) + 1), "gpu": gpu, "end": reach}
        if loop := self._loop:
            tokens = np.append(self._recent, rows["token"])
            hits = run_tokens(tokens, loop.anchor.width)[len(self._recent) :] == loop.anchor.token
            due = np.append(self._due, np.flatnonzero(hits) + seen + loop.offset + 1)
            self._turns.append(take(totals, due[due <= seen + len(end)] - seen))
            self._due, self._recent = due[due > seen + len(end)], tokens[-max(WIDTHS) :]
        if self._scope_ends is not None:
            passed = np.append(
                self._scopes_passed, np.searchsorted(self._scope_ends, rows["submit"], "right")
            )
            passed = np.maximum.accumulate(passed)
            self._matches.append(take(totals, np.flatnonzero(np.diff(passed))))
            self._scopes_passed = int(passed[-1])
        elif "matches" in rows:
            self._matches.append(take(totals, np.flatnonzero(rows["matches"]) + 1))
        self._totals = take(totals, np.array([-1]))

    def by_loop(self) -> Cut | None:
        ends = self._loop_ends()
        return None if ends is None else Cut(self._steps(ends), self._loop)

    def by_pattern(self) -> Cut | None:
        last_scope = self._scope_ends is not None and self._scopes_passed < len(self._scope_ends)
        ends = join([*self._matches, *[self._totals] * last_scope])
        ends, note = take(ends, ends["work"] > 0), None
        if not len(ends["work"]):
            return None
        if (turns := self._loop_ends()) is not None:
            turn = np.searchsorted(turns["work"], ends["work"])
            if (each := int(np.median(np.bincount(turn, minlength=len(turns["work"]))))) > 1:
                gaps = np.diff(ends["work"])
                note = f"The pattern for steps matches {each} times in each step that the work repeats in. "
                if np.quantile(gaps, 1 - 0.5 / each) < 1.25 * np.median(gaps):
                    note += "The matches are evenly spaced, so each was taken as a step."
                else:
                    ends = take(ends, np.append(np.diff(turn) > 0, True))
                    note += "Only the last match in each ends a step."
        return Cut(self._steps(ends), None, note)

    def _loop_ends(self) -> Rows | None:
        """Start-up and evaluation run the anchor too, but not at its pace. They join the next step."""
        if not self._turns or len((ends := join(self._turns))["work"]) < 2:
            return None
        gaps = np.diff(ends["work"])
        period = int(np.sort(gaps)[(len(gaps) - 1) // 2])
        regular = np.flatnonzero(is_regular(gaps, period))
        keep: Bools = np.append(True, gaps > 0.6 * period)
        keep[: regular[0]] = keep[regular[-1] + 2 :] = False
        keep[regular[0]] = True
        return take(ends, keep)

    def _steps(self, ends: Rows) -> Rows:
        counted: Sequence[str] = ("work", "gpu")
        start = np.append(self._first_ns, ends["end"][:-1])
        return {"start": start, "end": ends["end"], **{n: np.diff(ends[n], prepend=0) for n in counted}}
