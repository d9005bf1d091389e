"""Sampled counters and allocations as readings, which the timeline and the exports draw as curves."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import column, integers, same_label
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each, sums
from gpugauge.model.tables import SAMPLED_COUNTERS
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.timed_rows import rows_by_start


def derived_readings(member: Member, window: Selection) -> Iterator[pa.Table]:
    """Batches like those that `rows_by_start` gives of `telemetry`. Each curve is in the order of time."""
    yield from _counters(member, window)
    yield from _memory(member, window)


def _readings(device: pa.Array | pa.ChunkedArray, name: str, time: Ints, value: Floats) -> pa.Table:
    own = {"device": device, "name": same_label(name, len(time)), "value": column(value)}
    return pa.table({"start": column(time), "end": column(time), **own})


def _counters(member: Member, window: Selection) -> Iterator[pa.Table]:
    """Bytes become rates, since samples differ in length."""
    for rows in rows_by_start(member, "device_counters", ["device", *SAMPLED_COUNTERS], window):
        start = integers(rows["start"])
        seconds = np.maximum(integers(rows["end"]) - start, 1) / 1e9
        for name in SAMPLED_COUNTERS:
            if rows[name].null_count < len(rows):
                value = rows[name].cast(pa.float64()).to_numpy()
                shown = (f"{name}_per_s", value / seconds) if name.endswith("_bytes") else (name, value)
                yield _readings(rows["device"], shown[0], start, shown[1])


class _Level:
    """The sum of the blocks that are held, as it changes."""

    def __init__(self) -> None:
        self._bytes = 0
        self._time, self._change = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, start: Ints, end: Ints, size: Ints) -> None:
        self._time, self._change = np.r_[self._time, start, end], np.r_[self._change, size, -size]

    def take_before(self, until_ns: int) -> tuple[Ints, Ints]:
        """The moments at which it changed, and what it then was. Rows that lie end to end change nothing."""
        ready = self._time < until_ns
        time, code = np.unique(self._time[ready], return_inverse=True)
        change = sums(code, self._change[ready])
        self._time, self._change = self._time[~ready], self._change[~ready]
        level = self._bytes + np.cumsum(change)
        self._bytes += int(change.sum())
        return time[change != 0], level[change != 0]


def _memory(member: Member, window: Selection) -> Iterator[pa.Table]:
    """A curve for each device, allocator and kind, as in "used_by_pytorch_bytes"."""
    pools: Numbering[tuple[int | None, str | None, str | None]] = Numbering()
    levels: dict[int, _Level] = {}

    def take_before(until_ns: int) -> Iterator[pa.Table]:
        for code, level in levels.items():
            (device, allocator, kind), (time, held) = pools.keys[code], level.take_before(until_ns)
            if len(time) and kind != "failed":
                devices = pa.repeat(pa.scalar(device, pa.int32()), len(time))
                yield _readings(devices, f"{kind}_by_{allocator}_bytes", time, held.astype(np.float64))

    for rows in rows_by_start(member, "allocations", ["device", "allocator", "kind", "bytes"], window):
        # Before the window, the blocks that ended there would be missing from the sum.
        start, end = np.maximum(integers(rows["start"]), window.from_ns), integers(rows["end"])
        pool = map_rows(lambda *key: pools.number(key), rows["device"], rows["allocator"], rows["kind"])
        for code, own in rows_of_each(pool):
            levels.setdefault(code, _Level()).add(start[own], end[own], integers(rows["bytes"], 0)[own])
        yield from take_before(int(start[-1]))
    yield from take_before(window.to_ns)
