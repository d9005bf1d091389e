"""Follows the host's calls into CUDA: which to store, and which launches have no record of their work."""

import re

import numpy as np
from numpy.typing import NDArray

from gpugauge.attribution.launches import call_kind
from gpugauge.backends.cuda.layouts import PAGEABLE
from gpugauge.backends.cuda.names import function_name
from gpugauge.backends.cuda.records import Rows, chosen, concatenated
from gpugauge.columns.arrays import Bools
from gpugauge.probe.keys import Keys
from gpugauge.probe.protocol import FAILED, ROW, Row

_KERNEL_LAUNCH = re.compile(r"cu(da)?Launch(?!HostFunc)")
# CUPTI makes a record inside the launch, a moment after the probe has heard of that.
_RECORD_LAG_NS = 20_000_000
# A kernel that never ends must not make everything after it wait in memory.
_MOST_HELD = 2_000_000
_RUNTIME = 2


class Calls:
    """Rows are the probe's. In each round, give it the calls and then the work, and let it `settle`."""

    def __init__(self, keys: Keys, keep_all: bool) -> None:
        self.unrecorded = 0  # launches of kernels whose records never came
        self.last_unrecorded = np.empty(0, ROW)
        self._keys = keys
        self._last_id = 0
        self._keep_all = keep_all
        self._awaited = np.empty(0, ROW)  # launches whose work has not come
        self._copies = np.empty(0, ROW)  # asynchronous copies that have returned, whose work has not come
        self._latest = np.empty(0, ROW)  # each thread's last row

    def name(self, key: int) -> str:
        return function_name(self._keys.text(key))

    def add(self, rows: Rows) -> tuple[Rows, Rows]:
        """Gives the calls that may have launched work, and those that have ended and are to be stored."""
        kind = rows["kind"]
        calls = chosen(rows, (kind == Row.ENTER) | (kind == Row.EXIT))
        self._note_latest(calls)
        self._last_id = int(calls["id"].max(initial=self._last_id))
        if self._keep_all:
            calls = self._outermost(calls)
        entered, left = chosen(calls, calls["kind"] == Row.ENTER), chosen(calls, calls["kind"] == Row.EXIT)
        launches = chosen(entered, self._are(entered, "Launch|Memcpy|Memset"))
        self._awaited = concatenated([self._awaited, launches], ROW)
        # A launch that failed, or that a graph captured, runs nothing.
        self._forget(np.append(left["id"][left["second"] == FAILED], rows["second"][kind == Row.NODE]))
        if self._keep_all:
            return launches, left
        lasting = self._lasts(left)
        self._copies = concatenated([self._copies, chosen(left, ~lasting & self._are(left, "Memcpy"))], ROW)
        return launches, chosen(left, lasting)

    def was_heard(self, work: Rows) -> Bools:
        """Which work was launched no later than the last call that we heard of."""
        return work["correlation"] <= self._last_id

    def add_work(self, work: Rows) -> Rows:
        """Gives the asynchronous copies that turn out to have waited, since their memory was pageable."""
        self._forget(work["correlation"])
        pageable = work["correlation"][(work["from_memory"] == PAGEABLE) | (work["to_memory"] == PAGEABLE)]
        waited = np.isin(self._copies["id"], pageable)
        found, self._copies = chosen(self._copies, waited), chosen(self._copies, ~waited)
        return found

    def settle(self, settled_ns: int, counts_from_ns: int) -> int:
        """Give up on launches whose records should have come, and give the time before which none is awaited.

        Every record made before `settled_ns` has come. Launches before `counts_from_ns` may have got none.
        """
        horizon_ns, awaited = settled_ns - _RECORD_LAG_NS, self._awaited
        # A launch can take long, as when it loads its module or the queue is full. Its record is made last.
        earlier = chosen(awaited, awaited["start_ns"] < horizon_ns)
        unsure = np.isin(earlier["id"], self._latest["id"][self._latest["kind"] == Row.ENTER])
        for thread in set(self._latest["thread"][self._latest["start_ns"] >= horizon_ns].tolist()):
            unsure[np.flatnonzero(earlier["thread"] == thread)[-1:]] = True
        horizon_ns = int(earlier["start_ns"][unsure].min(initial=horizon_ns))
        if len(awaited) > _MOST_HELD:
            horizon_ns = max(horizon_ns, int(awaited["start_ns"][-_MOST_HELD]))
        self._give_up(awaited["start_ns"] < horizon_ns, counts_from_ns, _KERNEL_LAUNCH.pattern)
        self._copies = chosen(self._copies, self._copies["start_ns"] >= horizon_ns)
        return horizon_ns

    def finish(self, end_ns: int, counts_from_ns: int, cut_short: bool) -> Rows:
        """Give up on all launches, and give the calls that had not returned."""
        # A graph may be empty, so one without work counts only where work is known to be missing.
        pattern = _KERNEL_LAUNCH.pattern + "|GraphLaunch" * cut_short
        self._give_up(np.ones(len(self._awaited), np.bool_), counts_from_ns, pattern)
        inside = chosen(self._latest, self._latest["kind"] == Row.ENTER)
        inside["end_ns"] = np.maximum(inside["start_ns"], end_ns)
        return chosen(inside, self._lasts(inside))

    def _give_up(self, which: Bools, counts_from_ns: int, pattern: str) -> None:
        missing, self._awaited = chosen(self._awaited, which), chosen(self._awaited, ~which)
        missing = chosen(missing, (missing["start_ns"] >= counts_from_ns) & self._are(missing, pattern))
        self.unrecorded += len(missing)
        self.last_unrecorded = concatenated([self.last_unrecorded, missing], ROW)[-3:].copy()

    def _forget(self, correlations: NDArray[np.uint32 | np.uint64]) -> None:
        if len(correlations):
            came = np.isin(self._awaited["id"].astype(np.int64), correlations.astype(np.int64))
            self._awaited = chosen(self._awaited, ~came)

    def _note_latest(self, calls: Rows) -> None:
        threads = calls["thread"]
        # Only the last of each run of one thread's rows can be that thread's last.
        rows = concatenated([self._latest, chosen(calls, np.diff(threads, append=-1) != 0)], ROW)[::-1]
        self._latest = rows[np.unique(rows["thread"], return_index=True)[1]]

    def _outermost(self, calls: Rows) -> Rows:
        """Without the driver's calls inside the runtime's, which have the same correlation id."""
        of_runtime = calls["text"] >> np.uint64(32) == _RUNTIME
        return chosen(calls, of_runtime | ~np.isin(calls["id"], calls["id"][of_runtime]))

    def _lasts(self, calls: Rows) -> Bools:
        keys, code = np.unique(calls["text"], return_inverse=True)
        return np.array([call_kind(self.name(key)) in ("wait", "allocation") for key in keys.tolist()], bool)[
            code
        ]

    def _are(self, calls: Rows, pattern: str) -> Bools:
        keys, code = np.unique(calls["text"], return_inverse=True)
        return np.array([bool(re.search(pattern, self.name(key))) for key in keys.tolist()], bool)[code]
