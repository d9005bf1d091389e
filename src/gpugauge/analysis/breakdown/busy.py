"""Busy and idle time of devices, queues and processes, and the time of each name of work."""

from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from gpugauge.analysis.distribution import Distribution
from gpugauge.analysis.results import WorkSummary
from gpugauge.columns.arrays import Ints, Rows, join, take
from gpugauge.columns.codes import Codes, Numbering, Totals, rows_of_each
from gpugauge.model.names import short_name, short_names
from gpugauge.model.tables import FOREVER
from gpugauge.query.catalogue import Role
from gpugauge.query.scan import NEVER, Chunk
from gpugauge.timeline.intervals import IntervalSet, unions

# A queue's depth is exact up to this many pieces of work. Drivers make the host wait at about a thousand.
_REMEMBERED_ROWS = 1 << 14


class Occupancy:
    """For each device, queue or process: its count of work, its busy time, and its idle time in a window."""

    def __init__(self, window: IntervalSet) -> None:
        self.count, self.busy_ns, self._inside_ns = Totals(), Totals(), Totals()
        self._window = window

    def add(self, codes: Codes, chunk: Chunk) -> None:
        start, end = chunk.times()
        if not len(start):
            return
        self.count.add(np.bincount(codes[chunk.fresh]))
        busy = unions(codes, start, end)
        self.busy_ns.add(busy)
        first, last = int(start[0]), int(end.max())
        if self._window.between(first, last) < last - first:
            busy = unions(codes, self._window.until(start), self._window.until(end))
        self._inside_ns.add(busy)

    def idle_ns(self, code: int) -> int | None:
        return self._window.length - self._inside_ns[code] if self._window.length else None

    def share(self, code: int) -> float | None:
        return self._inside_ns[code] / self._window.length if self._window.length else None


class DeviceMix:
    """When each device worked, and for how long its kinds of work ran beside one another."""

    def __init__(self) -> None:
        self.first_ns, self.last_ns = Totals(np.minimum, FOREVER), Totals(np.maximum, -FOREVER)
        self.compute_ns, self.comm_ns, self.overlap_ns = Totals(), Totals(), Totals()
        self.copy_ns = Totals()

    def add(self, chunk: Chunk) -> None:
        start, end = chunk.times()
        device, role = chunk.rows["device"], chunk.rows["role"]
        self.first_ns.add_rows(device, start)
        self.last_ns.add_rows(device, end)
        size = int(device.max(initial=-1)) + 1

        def busy(*roles: Role) -> Ints:
            rows = np.flatnonzero(np.logical_or.reduce([role == wanted.value for wanted in roles]))
            found = unions(device[rows], start[rows], end[rows])
            return np.append(found, np.zeros(size - len(found), np.int64))

        compute, comm = busy(Role.COMPUTE), busy(Role.COMMUNICATION)
        kernels = busy(Role.COMPUTE, Role.COMMUNICATION) if comm.any() else compute
        self.compute_ns.add(compute)
        self.comm_ns.add(comm)
        self.overlap_ns.add(compute + comm - kernels)
        self.copy_ns.add(busy(Role.TRANSFER, Role.DEVICE_COPY))


class Queueing:
    """How long work waited on each queue, and how much of it was there at once."""

    def __init__(self) -> None:
        self.latency = Distribution()
        self.max_depth = Totals(np.maximum)
        self._stay_ns = Totals()
        self._first_ns, self._last_ns = Totals(np.minimum, FOREVER), Totals(np.maximum, -FOREVER)
        self._recent: dict[int, Rows] = {}

    def add(self, chunk: Chunk) -> None:
        known = chunk.fresh & (chunk.rows["submit"] != NEVER)
        rows = take({name: chunk.rows[name] for name in ("queue", "role", "submit", "start", "end")}, known)
        # The two clocks agree only to some microseconds, so work can seem to start before it was submitted.
        submit = np.minimum(rows["submit"], rows["start"])
        self.latency.add(rows["queue"], rows["start"] - submit)
        queued = rows["role"] != Role.RANGE.value
        rows = take({"queue": rows["queue"], "submit": submit, "end": rows["end"]}, queued)
        self._stay_ns.add_rows(rows["queue"], rows["end"] - rows["submit"])
        self._first_ns.add_rows(rows["queue"], rows["submit"])
        self._last_ns.add_rows(rows["queue"], rows["end"])
        for queue, own in rows_of_each(rows["queue"]):
            self._add_depth(queue, {"submit": rows["submit"][own], "end": rows["end"][own]})

    def mean_depth(self, queue: int) -> float | None:
        span_ns = self._last_ns[queue] - self._first_ns[queue]
        return self._stay_ns[queue] / span_ns if span_ns > 0 else None

    def _add_depth(self, queue: int, rows: Rows) -> None:
        rows = join([self._recent[queue], rows]) if queue in self._recent else rows
        submit, end = np.sort(rows["submit"], kind="stable"), np.sort(rows["end"], kind="stable")
        # The queue gets deeper than n only if work is submitted while the nth before it has not ended.
        later = submit[self.max_depth[queue] :]
        if (later < end[: len(later)]).any():
            depth = np.arange(1, len(submit) + 1) - np.searchsorted(end, submit, side="right")
            self.max_depth.add_rows(np.array([queue]), depth.max(keepdims=True))
        self._recent[queue] = {name: column[-_REMEMBERED_ROWS:].copy() for name, column in rows.items()}


@dataclass(frozen=True)
class WorkByName:
    """The count, total and quantiles of the work of each name."""

    names: Numbering[tuple[str | None, str | None]] = field(default_factory=Numbering)  # name and kind
    durations: Distribution = field(default_factory=Distribution)
    total_ns: Totals = field(default_factory=Totals)
    nested_ns: Totals = field(default_factory=Totals)  # one figure: the time of ranges inside other ranges

    def add(self, chunk: Chunk) -> None:
        if (is_range := chunk.rows["role"] >= Role.RANGE.value).any():
            ranges = chunk.where(is_range)
            start, end = ranges.times()
            outermost_ns = unions(ranges.rows["queue"], start, end).sum()
            self.nested_ns.add((end - start).sum(keepdims=True) - outermost_ns)
        name, (start, end) = chunk.rows["name"], chunk.times()
        self.total_ns.add_rows(name, end - start)
        self.durations.add(name[chunk.fresh], (chunk.rows["end"] - chunk.rows["start"])[chunk.fresh])

    def merge(self, other: "WorkByName") -> None:
        codes = np.array(self.names.numbers(other.names.keys), np.int64)
        self.total_ns.add_rows(codes, other.total_ns.array(len(codes)))
        self.nested_ns.add(other.nested_ns.array(1))
        self.durations.merge(other.durations, codes)

    def summaries(self) -> list[WorkSummary]:
        """A summary's row for each name, with the most time first."""
        total_ns = self.total_ns.array(len(self.names))
        count, *quantiles = self.durations.columns(len(total_ns))
        order = np.argsort(-total_ns, kind="stable")
        order = order[count[order] > 0]
        keys = self.names.keys
        short = np.array(short_names([name or readable(name, kind) for name, kind in keys]), object)
        names, kinds = (np.array(list(map(itemgetter(at), keys)), object) for at in range(2))
        whole_ns = int(total_ns.sum()) - self.nested_ns[0]
        share = np.minimum(1.0, total_ns / whole_ns) if whole_ns else np.full(len(keys), None)
        columns = names, short, kinds, count, total_ns, share, *quantiles
        return list(map(WorkSummary, *(column[order].tolist() for column in columns)))


def readable(name: str | None, kind: str | None) -> str:
    """What to call work of this name and kind in a table or a sentence."""
    return short_name(name) if name else f"({kind or 'unnamed'})"
