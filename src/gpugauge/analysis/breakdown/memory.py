"""Which lines held a process's GPU memory: at its peak, when an allocation failed, and between steps."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from gpugauge.analysis.breakdown.stacks import Stacks
from gpugauge.analysis.frames.steps import Steady
from gpugauge.analysis.results import MemoryLine, MemorySummary
from gpugauge.attribution.allocations import FAILED, NONE, RESERVED, USED
from gpugauge.columns.arrays import Ints, Rows, take
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each
from gpugauge.model.locations import Location
from gpugauge.model.tables import ALLOCATION_KINDS
from gpugauge.query.groups import Member
from gpugauge.query.scan import TIMES, Bundle, Chunk, Scan, bundles, has_times, intervals
from gpugauge.query.selection import Selection

_COLUMNS = ("device", "allocator", "kind", "address", "bytes", "stack", "free_bytes", *TIMES)
# To find a leak, the steady steps are cut into about this many periods, and their lowest points compared.
_PERIODS = 8


@dataclass(frozen=True)
class Held:
    """What one allocator held at one moment."""

    time_ns: int
    used_bytes: int
    reserved_bytes: int | None
    of_cuda_bytes: int  # all that the process held from CUDA on that device
    bytes_by_line: Counter[int]  # by the codes of `Stacks.locations`
    blocks_by_line: dict[int, int | None]


@dataclass(frozen=True)
class Failure:
    asked_bytes: int | None
    free_bytes: int | None
    line: int  # a code of `Stacks.locations`
    held: Held
    later_steps: int  # that the program finished all the same


@dataclass
class Pool:
    """One allocator of one process, on one device."""

    member: Member
    allocator: str | None
    device: int | None
    peak: Held | None = None
    peak_reserved_bytes: int | None = None
    failures: int = 0
    failure: Failure | None = None  # the last
    floors: dict[int, Held] = field(default_factory=dict)  # the lowest point in each period of steps

    @property
    def label(self) -> str:
        one_device = self.device is not None or len(self.member.source.devices) < 2
        return self.member.device_label(self.member.device_index(self.device)) if one_device else "its GPUs"

    @property
    def capacity_bytes(self) -> int | None:
        device = self.member.device(self.member.device_index(self.device))
        return device.memory_bytes if device else None


class Memory:
    """Reads the allocations of one source.

    `pools` are those with a peak, and `failed` those that refused a request. Each list has a library's if
    there are any, and else CUDA's, since a library's memory and errors come from CUDA's and say more.
    """

    def __init__(self, member: Member, stacks: Stacks, steady: Steady, selection: Selection) -> None:
        self.stacks, self._step_ends_ns = stacks, steady.step_ends_ns
        ends = steady.step_ends_ns[steady.window.within(steady.step_ends_ns - 1, steady.step_ends_ns) > 0]
        self.steps_in_period = max((len(ends) - 1) // _PERIODS, 1)
        self._edges_ns = ends[:: self.steps_in_period].tolist()
        self._line = stacks.charged_line(selection.library)
        self._keys: Numbering[tuple[str | None, int | None]] = Numbering()
        found: dict[int, Pool] = {}
        for chunk in Scan(bundles([member], "allocations"), self._load, selection).chunks():
            for code, own in rows_of_each(chunk.rows["pool"]):
                pool = found.setdefault(code, Pool(member, *self._keys.keys[code]))
                self._add(pool, take(chunk.rows, own), chunk)
        of_library = [pool for pool in found.values() if pool.allocator != "cuda"]
        self.pools = [pool for pool in of_library if pool.peak] or [p for p in found.values() if p.peak]
        self.failed = [pool for pool in of_library if pool.failure] or [
            p for p in found.values() if p.failure
        ]

    def summary(self) -> MemorySummary | None:
        """The highest peak of any pool, or None if nothing was allocated."""
        peaks = [(pool, pool.peak) for pool in self.pools if pool.peak]
        if not peaks:
            return None
        pool, peak = max(peaks, key=lambda pair: pair[1].used_bytes)
        beside = peak.reserved_bytes is not None and peak.of_cuda_bytes
        return MemorySummary(
            peak_bytes=peak.used_bytes,
            peak_ns=peak.time_ns,
            lines=self.lines(peak),
            allocator=pool.allocator,
            device=pool.label,
            pid=pool.member.source.pid,
            rank=pool.member.source.rank,
            reserved_bytes=peak.reserved_bytes,
            peak_reserved_bytes=pool.peak_reserved_bytes,
            other_bytes=max(peak.of_cuda_bytes - (peak.reserved_bytes or 0), 0) if beside else None,
            capacity_bytes=pool.capacity_bytes,
        )

    def lines(self, held: Held) -> list[MemoryLine]:
        """What each line held, the largest first."""
        found = []
        for code, size in held.bytes_by_line.most_common():
            place: Location | None = self.stacks.locations.keys[code]
            file, line, function = (place.file, place.line, place.function) if place else (None, None, None)
            found.append(MemoryLine(file, line, function, size, held.blocks_by_line[code]))
        return found

    def _load(self, bundle: Bundle) -> Rows:
        table = bundle.read(*_COLUMNS)
        kinds = {name: code for code, name in enumerate(ALLOCATION_KINDS)}
        rows = intervals(bundle.member, table) | {
            "pool": map_rows(lambda *key: self._keys.number(key), table["allocator"], table["device"]),
            "of_cuda": map_rows(lambda name: name == "cuda", table["allocator"]) == 1,
            "kind": map_rows(lambda name: kinds.get(name, -1), table["kind"]),
            "device": integers(table["device"], NONE),
            "is_block": integers(table["address"], NONE) != NONE,
            "size": integers(table["bytes"], NONE),
            "free": integers(table["free_bytes"], NONE),
            "line": self._line[self.stacks.nodes(bundle.member, table)],
        }
        return take(rows, has_times(rows) & ((rows["size"] >= 0) | (rows["kind"] == FAILED)))

    def _add(self, pool: Pool, rows: Rows, chunk: Chunk) -> None:
        """Update the pool's peak, failure and floors with `rows`, which are its own among `chunk`'s."""
        used, reserved, failed = (take(rows, rows["kind"] == kind) for kind in (USED, RESERVED, FAILED))

        def held(time_ns: int) -> Held:
            blocks, total = _at(used, time_ns), _at(reserved, time_ns)["size"]
            on_device = (chunk.rows["device"] == pool.device) | (len(pool.member.source.devices) < 2)
            of_cuda = _at(take(chunk.rows, chunk.rows["of_cuda"] & on_device), time_ns)["size"]
            totals = int(blocks["size"].sum()), int(total[0]) if len(total) else None, int(of_cuda.sum())
            lines = dict(rows_of_each(blocks["line"]))
            sizes = Counter({line: int(blocks["size"][own].sum()) for line, own in lines.items()})
            counted = {line: blocks["is_block"][own] for line, own in lines.items()}
            counts = {line: len(each) if each.all() else None for line, each in counted.items()}
            return Held(time_ns, *totals, +sizes, counts)

        if len(reserved["size"]):
            pool.peak_reserved_bytes = max(pool.peak_reserved_bytes or 0, int(reserved["size"].max()))
        if count := len(failed["size"]):
            asked, free, line, time_ns = (int(failed[name][-1]) for name in ("size", "free", "line", "start"))
            pool.failures += count
            # The step in which it failed ends after it, too.
            later_steps = max(int(np.count_nonzero(self._step_ends_ns > time_ns)) - 1, 0)
            pool.failure = Failure(_known(asked), _known(free), line, held(time_ns), later_steps)
        times_ns, level = _levels(used, chunk)
        if not len(level):
            return
        if level.max() > (pool.peak.used_bytes if pool.peak else 0):
            pool.peak = held(int(times_ns[level.argmax()]))
        for period, (from_ns, to_ns) in enumerate(pairwise(self._edges_ns)):
            if max(from_ns, chunk.lo) < min(to_ns, chunk.hi):
                first, last = np.searchsorted(times_ns, [from_ns + 1, to_ns]).tolist()
                first = max(first - 1, 0)
                lowest = first + int(level[first : max(last, first + 1)].argmin())
                if period not in pool.floors or level[lowest] < pool.floors[period].used_bytes:
                    pool.floors[period] = held(int(times_ns[lowest]))


def _known(size: int) -> int | None:
    return None if size == NONE else size


def _at(rows: Rows, time_ns: int) -> Rows:
    return take(rows, (rows["start"] <= time_ns) & (rows["end"] > time_ns))


def _levels(blocks: Rows, chunk: Chunk) -> tuple[Ints, Ints]:
    """Each moment in the chunk at which the total changes, and the total from then on."""
    ending = blocks["end"] < chunk.hi
    times_ns = np.concatenate([np.maximum(blocks["start"], chunk.lo), blocks["end"][ending]])
    order = np.argsort(times_ns, kind="stable")
    level = np.cumsum(np.concatenate([blocks["size"], -blocks["size"][ending]])[order])
    lasts = np.diff(times_ns[order], append=chunk.hi) > 0
    return times_ns[order][lasts], level[lasts]
