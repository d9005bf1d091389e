"""A device whose counters take several passes, and whose every value the test decides."""

from contextlib import contextmanager

import numpy as np

from gpugauge.backends.counting import Readings
from gpugauge.model.counters import Counter
from gpugauge.model.measurement import Conditions, Dispatch, Estimate, Figures, ScopeFigures

PER_PASS = 2
COUNTERS = {
    counter.name: counter
    for counter in (
        Counter("ticks", "clock", value_type="uint64"),
        Counter("blocks", "grid", value_type="uint64"),
        Counter("bytes_read", "memory", value_type="uint64"),
        Counter("noise", "memory"),
        Counter("deepest", "grid", value_type="uint64", combine="max"),
        Counter("hit_rate", "memory", combine="ratio", range=(0, 100)),
        Counter("busy", "grid", combine="ratio", range=(0, 100)),
        Counter("odd", "grid", combine="none"),
        Counter("report", "vendor", value_type="bytes", combine="none"),
    )
}


class Device:
    """Its own catalogue and collector. A workload calls `launch`, giving the values of its counters."""

    def __init__(self, by_dispatch=True, has_cycles=True, missing=None, capacity=None):
        self.by_dispatch, self.has_cycles = by_dispatch, has_cycles
        self.missing, self.capacity = missing or {}, capacity
        self.events, self.rounds, self.open = [], 0, False

    def catalogue(self):
        return self

    def counters(self):
        return list(COUNTERS.values())

    def find(self, name):
        return COUNTERS.get(name)

    def presets(self):
        return {"memory": ["bytes_read", "hit_rate"]}

    def cycles(self):
        return "ticks" if self.has_cycles else None

    @contextmanager
    def collector(self, names):
        self._plan = [names[at : at + PER_PASS] for at in range(0, len(names), PER_PASS)]
        self.passes, self.open = len(self._plan), True
        try:
            yield self
        finally:
            self.open = False

    def launch(self, name, **values):
        self.events.append(name)
        self._launched.append((name, self._mark, {"ticks": 100} | values))

    def begin(self, pass_index):
        self.events.append(f"pass {pass_index}")
        if pass_index == 0:
            self._values, self._weights = {}, {}
        self._active, self._launched, self._mark = self._plan[pass_index], [], 0
        return ()

    def clear_cache(self):
        self.events.append("clear")

    def start(self):
        self.events.append("start")
        self._launched = []

    def mark(self, commands=None):
        self._mark += 1
        return self._mark

    def stop(self):
        for name in self._active:
            kind = {"uint64": np.uint64, "bytes": object}.get(COUNTERS[name].value_type, np.float64)
            self._values[name] = np.array([values.get(name, 0) for *_, values in self._launched], kind)
        if "hit_rate" in self._active:
            self._weights["hit_rate"] = np.array([v.get("lookups", 0) for *_, v in self._launched], float)

    def read(self):
        self.rounds += 1
        names, marks, _ = zip(*self._launched, strict=True)
        capacities = {"bytes_read": np.full(len(names), self.capacity)} if self.capacity else {}
        dispatches = names if self.by_dispatch else None
        return Readings(np.array(marks), self._values, self._weights, dispatches, self.missing, capacities)


def timed(*dispatches, cache="warm", kernels=None):
    """Figures as timing would give them. A dispatch is "name" or "path:name", and takes 1 µs ± 1%."""

    def time(count):
        return Estimate(1000.0 * count, 990.0 * count, 1010.0 * count, 32, True)

    made = [
        Dispatch(index, name, "copy" if name == "copy" else "kernel", time(1), path or None)
        for index, (path, _, name) in enumerate(dispatch.rpartition(":") for dispatch in dispatches)
    ]
    counts = {
        path: sum(f"{d.path}/".startswith(f"{path}/") for d in made)
        for path in {d.path for d in made} - {None}
    }
    return Figures(
        "work",
        {},
        Conditions("simulated", "busy", cache, "burst", kernels=kernels),
        *[time(len(made))] * 3,
        scopes={
            path: ScopeFigures(path, time(count), time(count), 1, parent=path.rpartition("/")[0])
            for path, count in counts.items()
        },
        dispatches=tuple(made),
    )
