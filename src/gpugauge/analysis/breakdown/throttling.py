"""For how long a device's clock was held down, from its telemetry."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Rows, by_start, join, take
from gpugauge.columns.arrow import reals
from gpugauge.columns.codes import map_rows, rows_of_each
from gpugauge.model import throttle
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.groups import Group
from gpugauge.query.scan import NEVER, times
from gpugauge.timeline.intervals import IntervalSet

_READINGS = {"throttle": 0, "clock_mhz": 1}


@dataclass(frozen=True)
class Throttling:
    throttled_ns: int
    reasons: list[str]
    clock_mhz: float | None  # the mean while throttled
    free_clock_mhz: float | None  # the highest seen, if the device was ever free


def read_readings(group: Group, catalogue: Catalogue) -> dict[int, Rows]:
    """Each device's readings of clock and reasons, by time."""
    pieces = defaultdict(list)
    for member in group:
        if not member.parts["telemetry"]:
            continue
        table = read_columns(member.parts["telemetry"], "telemetry", ["device", "time_ns", "name", "value"])
        rows: Rows = {
            "start": times(member, table["time_ns"]),
            "value": reals(table["value"]),
            "reading": map_rows(lambda name: _READINGS.get(name, -1), table["name"]),
            "device": map_rows(partial(catalogue.device, member), table["device"]),
        }
        rows = take(rows, (rows["reading"] >= 0) & (rows["start"] != NEVER) & np.isfinite(rows["value"]))
        for device, own in rows_of_each(rows["device"]):
            pieces[device].append(take(rows, own))
    return {device: by_start(join(rows)) for device, rows in pieces.items()}


def throttling(readings: Rows, window: IntervalSet) -> Throttling | None:
    """A reading holds until the next, but not over a pause in the recording."""
    masks, clocks = (take(readings, readings["reading"] == code) for code in _READINGS.values())
    at, mask = masks["start"], masks["value"].astype(np.int64) & throttle.SLOWING
    if len(at) < 2:
        return None
    steps = np.diff(at)
    usual = int(np.median(steps[steps > 0])) if steps.any() else 0
    until = at + np.append(np.minimum(steps, 5 * usual), usual)
    held_ns = window.within(at, until) * (mask != 0)
    if not held_ns.any():
        return None
    slowed_mhz = free_mhz = None
    if len(clocks["start"]):
        clock = np.interp(at, clocks["start"], clocks["value"])
        slowed_mhz = float(np.average(clock, weights=held_ns))
        # An idle GPU is free too, but at a low clock, which is no measure of what was lost.
        free_mhz = float(clock.max()) if (clock[mask == 0] >= slowed_mhz).any() else None
    seen = int(np.bitwise_or.reduce(mask[held_ns > 0]))
    return Throttling(int(held_ns.sum()), throttle.reasons(seen), slowed_mhz, free_mhz)
