"""One trace as a diff needs it: the time and the GPU's work of each steady step, and what each name costs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from gpugauge.analysis.diff.alignment import Pace, PacedGroup
from gpugauge.analysis.diff.costs import Costs, Keys, Tally
from gpugauge.analysis.frames.streams import Stream
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Bools, Floats, Ints, Rows, take
from gpugauge.columns.arrow import column, labels_from, with_columns
from gpugauge.columns.codes import Numbering, map_rows, relabelled, rows_of_each, sums
from gpugauge.model.source import LABELS_SAMPLED
from gpugauge.model.tables import FOREVER, LABEL, STEPS
from gpugauge.model.trees import levels_of, stored_levels
from gpugauge.query.groups import Member
from gpugauge.query.scan import TIMES, Bundle, Chunk, Scan, bundles, has_times, intervals
from gpugauge.stats.estimates import BATCHES
from gpugauge.timeline.intervals import IntervalSet
from gpugauge.timeline.nesting import enclosing

_WORK_COLUMNS = ("pid", "device", "queue", "name", "kind", "scope", "scope_levels", *TIMES)
_NESTING_KINDS = ("submission", "commands", "pass", "range")
# In a scope's key, this parts the path from the levels that are stored with it.
_BEFORE_LEVELS = "\0"


@dataclass(frozen=True)
class Names:
    """The kernels and scopes of both traces."""

    kernels: Keys = field(default_factory=Keys)
    scopes: Keys = field(default_factory=Keys)


@dataclass(frozen=True)
class Profile:
    """Series have a value for each steady step, which is the mean over the ranks."""

    count: int  # of the lead's frames or steps, steady or not; 0 without any
    times_ns: dict[str, Floats]  # by process name, or STEPS; the lead's comes first
    busy_ns: Floats
    innermost_ns: Floats  # the same without ranges that hold other ranges
    unjudged_ns: float  # busy time after the last steady step; all of it without steps
    span_ns: int
    kernels: Costs
    scopes: Costs
    is_pass: Bools  # for each kernel key: it names a graphics pass or range
    holds_others: Bools  # the same for a range with ranges inside


def scope_path(key: str) -> str:
    return key.partition(_BEFORE_LEVELS)[0]


def profile_of(pace: Pace, names: Names) -> Profile:
    """Takes one pass over the work."""
    reader = _Reader(names)
    all_bins = [bins for group in pace.groups for bins in reader.read(group, pace)]
    stepped = [bins for bins in all_bins if bins.steps]
    steps_in_batch = sum(
        (np.bincount(b.batch[:-1], minlength=BATCHES) for b in stepped), np.zeros(BATCHES, int)
    )
    reader.roll_up_scopes()
    size = len(names.kernels)
    return Profile(
        count=pace.lead.count if pace.lead else 0,
        times_ns=_times(pace),
        busy_ns=_mean_by_step([bins.busy_ns[:-1] for bins in stepped]),
        innermost_ns=_mean_by_step([bins.innermost_ns[:-1] for bins in stepped]),
        unjudged_ns=sum(int(bins.busy_ns[-1]) for bins in all_bins) / max(1, len(stepped)),
        span_ns=reader.span_ns,
        is_pass=reader.kernels.sums("passes", size) > 0,
        holds_others=reader.kernels.sums("holders", size) > 0,
        kernels=reader.kernels.costs(size, steps_in_batch),
        scopes=reader.scopes.costs(len(names.scopes), steps_in_batch),
    )


def _times(pace: Pace) -> dict[str, Floats]:
    by_name = defaultdict(list)
    pairs = [(each.catalogue, stream) for each in pace.groups for stream in each.streams]
    for catalogue, stream in sorted(pairs, key=lambda pair: pair[1] is not pace.lead):
        if stream.steps is None or pace.leads(stream):
            name = STEPS if stream.steps else catalogue.processes.keys[stream.process].name or "frames"
            rows = stream.paced()
            by_name[name].append(rows["end"] - rows["start"])
    return {name: _mean_by_step(series) for name, series in by_name.items()}


def _mean_by_step(series: Sequence[Ints]) -> Floats:
    total, count = np.zeros((2, max(map(len, series), default=0)))
    for values in series:
        total[: len(values)] += values
        count[: len(values)] += 1
    mean: Floats = total / count
    return mean


class _StepBins:
    """A bin of busy time for each steady step of one stream, and a last one for all the time after."""

    def __init__(self, stream: Stream | None) -> None:
        rows = stream.paced() if stream else {"start": np.zeros(0, np.int64), "end": np.zeros(0, np.int64)}
        self.steps = len(rows["end"])
        end = np.maximum.accumulate(rows["end"])
        self._start = np.append(rows["start"], end[-1] if self.steps else -FOREVER)
        self._end = np.append(end, FOREVER)
        self.batch = np.append(np.arange(self.steps) * min(BATCHES, self.steps) // max(1, self.steps), -1)
        self.busy_ns, self.innermost_ns = np.zeros((2, self.steps + 1), np.int64)

    def batch_at(self, start: Ints) -> Ints:
        step = np.searchsorted(self._end[:-1], start, side="right")
        return np.where(start >= self._start[step], self.batch[step], -1)

    def add(self, start: Ints, end: Ints, holds_others: Bools) -> None:
        """Work of one device, of which time that overlaps counts once."""
        first, last = np.searchsorted(self._end[:-1], [start.min(), end.max()], side="right").tolist()
        steps = slice(first, last + 1)
        busy_ns = IntervalSet(start, end).within(self._start[steps], self._end[steps])
        self.busy_ns[steps] += busy_ns
        if holds_others.any():
            inner = IntervalSet(start[~holds_others], end[~holds_others])
            busy_ns = inner.within(self._start[steps], self._end[steps])
        self.innermost_ns[steps] += busy_ns


class _Reader:
    def __init__(self, names: Names) -> None:
        self._names = names
        self.kernels, self.scopes = Tally(), Tally()
        self.span_ns = 0

    def read(self, paced: PacedGroup, pace: Pace) -> list[_StepBins]:
        """A process without steps of its own is counted by those of the first beside it that has them."""
        leading = [stream for stream in paced.streams if pace.leads(stream)]
        all_bins = [_StepBins(stream) for stream in leading] or [_StepBins(None)]
        bins_of = {stream.process: number for number, stream in enumerate(leading)}
        first_ns, last_ns = FOREVER, -FOREVER
        for chunk in Scan(
            bundles(paced.group, "work"), partial(self._load, paced, all_bins, bins_of)
        ).chunks():
            self._add_busy_time(chunk, all_bins)
            first_ns = min(first_ns, int(chunk.rows["start"].min(initial=FOREVER)))
            last_ns = max(last_ns, int(chunk.rows["end"].max(initial=-FOREVER)))
        self.span_ns = max(self.span_ns, last_ns - first_ns)
        for bundle in bundles(paced.group, "scopes"):
            scopes = read_columns(bundle.parts, "scopes", ["pid", "path", "scope_levels"])
            keys, process = self._scope_keys(scopes, "path"), self._processes(paced, bundle.member, scopes)
            self.scopes.count("calls", keys[(keys >= 0) & paced.catalogue.wanted_processes()[process]])
        return all_bins

    def roll_up_scopes(self) -> None:
        """Give each scope the work of the scopes inside it."""
        keys = self._names.scopes
        parent_of: defaultdict[int, list[tuple[Ints, Ints]]] = defaultdict(list)
        waiting = keys.holding("/")
        while len(waiting):
            chains = [levels_of(*text.split(_BEFORE_LEVELS, 1))[:-1] for text in keys.texts(waiting)]
            texts = (_scope_key("/".join(chain), stored_levels(chain)) for chain in chains)
            known = len(keys)
            parents = keys.numbers(labels_from(np.arange(len(chains)), texts))
            for depth, rows in rows_of_each(np.array(list(map(len, chains)))):
                parent_of[depth].append((waiting[rows], parents[rows]))
            waiting = np.unique(parents[parents >= known])
        for depth in sorted(parent_of.keys() - {0}, reverse=True):
            for children, parents in parent_of[depth]:
                self.scopes.roll_up(children, parents, len(keys))

    def _load(
        self, paced: PacedGroup, all_bins: list[_StepBins], bins_of: dict[int, int], bundle: Bundle
    ) -> Rows:
        member, work = bundle.member, read_columns(bundle.parts, "work", _WORK_COLUMNS)
        if LABELS_SAMPLED in member.source.flags:  # their totals depend on how often they were timed
            work = work.filter(column(map_rows(lambda kind: kind != "range", work["kind"]) == 1))
            work = with_columns(work, **dict.fromkeys(("scope", "scope_levels"), pa.nulls(len(work), LABEL)))
        rows, process = intervals(member, work), self._processes(paced, member, work)
        rows["bins"] = np.array([bins_of.get(code, 0) for code in range(process.max(initial=0) + 1)])[process]
        rows["device"] = map_rows(partial(paced.catalogue.device, member), work["device"])
        if not (wanted := has_times(rows) & paced.catalogue.wanted_processes()[process]).all():
            rows, work = take(rows, wanted), work.filter(column(wanted))
        time_ns, batch = rows["end"] - rows["start"], np.empty(len(work), np.int64)
        rows["holds others"] = np.zeros(len(work), np.bool_)
        if not len(work):
            return rows
        for number, own in rows_of_each(rows["bins"]):
            batch[own] = all_bins[number].batch_at(rows["start"][own])
        name = self._kernel_keys(work)
        self.kernels.add(name, time_ns, batch)
        if len(ranges := np.flatnonzero(map_rows(lambda kind: kind in _NESTING_KINDS, work["kind"]))):
            inside_ns = _time_of_nested(work, rows, ranges)
            rows["holds others"], time_ns = inside_ns > 0, np.maximum(time_ns - inside_ns, 0)
            self.kernels.count("passes", name[ranges])
            self.kernels.count("holders", name[inside_ns > 0])
        self.scopes.add(self._scope_keys(work, "scope"), time_ns, batch)
        return rows

    @staticmethod
    def _add_busy_time(chunk: Chunk, all_bins: Sequence[_StepBins]) -> None:
        start, end = chunk.times()
        for code, own in rows_of_each(chunk.rows["device"] * len(all_bins) + chunk.rows["bins"]):
            all_bins[code % len(all_bins)].add(start[own], end[own], chunk.rows["holds others"][own])

    @staticmethod
    def _processes(paced: PacedGroup, member: Member, rows: pa.Table) -> Ints:
        return map_rows(partial(paced.catalogue.process, member), rows["pid"]).astype(np.int64)

    def _kernel_keys(self, work: pa.Table) -> Ints:
        keys = self._names.kernels.numbers(work["name"])
        if (nameless := keys < 0).any():
            kinds = relabelled(
                work["kind"].filter(column(nameless)).cast(pa.string()).fill_null("unnamed"), "({})".format
            )
            keys[nameless] = self._names.kernels.numbers(kinds)
        return keys

    def _scope_keys(self, rows: pa.Table, path: str) -> Ints:
        """-1 for no scope."""
        paths = rows[path]
        if rows["scope_levels"].null_count < len(rows):
            texts: Numbering[str | None] = Numbering()
            codes = map_rows(lambda *key: texts.number(_scope_key(*key)), paths, rows["scope_levels"])
            paths = labels_from(codes, texts.keys)
        return np.full(len(rows), -1) if paths.null_count == len(rows) else self._names.scopes.numbers(paths)


def _scope_key(path: str | None, levels: str | None) -> str | None:
    return f"{path}{_BEFORE_LEVELS}{levels}" if path and levels else path or None


def _time_of_nested(work: pa.Table, rows: Rows, ranges: Ints) -> Ints:
    """For each row, the time of the ranges that lie directly inside it on its queue."""
    queues: Numbering[tuple[object, ...]] = Numbering()
    queue = map_rows(lambda *key: queues.number(key), work["pid"], work["device"], work["queue"])
    start, end = rows["start"][ranges], rows["end"][ranges]
    parent = enclosing(start, end, queue[ranges].astype(np.int64))
    inside_ns = sums(ranges[parent[parent >= 0]], (end - start)[parent >= 0])
    return np.pad(inside_ns, (0, len(work) - len(inside_ns)))
