"""One trace as a diff needs it: the time of one call of each kernel and scope, with an interval."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpugauge.analysis.frames.streams import Frames
from gpugauge.analysis.results import Summary
from gpugauge.analysis.summary.top_work import readable
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import column, label_codes
from gpugauge.columns.codes import Codes, Totals, in_order, map_rows
from gpugauge.model.measurement import Estimate
from gpugauge.model.tables import STEPS
from gpugauge.query.catalogue import SCOPE_COLUMNS, TIMES, Catalogue, has_times, intervals
from gpugauge.query.groups import Group, plan_groups
from gpugauge.query.selection import FOREVER, Selection
from gpugauge.query.sweep import Bundle, Rows, Sweep, bundles, read_columns, take
from gpugauge.stats.batches import BATCHES, window
from gpugauge.stats.estimates import PRECISION

# What recurs has its first and last call this far apart, as a share of the trace's work. Start-up has not.
_RECURRING_REACH = 0.25
_FEWEST_STEPS = 3


@dataclass(frozen=True)
class Cost:
    time: Estimate  # of one call; its count is the number of calls
    recurs: bool


@dataclass(frozen=True)
class Profile:
    kernels: dict[str, Cost]
    scopes: dict[str, Cost]
    frame_times: dict[str, Estimate]  # by process name
    frames: int  # of the busiest program that has any
    clocks_mhz: list[float]


def profile_of(capture: CaptureReader, summary: Summary, selection: Selection) -> Profile:
    """The summary's counts let one more pass over the work cut each kernel's calls into equal batches."""
    groups, frames = plan_groups(capture), _main_frames(summary)
    named: defaultdict[str, Ints] = defaultdict(lambda: np.zeros(2, np.int64))
    for work in summary.work:
        named[_kernel_key(work.name, work.kind)] += (work.count, work.total_ns)
    used = [scope for scope in summary.scopes if scope.work_count]
    counts = [int(count) for count, _ in named.values()]
    # One kernel serves many shapes in a step. Batches of whole steps keep that mix out of the interval.
    turns = [frames if frames >= _FEWEST_STEPS and not count % frames else count for count in counts]
    calls = [scope.calls or scope.work_count for scope in used]
    kernels = _Batches(list(named), counts, turns)
    scopes = _Batches([scope.path for scope in used], [scope.work_count for scope in used], calls)
    _fill(groups, selection, kernels, scopes)
    return Profile(
        kernels=kernels.costs(counts, [int(ns) for _, ns in named.values()], summary.work_count),
        scopes=scopes.costs(calls, [scope.busy_ns for scope in used], summary.work_count),
        frame_times=_frame_times(groups, selection),
        frames=frames,
        clocks_mhz=_clocks_mhz(capture),
    )


def _kernel_key(name: str | None, kind: str | None) -> str:
    return name or readable(name, kind)


def _main_frames(summary: Summary) -> int:
    if any(stream.origin == "found" for stream in summary.frames):
        return 0
    main = next((process.name for process in summary.processes if process.frames), None)
    return sum(process.frames or 0 for process in summary.processes if process.name == main)


class _Batches:
    """Each name's durations, summed in consecutive batches. None cuts one of its `turns` equal runs."""

    def __init__(self, names: Sequence[str], rows: Sequence[int], turns: Sequence[int]) -> None:
        self._codes = {name: code for code, name in enumerate(names)}
        self._rows = np.array(rows, np.int64)
        self._turns = np.minimum(np.array(turns, np.int64), self._rows)
        self._batches = np.minimum(self._turns, BATCHES)
        self._seen = np.zeros(len(names), np.int64)
        self._sums_ns, self._sizes = Totals(), Totals()
        self._first, self._last = Totals(np.minimum, FOREVER), Totals(np.maximum)

    def code(self, name: str | None) -> int:
        return self._codes.get(name or "", -1)

    def add(self, codes: Codes, durations_ns: Ints, places: Ints) -> None:
        """Rows come in the order of time, and `places` number them through the trace."""
        known = np.flatnonzero(codes >= 0)
        order = known[in_order(codes[known])]
        code = codes[order].astype(np.int64)
        counts = np.bincount(code, minlength=len(self._seen))
        nth = np.arange(len(code)) + (self._seen - np.cumsum(counts) + counts)[code]
        self._seen += counts
        turns = self._turns[code]
        cell = code * BATCHES + nth * turns // self._rows[code] * self._batches[code] // turns
        self._sums_ns.add_rows(cell, durations_ns[order])
        self._sizes.add(np.bincount(cell))
        self._first.add_rows(code, places[order])
        self._last.add_rows(code, places[order])

    def costs(self, calls: Sequence[int], totals_ns: Sequence[int], work_count: int) -> dict[str, Cost]:
        size, shares = len(self._codes), self._relative_half_widths().tolist()
        recurs = self._last.array(size) - self._first.array(size) >= _RECURRING_REACH * work_count
        rows = zip(self._codes, calls, totals_ns, shares, recurs.tolist(), strict=True)
        return {name: Cost(_estimate(ns / n, share, n), again) for name, n, ns, share, again in rows}

    def _relative_half_widths(self) -> Floats:
        cells = len(self._codes) * BATCHES
        means = (self._sums_ns.array(cells) / np.maximum(self._sizes.array(cells), 1)).reshape(-1, BATCHES)
        shares = np.empty(len(means))
        for batches in np.unique(self._batches).tolist():
            alike = self._batches == batches
            shares[alike] = _relative_half_width(means[alike, :batches].T)
        return shares


def _relative_half_width(samples: Floats) -> Floats:
    found = window(samples)
    return found.half_width / np.where(found.mean > 0, found.mean, 1)


def _estimate(mean: float, share: float, count: int) -> Estimate:
    half = mean * share if mean else 0.0
    return Estimate(mean, mean - half, mean + half, count, share <= PRECISION)


def _fill(groups: Sequence[Group], selection: Selection, kernels: _Batches, scopes: _Batches) -> None:
    done = 0
    for group in groups:
        catalogue = Catalogue(selection)
        # For each of the catalogue's scopes, the codes of the scopes from the outermost down to itself.
        chains: list[list[int]] = []
        for rows in _work(group, catalogue, kernels):
            durations_ns, places = rows["end"] - rows["start"], np.arange(len(rows["end"])) + done
            done += len(places)
            kernels.add(rows["name"], durations_ns, places)
            tree = catalogue.scopes
            for node in range(len(chains), len(tree)):
                chains.append([scopes.code(tree.path(level)) for level in tree.lineage(node)])
            for depth in range(max(map(len, chains)) if len(chains) > 1 else 0):
                at_depth = np.array([chain[depth] if depth < len(chain) else -1 for chain in chains])
                scopes.add(at_depth[rows["scope"]], durations_ns, places)


def _work(group: Group, catalogue: Catalogue, kernels: _Batches) -> Iterator[Rows]:
    def load(bundle: Bundle) -> Rows:
        member = bundle.member
        work = read_columns(bundle.parts, "work", ["pid", "name", "kind", *SCOPE_COLUMNS, *TIMES])
        rows = intervals(member, work)
        rows["name"] = map_rows(lambda *key: kernels.code(_kernel_key(*key)), work["name"], work["kind"])
        rows["scope"] = catalogue.scopes.nodes(work, "scope")
        process = map_rows(lambda pid: catalogue.process(member, pid), work["pid"])
        return take(rows, has_times(rows) & catalogue.wanted_processes()[process])

    return (take(chunk.rows, chunk.fresh) for chunk in Sweep(bundles(group, "work"), load).chunks())


def _frame_times(groups: Sequence[Group], selection: Selection) -> dict[str, Estimate]:
    by_name = defaultdict(list)
    for group in groups:
        catalogue = Catalogue(selection)
        for stream in Frames(group, catalogue).streams():
            process, times = (
                catalogue.processes.keys[stream.process],
                stream.rows["end"] - stream.rows["start"],
            )
            if (
                selection.wants(process.pid, process.name)
                and len(times)
                and not (stream.steps and stream.steps.loop)
            ):
                # The first step compiles and allocates, which would weigh more in the shorter trace.
                first = int(stream.name == STEPS and len(times) >= _FEWEST_STEPS)
                by_name[STEPS if stream.name == STEPS else process.name or "frames"].append(times[first:])
    joined = {name: np.concatenate(times).astype(np.float64) for name, times in by_name.items()}
    return {
        name: _estimate(float(times.mean()), float(_relative_half_width(times[:, None])[0]), len(times))
        for name, times in joined.items()
    }


def _clocks_mhz(capture: CaptureReader) -> list[float]:
    clocks = []
    for readings in capture.batches("telemetry", ["name", "value"]):
        codes, names = label_codes(readings["name"])
        if "clock_mhz" in names:
            clocks += readings["value"].filter(column(codes == names.index("clock_mhz"))).to_pylist()
    return list(filter(None, clocks))
