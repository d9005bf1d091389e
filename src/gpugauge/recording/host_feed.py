"""Scopes and frames alone, for `gg.record` on a machine with neither CUDA nor the probe, such as a Mac."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter_ns

import numpy as np
import pyarrow as pa

from gpugauge.attribution.frames import MarkedFrames
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.columns.arrow import column
from gpugauge.model.names import name_pattern
from gpugauge.model.scopes import ScopeLog
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from gpugauge.model.trees import ScopeTree
from gpugauge.recording.probe_reader import no_work_reason
from gpugauge.recording.settings import Options


class HostFeed:
    """A `Feed`."""

    def __init__(self, options: Options) -> None:
        self._light, self._frame_on = options.light, options.frame_on and name_pattern(options.frame_on)
        self._frame_ends: deque[int] = deque()
        self._log = ScopeLog(lambda _: perf_counter_ns())
        self._log.on_frame = lambda: self._frame_ends.append(perf_counter_ns())  # type: ignore[assignment]

    def start(self) -> None:
        self._covered_ns = perf_counter_ns()
        self._frames = MarkedFrames(self._covered_ns)
        if not self._light:
            self._log.start()

    def stop(self) -> None:
        self._log.stop()

    release = stop

    def covered_ns(self) -> int:
        return self._covered_ns

    def collect(self, source: Source, final: bool) -> Iterator[Batch]:
        source.no_work_reason, self._covered_ns = no_work_reason(), perf_counter_ns()
        tree, rows = ScopeTree(), []
        for path, thread, _, end_ns, entered_ns in self._log.take_closed():
            if entered_ns is not None:  # else its task has only paused
                rows.append((tree.add(names := self._names(path)), thread, entered_ns, end_ns))
                if self._frame_on and self._frame_on.search(names[-1]):
                    self._frame_ends.append(end_ns)
        node, *numbers = np.array(rows, np.int64).reshape(-1, 4).T
        times = dict(zip(("thread", "start_ns", "end_ns"), map(column, numbers), strict=True))
        yield Batch("scopes", pa.table(times | tree.columns(node, "path")))
        self._frames.end_at([self._frame_ends.popleft() for _ in range(len(self._frame_ends))])
        yield Batch("frames", self._frames.retire(STILL_OPEN))

    def _names(self, path: str) -> list[str]:
        outer = self._log.parents.get(path)
        return [path] if outer is None else [*self._names(outer), path[len(outer) + 1 :]]
