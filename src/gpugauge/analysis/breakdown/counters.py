"""Sums the sampled counters of each device and step, and shares them out over kernels, lines and scopes.

A sample usually holds several kernels. So work is sorted into kinds that each use the GPU at one rate, and
least squares finds those rates from how the samples fall on the work.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.breakdown.one_pass import Breakdown
from gpugauge.columns.arrays import Floats, Ints, Rows, take
from gpugauge.columns.arrow import column, reals
from gpugauge.columns.codes import Numbering, Totals, distinct_rows, rows_of_each
from gpugauge.model.tables import LINKS, SAMPLED_COUNTERS
from gpugauge.model.trees import ROOT
from gpugauge.query.catalogue import WORK_COLUMNS, Role
from gpugauge.query.scan import Bundle, Chunk, Scan, bundles, has_times
from gpugauge.stats.mixtures import Mixtures, Overlaps
from gpugauge.timeline.intervals import IntervalSet

_IS_SHARE = np.array([name.endswith("_active") for name in SAMPLED_COUNTERS])
# Of the shares, those that say how busy a unit is. The others swing with the tail of any one kernel.
_IS_UNIT = ~np.isin(SAMPLED_COUNTERS, ["gpu_active", "sm_active", "warps_active"])[_IS_SHARE]
_SM = SAMPLED_COUNTERS.index("sm_active")
# The fit's time grows with the square of the kinds. Beyond this many, those with least time share column 0.
_MOST_KINDS, _MOST_SCOPES, _MOST_FITTED_SAMPLES = 768, 256, 200_000
# Work is of one kind only if its durations are within a factor of two, or all below twice this.
_SHORT_NS = 16_000
# SMs that were active for longer than the recorded work in and this near a sample worked for another process.
_APART_NS, _NOISE = 200_000, 0.005
_TOLERATED_FOREIGN = 0.02  # as a share of the sampled time


class Amounts(NamedTuple):
    """Counters summed over some time: bytes as they are, and shares multiplied by time. NaN is unknown."""

    time_ns: float = 0.0
    amounts: Floats = np.zeros(len(SAMPLED_COUNTERS))

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts(self.time_ns + other.time_ns, self.amounts + other.amounts)

    def figures(self, over_ns: float | None = None) -> dict[str, float | None] | None:
        """The summary's `counters`: mean shares, and total bytes. `over_ns` scales the bytes to that time."""
        if not self.time_ns or not np.isfinite(self.amounts).any():
            return None
        rates = self.amounts / self.time_ns
        values = np.where(_IS_SHARE, rates.clip(0, 1).round(4), rates * (over_ns or self.time_ns))
        found = dict(zip(SAMPLED_COUNTERS, values.tolist(), strict=True))
        for link in LINKS:
            found[f"{link}_bytes"] = found[f"{link}_read_bytes"] + found[f"{link}_write_bytes"]
        return {
            name: None if not np.isfinite(value) else round(value) if name.endswith("_bytes") else value
            for name, value in found.items()
        }


class Kind(NamedTuple):
    """Work that is taken to use the GPU at one rate."""

    device: int
    process: int
    name: int
    role: int
    stack: int
    scope: int
    length: int  # the logarithm of its duration


@dataclass
class DeviceCounters:
    whole: Amounts = field(default_factory=Amounts)
    steady: Amounts = field(default_factory=Amounts)
    foreign_ns: int = 0  # of the samples that show another process's work

    @property
    def is_shared(self) -> bool:
        return self.foreign_ns > _TOLERATED_FOREIGN * self.whole.time_ns


class Counters:
    """The counters of one group. It reads the work twice: to find its kinds, and then beside the samples."""

    def __init__(self, breakdown: Breakdown) -> None:
        self.devices: defaultdict[int, DeviceCounters] = defaultdict(DeviceCounters)
        self.kinds: Numbering[Kind] = Numbering()
        self._breakdown, self._samples = breakdown, bundles(breakdown.group, "device_counters")
        self.time_ns = self.steady_ns = self._column = np.zeros(0, np.int64)
        self._fits: dict[int, Mixtures] = {}
        if self._samples and breakdown.bundles:
            self._choose_kinds()
            self._read_samples()

    def sm_shares(self, device: int) -> Iterator[tuple[int, float]]:
        """Each kind of compute work on the device, with a rough share of the SMs that it keeps active."""
        if fit := self._fits.get(device):
            for code, kind in enumerate(self.kinds.keys):
                if kind.device == device and kind.role == Role.COMPUTE:
                    yield code, float(fit.rates[self._column[code], _SM].clip(0, 1))

    def by_row(self) -> dict[Hashable, Amounts]:
        """The counters of a summary's rows, which are NaN where the fit cannot resolve them.

        The keys are ("work", (name, kind)), ("line", location) and ("scope", the names in its path).
        """
        catalogue, stacks = self._breakdown.catalogue, self._breakdown.stacks
        line, wanted = stacks.charged_line(self._breakdown.selection.library), catalogue.wanted_processes()
        members: defaultdict[tuple[Hashable, int], list[int]] = defaultdict(list)
        for code, kind in enumerate(self.kinds.keys):
            keys: list[Hashable] = [
                ("work", catalogue.names.keys[kind.name]),
                ("line", stacks.locations.keys[line[kind.stack]]),
                *(("scope", catalogue.scopes.chain(each)) for each in catalogue.scopes.lineage(kind.scope)),
            ]
            for key in keys if wanted[kind.process] and self.time_ns[code] else ():
                members[key, kind.device].append(code)
        found: defaultdict[Hashable, Amounts] = defaultdict(Amounts)
        for (key, device), codes in members.items():
            by_column = np.bincount(self._column[codes], self.time_ns[codes]).astype(np.float64)
            time_ns, columns, rates = by_column.sum(), np.flatnonzero(by_column), None
            # Column 0 is a mixture of all the rest, and says little about any one of them.
            if device in self._fits and by_column[0] <= 0.1 * time_ns:
                rates = self._fits[device].mean(columns, by_column[columns])
            unknown = np.full(len(SAMPLED_COUNTERS), np.nan)
            found[key] = found[key].plus(Amounts(time_ns, unknown if rates is None else rates * time_ns))
        return dict(found)

    def _work(self) -> Iterator[Chunk]:
        return Scan(self._breakdown.bundles, self._load_work, self._breakdown.selection).chunks()

    def _load_work(self, bundle: Bundle) -> Rows:
        member, catalogue = bundle.member, self._breakdown.catalogue
        work = bundle.read(*WORK_COLUMNS, "stack")
        rows = catalogue.encode_work(member, work) | {"stack": self._breakdown.stacks.nodes(member, work)}
        rows = take(rows, has_times(rows) & (rows["role"] < Role.SCHEDULED.value))
        time_ns = np.maximum(rows["end"] - rows["start"], _SHORT_NS)
        rows["length"] = np.log2(time_ns / _SHORT_NS).astype(np.int8)
        if len(catalogue.scopes) > _MOST_SCOPES:
            rows["scope"] = np.full_like(rows["scope"], ROOT)
        which, first = distinct_rows([column(rows[name]) for name in Kind._fields], len(rows["start"]))
        kinds = map(Kind, *(rows[name][first].tolist() for name in Kind._fields))
        rows["kind"] = np.array(list(map(self.kinds.number, kinds)), np.int64)[which]
        return {name: rows[name] for name in ("start", "end", "device", "kind")}

    def _choose_kinds(self) -> None:
        time_ns, steady_ns = Totals(), Totals()
        for chunk in self._work():
            start, end = chunk.times()
            time_ns.add_rows(chunk.rows["kind"], end - start)
            steady_ns.add_rows(chunk.rows["kind"], self._breakdown.steady.window.within(start, end))
        self.time_ns, self.steady_ns = time_ns.array(len(self.kinds)), steady_ns.array(len(self.kinds))
        self._column = np.zeros(len(self.kinds), np.int64)
        for device, own in rows_of_each(np.array([kind.device for kind in self.kinds.keys], np.int64)):
            codes = np.arange(len(self.kinds))[own]
            longest = codes[np.argsort(-self.time_ns[codes], kind="stable")[:_MOST_KINDS]]
            self._column[longest] = np.arange(len(longest)) + 1
            self._fits[device] = Mixtures(len(longest) + 1, len(_IS_SHARE), _IS_UNIT)

    def _load_samples(self, bundle: Bundle) -> Rows:
        table, rows = self._breakdown.catalogue.read(bundle, "device", *SAMPLED_COUNTERS)
        values = np.column_stack([reals(table[name]) for name in SAMPLED_COUNTERS])
        rows["rates"] = np.where(np.isfinite(values), values, np.nan)
        rows = take(rows, has_times(rows) & (rows["end"] > rows["start"]))
        rows["rates"][:, ~_IS_SHARE] /= (rows["end"] - rows["start"])[:, None]
        return rows

    def _read_samples(self) -> None:
        scan = Scan(self._samples, self._load_samples, self._breakdown.selection)
        stride = -(-sum(bundle.rows for bundle in self._samples) // _MOST_FITTED_SAMPLES)
        for work in self._work():
            for chunk in scan.chunks(work.hi):
                for device, own in rows_of_each(chunk.rows["device"]):
                    samples = Chunk(chunk.lo, chunk.hi, take(chunk.rows, own), chunk.fresh[own])
                    self._add(device, samples, work.where(work.rows["device"] == device), stride)
        self._fits = {
            device: fit
            for device, fit in self._fits.items()
            if device in self.devices and not self.devices[device].is_shared
        }
        for fit in self._fits.values():
            fit.solve()

    def _add(self, device: int, samples: Chunk, work: Chunk, stride: int) -> None:
        counters, rates = self.devices[device], samples.rows["rates"]
        active_ns = self._breakdown.active.within(*samples.times())
        steady_ns = self._breakdown.steady.window.within(*samples.times())
        # The first and last work may fill only part of a sample, but all that sample's bytes are theirs.
        lasting_ns = np.where(active_ns > 0, self._breakdown.window.within(*samples.times()), 0)
        counters.whole = counters.whole.plus(Amounts(float(active_ns.sum()), _sum(rates, lasting_ns)))
        counters.steady = counters.steady.plus(Amounts(float(steady_ns.sum()), _sum(rates, steady_ns)))

        # Samples near the edge of the chunk are left out, since the work around them is not at hand.
        start, end = samples.rows["start"] - _APART_NS, samples.rows["end"] + _APART_NS
        known = (start >= work.lo) & (end <= work.hi) & samples.fresh
        worked = IntervalSet(*work.times()).within(start, end) / (end - start - 2 * _APART_NS)
        counters.foreign_ns += int(active_ns[known & (rates[:, _SM] > worked + _NOISE)].sum())
        if device in self._fits:
            fitted = take(samples.rows, np.flatnonzero(known)[::stride])
            overlaps = _overlaps(work.rows, self._column[work.rows["kind"]], fitted)
            self._fits[device].add(fitted["rates"], fitted["end"] - fitted["start"], overlaps)


def _sum(rates: Floats, times_ns: Ints) -> Floats:
    amounts: Floats = times_ns[times_ns > 0] @ rates[times_ns > 0]
    return amounts


def _overlaps(work: Rows, kinds: Ints, samples: Rows) -> Overlaps:
    first = np.searchsorted(samples["end"], work["start"], side="right")
    count = (np.searchsorted(samples["start"], work["end"]) - first).clip(0)
    piece = np.repeat(np.arange(len(first)), count)
    sample = np.arange(len(piece)) - np.repeat(np.cumsum(count) - count - first, count)
    began_ns, time_ns = work["start"][piece], (work["end"] - work["start"]).clip(1)[piece]
    start_ns, end_ns = samples["start"][sample], samples["end"][sample]
    start, end = (((edge_ns - began_ns) / time_ns).clip(0, 1) for edge_ns in (start_ns, end_ns))
    return Overlaps(sample, kinds[piece], time_ns / (end_ns - start_ns), start, end)
