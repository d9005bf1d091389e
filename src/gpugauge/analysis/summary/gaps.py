"""Why a device stood idle between one piece of work and the next."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.codes import Codes, map_rows, rows_of_each, sums
from gpugauge.query.catalogue import NEVER, Catalogue, Role, has_times, intervals
from gpugauge.query.groups import Group
from gpugauge.query.sweep import Bundle, Chunk, Rows, Sweep, bundles, by_start, join, read_columns, take
from gpugauge.timeline.intervals import IntervalSet

# A framework takes 5 to 100 µs of the host's time for each launch. Ten times that is something else.
LONG_GAP_NS = 1_000_000
# Work that starts this soon after its launch found its queue empty. The launch itself takes 5 to 20 µs.
_PROMPT_NS = 30_000
# The host's and the device's clocks agree about this well.
_CLOCK_SLACK_NS = 5_000
# A wait that begins later than this after the GPU fell idle did not make it so.
_COPY_TO_WAIT_NS = 100_000
# Long gaps are tallied by when they end, in steps of this, so that hours of them take little memory.
_TICK_NS = 10_000_000
_BLOCKING_COPIES = frozenset({"cudaMemcpy", "hipMemcpy", "hipMemcpyWithStream", "cuMemcpyDtoH_v2"})


@dataclass
class Lost:
    """Idle time of one cause. `by_scope` goes by the work that ended each gap."""

    count: int = 0
    total_ns: int = 0
    by_scope: Counter[int] = field(default_factory=Counter)

    def add(self, lost_ns: Ints, scope: Codes) -> None:
        if count := int(np.count_nonzero(lost_ns)):
            self.count += count
            self.total_ns += int(lost_ns.sum())
            self.by_scope.update(_counter(scope, lost_ns))


@dataclass
class DeviceGaps:
    long: Lost = field(default_factory=Lost)
    launch: Lost = field(default_factory=Lost)  # short, and the host had nothing queued
    unexplained: Lost = field(default_factory=Lost)  # short, and the time of the launch is unknown
    sync: Lost = field(default_factory=Lost)  # after a blocking call had let the queue run dry
    sync_by_call: Counter[int] = field(default_factory=Counter)
    long_queued_ns: int = 0  # of the long gaps, while the next work was submitted already
    longest: tuple[int, int, int] = (0, 0, 0)  # length, start, and the name of the next work
    long_by_tick: Counter[int] = field(default_factory=Counter)
    last_ns: int = 0  # when the last work ended

    def long_until_ns(self, share: float) -> int:
        """When this share of the long gaps' time has passed."""
        ticks = sorted(self.long_by_tick)
        passed_ns = np.cumsum([self.long_by_tick[tick] for tick in ticks])
        return (ticks[int(np.searchsorted(passed_ns, share * passed_ns[-1]))] + 1) * _TICK_NS


class Gaps:
    def __init__(self, group: Group, catalogue: Catalogue, window: IntervalSet) -> None:
        self.of_device: defaultdict[int, DeviceGaps] = defaultdict(DeviceGaps)
        self._catalogue, self._window = catalogue, window
        self._waits = Sweep(bundles(group, "calls"), self._load_waits)
        # For each device: its latest end, its latest submit, and the first wait that ended after that end.
        self._before: dict[int, tuple[int, int, list[Rows]]] = {}

    def add(self, chunk: Chunk) -> None:
        waits = [part.rows for part in self._waits.chunks(chunk.hi)]
        rows = take(chunk.rows, chunk.fresh)
        own_rows = dict(rows_of_each(rows["device"]))
        for device in own_rows.keys() | self._before.keys():
            self._add_device(device, take(rows, own_rows.get(device, slice(0))), waits)

    def _add_device(self, device: int, rows: Rows, new_waits: list[Rows]) -> None:
        reach_ns, submit_ns, waits = self._before.get(device) or (rows["start"][0], NEVER, [])
        waits = [by_start(join(waits + new_waits))] if waits or new_waits else []
        reach = np.maximum.accumulate(np.append(reach_ns, rows["end"]))
        submit = np.append(submit_ns, rows["submit"])
        later = [take(w, np.flatnonzero(w["end"] >= reach[-1] - _CLOCK_SLACK_NS)[:1]) for w in waits]
        self._before[device] = int(reach[-1]), int(submit[-1]), later
        # Timestamps leave work unseen, and a desktop's GPU is idle by design, so only kernels are judged.
        judged = self._catalogue.wanted_processes()[rows["process"]] & (rows["role"] < Role.SCHEDULED.value)
        gaps = {name: rows[name] for name in ("start", "submit", "scope", "name")}
        gaps = take(
            gaps | {"from": reach[:-1], "earlier": submit[:-1]}, judged & (rows["start"] > reach[:-1])
        )
        if len(gaps["from"]):
            self._explain(self.of_device[device], gaps, waits)
        if device in self.of_device:
            self.of_device[device].last_ns = int(reach[-1])

    def _explain(self, found: DeviceGaps, gaps: Rows, waits: list[Rows]) -> None:
        length = gaps["start"] - gaps["from"]
        first, last = int(gaps["from"][0]), int(gaps["start"][-1])
        if self._window.between(first, last) < last - first:
            length = self._window.within(gaps["from"], gaps["start"])
        short = length < LONG_GAP_NS
        if not short.all():
            _add_long(found, take(gaps | {"length": length}, ~short))
        if waits and len(waits[0]["end"]):
            short &= ~_add_syncs(found, gaps, length, waits[0])
        late = (gaps["submit"] >= gaps["from"]) | (gaps["start"] - gaps["submit"] <= _PROMPT_NS)
        found.launch.add(length * (short & late), gaps["scope"])
        found.unexplained.add(length * (short & (gaps["submit"] == NEVER)), gaps["scope"])

    def _load_waits(self, bundle: Bundle) -> Rows:
        """Calls that wait for the GPU, each as the moment when it returned."""
        member = bundle.member
        calls = read_columns(bundle.parts, "calls", ["pid", "name", "start_ns", "end_ns"])
        rows = intervals(member, calls)
        rows["call"] = map_rows(self._blocking_call, calls["name"])
        process = map_rows(partial(self._catalogue.process, member), calls["pid"])
        rows = take(rows, has_times(rows) & (rows["call"] >= 0) & self._catalogue.wanted_processes()[process])
        return rows | {"start": rows["end"], "blocked": rows["end"] - rows["start"]}

    def _blocking_call(self, name: str | None) -> int:
        if name and ("Synchronize" in name or name in _BLOCKING_COPIES):
            return self._catalogue.calls.number(name)
        return -1


def _add_long(found: DeviceGaps, gaps: Rows) -> None:
    length = gaps["length"]
    found.long.add(length, gaps["scope"])
    ticks, tick = np.unique(gaps["start"] // _TICK_NS, return_inverse=True)
    found.long_by_tick.update(dict(zip(ticks.tolist(), sums(tick, length).tolist(), strict=True)))
    queued = np.minimum(length, gaps["start"] - gaps["submit"])[gaps["submit"] != NEVER]
    found.long_queued_ns += int(queued[queued > _PROMPT_NS].sum())
    if length[worst := length.argmax()] > found.longest[0]:
        found.longest = int(length[worst]), int(gaps["from"][worst]), int(gaps["name"][worst])


def _add_syncs(found: DeviceGaps, gaps: Rows, length: Ints, waits: Rows) -> Bools:
    """Charge to a wait the gap in which it returned, up to the lead that it cost the host."""
    wait = take(waits, np.searchsorted(waits["end"][:-1], gaps["from"] - _CLOCK_SLACK_NS))
    launched = np.where(gaps["submit"] == NEVER, gaps["start"], gaps["submit"])
    caused: Bools = (wait["end"] >= gaps["from"] - _CLOCK_SLACK_NS) & (wait["end"] <= launched)
    # A copy to pageable memory does the waiting for the call after it, so the last launch counts as well.
    began = wait["end"] - wait["blocked"]
    ahead_since = np.where(gaps["earlier"] == NEVER, began, np.minimum(began, gaps["earlier"]))
    lead = gaps["from"] - ahead_since
    caused &= (lead > _PROMPT_NS) & (began <= gaps["from"] + _COPY_TO_WAIT_NS)
    lost = np.minimum(length, lead)[caused]
    found.sync.add(lost, gaps["scope"][caused])
    found.sync_by_call.update(_counter(wait["call"][caused], lost))
    return caused


def _counter(codes: Codes, values: Ints) -> dict[int, int]:
    totals = sums(codes, values)
    used = np.flatnonzero(totals)
    return dict(zip(used.tolist(), totals[used].tolist(), strict=True))
