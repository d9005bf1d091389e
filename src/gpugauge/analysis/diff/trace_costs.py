"""One trace as a diff needs it: the time and the GPU's work of each steady step, and what each name costs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from gpugauge.analysis.breakdown.busy import readable
from gpugauge.analysis.diff.alignment import SteppedGroup, SteppedTrace
from gpugauge.analysis.diff.costs import Costs, CostSums, Keys
from gpugauge.analysis.frames.streams import Stream
from gpugauge.columns.arrays import Bools, Floats, Ints, Rows, take
from gpugauge.columns.arrow import column, labels_from, with_columns
from gpugauge.columns.codes import Numbering, label_rows, map_rows, rows_of_each, sums
from gpugauge.model.source import LABELS_SAMPLED
from gpugauge.model.tables import FOREVER, LABEL, STEPS
from gpugauge.model.trees import levels_of, stored_levels
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.scan import Bundle, Scan, bundles
from gpugauge.stats.estimates import BATCHES
from gpugauge.timeline.intervals import IntervalSet
from gpugauge.timeline.nesting import enclosing

_NESTING_KINDS = ("submission", "commands", "pass", "range")
# In a scope's key, this parts the path from the levels that are stored with it.
_BEFORE_LEVELS = "\0"


@dataclass(frozen=True)
class Names:
    """The kernels and scopes of both traces."""

    kernels: Keys = field(default_factory=Keys)
    scopes: Keys = field(default_factory=Keys)


@dataclass(frozen=True)
class TraceCosts:
    """What one trace's steps and names cost. Busy times are for each steady step, as means over the ranks."""

    count: int  # of the lead's frames or steps, steady or not; 0 without any
    # The steady steps' times in each process, by its name or else under STEPS. The lead's come first.
    times_ns: dict[str, list[Ints]]
    of_graphics: bool  # its steps were marked by gg.frame() on a graphics device, and are called frames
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


def costs_of(trace: SteppedTrace, names: Names) -> TraceCosts:
    """What a trace's steps, kernels and scopes cost, from one pass over its work."""
    reader = _Reader(names)
    all_bins = [bins for group in trace.groups for bins in reader.read(group, trace)]
    stepped = [bins for bins in all_bins if bins.steps]
    steps_in_batch = np.bincount(np.concatenate([[-1], *(bins.batch for bins in stepped)]) + 1)[1:]
    reader.roll_up_scopes()
    size = len(names.kernels)
    return TraceCosts(
        count=trace.lead.count if trace.lead else 0,
        times_ns=_times(trace),
        of_graphics=bool(trace.lead and trace.lead.of_graphics),
        busy_ns=mean_by_step([bins.busy_ns[:-1] for bins in stepped]),
        innermost_ns=mean_by_step([bins.innermost_ns[:-1] for bins in stepped]),
        unjudged_ns=sum(int(bins.busy_ns[-1]) for bins in all_bins) / max(1, len(stepped)),
        span_ns=reader.span_ns,
        is_pass=reader.kernels.sums("passes", size) > 0,
        holds_others=reader.kernels.sums("holders", size) > 0,
        kernels=reader.kernels.costs(size, steps_in_batch),
        scopes=reader.scopes.costs(len(names.scopes), steps_in_batch),
    )


def _times(trace: SteppedTrace) -> dict[str, list[Ints]]:
    by_name = defaultdict(list)
    pairs = [(each.catalogue, stream) for each in trace.groups for stream in each.streams]
    for catalogue, stream in sorted(pairs, key=lambda pair: pair[1] is not trace.lead):
        if stream.steps is None or trace.leads(stream):
            name = STEPS if stream.steps else catalogue.processes.keys[stream.process].name or "frames"
            rows = stream.steady_rows()
            by_name[name].append(rows["end"] - rows["start"])
    return dict(by_name)


def mean_by_step(series: Sequence[Ints]) -> Floats:
    total, count = np.zeros((2, max(map(len, series), default=0)))
    for values in series:
        total[: len(values)] += values
        count[: len(values)] += 1
    mean: Floats = total / count
    return mean


class _StepBins:
    """A bin of busy time for each steady step of one stream, and a last one for all the time after."""

    def __init__(self, stream: Stream | None) -> None:
        rows = (
            stream.steady_rows() if stream else {"start": np.zeros(0, np.int64), "end": np.zeros(0, np.int64)}
        )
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
        self.kernels, self.scopes = CostSums(), CostSums()
        self.span_ns = 0

    def read(self, group: SteppedGroup, trace: SteppedTrace) -> list[_StepBins]:
        """Add a group's work. A process without steps is counted by those of the first that has some."""
        leading = [stream for stream in group.streams if trace.leads(stream)]
        all_bins = [_StepBins(stream) for stream in leading] or [_StepBins(None)]
        bins_of = {stream.process: number for number, stream in enumerate(leading)}
        catalogue, first_ns, last_ns = group.catalogue, FOREVER, -FOREVER
        for chunk in Scan(catalogue.work, partial(self._load, catalogue, all_bins, bins_of)).chunks():
            start, end = chunk.times()
            for code, own in rows_of_each(chunk.rows["device"] * len(all_bins) + chunk.rows["bins"]):
                all_bins[code % len(all_bins)].add(start[own], end[own], chunk.rows["holds others"][own])
            first_ns = min(first_ns, int(chunk.rows["start"].min(initial=FOREVER)))
            last_ns = max(last_ns, int(chunk.rows["end"].max(initial=-FOREVER)))
        self.span_ns = max(self.span_ns, last_ns - first_ns)
        for bundle in bundles(catalogue.group, "scopes"):
            scopes, rows = catalogue.read(bundle, "pid", "path", "scope_levels")
            keys = self._scope_keys(scopes, "path")
            self.scopes.count("calls", keys[(keys >= 0) & catalogue.wanted_processes()[rows["process"]]])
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
        self, catalogue: Catalogue, all_bins: list[_StepBins], bins_of: dict[int, int], bundle: Bundle
    ) -> Rows:
        work, rows = catalogue.read(bundle, "pid", "device", "queue", "name", "kind", "scope", "scope_levels")
        wanted, process = catalogue.is_wanted(rows), rows.pop("process")
        rows["bins"] = np.array([bins_of.get(code, 0) for code in range(process.max(initial=0) + 1)])[process]
        if LABELS_SAMPLED in bundle.member.source.flags:  # their totals depend on how often they were timed
            wanted &= map_rows(lambda kind: kind != "range", work["kind"]) == 1
            work = with_columns(work, **dict.fromkeys(("scope", "scope_levels"), pa.nulls(len(work), LABEL)))
        if not wanted.all():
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

    def _kernel_keys(self, work: pa.Table) -> Ints:
        keys = self._names.kernels.numbers(work["name"])
        if (nameless := keys < 0).any():
            kinds = label_rows(partial(readable, None), work["kind"].filter(column(nameless)))
            keys[nameless] = self._names.kernels.numbers(kinds)
        return keys

    def _scope_keys(self, rows: pa.Table, path: str) -> Ints:
        """-1 for no scope."""
        paths = rows[path]
        if rows["scope_levels"].null_count < len(rows):
            paths = label_rows(_scope_key, paths, rows["scope_levels"])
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
