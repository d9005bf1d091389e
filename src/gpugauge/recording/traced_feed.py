"""The feed for CUDA, whose driver reports every dispatch. Without a tracer it has scopes and frames alone."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from time import perf_counter_ns

import numpy as np
import numpy.ma  # np.unique would import it in mid-recording, and stall the program
import pyarrow as pa

from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.ranges import STILL_OPEN, from_log, from_nvtx
from gpugauge.backends.tracing import Traced, Tracer
from gpugauge.columns.arrow import column, labels_by
from gpugauge.model.names import name_pattern
from gpugauge.model.scopes import ScopeLog
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

# Each drain takes the GIL from the program hundreds of times, however few its rows. So they are rare.
_DRAIN_EVERY_NS = 900_000_000
# A scope that closes while the log is being emptied can be missing from it for that one time.
_LOG_LAG_NS = 20_000_000


class TracedFeed:
    def __init__(
        self,
        tracing: AbstractContextManager[Tracer | None],
        frame_on: str | None,
        no_work_reason: str,
        light: bool = False,
    ) -> None:
        """A `light` one has a tracer that tells no submit times, and so leaves out scopes and frames."""
        self._tracing = tracing
        self._light = light
        self._tracer: Tracer | None = None
        self._no_work_reason = no_work_reason
        self._resources = ExitStack()
        self._log = ScopeLog(lambda _: perf_counter_ns(), self._end_frame, flat=True)
        self._frame_ends: deque[int] = deque()
        self._frame_on = name_pattern(frame_on) if frame_on else None
        self._readings: list[tuple[int, int, str, float]] = []
        self._covered_ns = self._drained_ns = 0
        self._work_count = 0

    def start(self) -> None:
        self._tracer = self._resources.enter_context(self._tracing)
        if not self._light:
            self._resources.enter_context(self._log.listening())
        self._drained_ns = self._covered_ns = perf_counter_ns()
        self._attributor = Attributor(self._covered_ns, self._frame_on)

    def stop(self) -> None:
        self._log.stop()

    def release(self) -> None:
        self._resources.close()

    def covered_ns(self) -> int:
        return self._covered_ns

    def _end_frame(self) -> None:
        self._frame_ends.append(perf_counter_ns())

    def collect(self, source: Source, final: bool) -> Iterator[Batch]:
        now_ns = perf_counter_ns()
        if self._tracer is not None:
            self._readings += [(now_ns, *reading) for reading in self._tracer.readings()]
        due = now_ns - self._drained_ns >= _DRAIN_EVERY_NS
        if final or due or (self._tracer is not None and self._tracer.has_backlog()):
            yield from self._rows(source, final)

    def _rows(self, source: Source, final: bool) -> Iterator[Batch]:
        self._drained_ns = perf_counter_ns()
        traced = None if self._tracer is None else self._tracer.drain(final)
        now_ns = perf_counter_ns()
        self._add_ranges(traced, now_ns if final else STILL_OPEN)
        self._attributor.end_frames([self._frame_ends.popleft() for _ in range(len(self._frame_ends))])
        if traced is not None and self._tracer is not None:
            self._tracer.describe(source)
            self._work_count += len(traced.work)
            source.lost = (source.lost or 0) + traced.lost
            yield Batch("work", self._attributor.attribute(traced.work, final or self._light))
            yield Batch("calls", self._attributor.add_calls(traced.calls))
            yield from self._telemetry()
        source.no_work_reason = None if self._work_count else self._no_work_reason
        self._covered_ns = max(
            self._covered_ns, min(now_ns - _LOG_LAG_NS, traced.horizon_ns if traced else now_ns)
        )
        horizon_ns = STILL_OPEN if final else self._covered_ns
        yield from self._attributor.retire(horizon_ns)

    def _add_ranges(self, traced: Traced | None, open_until_ns: int) -> None:
        closed, opened = self._log.take(open_until_ns)
        ended, unended = [from_log(closed)], [from_log(opened)]
        if traced is not None and (traced.closed or traced.still_open):
            ended.append(from_nvtx(from_log([(*row, row[2]) for row in traced.closed])))
            unended.append(
                from_nvtx(from_log([(*row[:3], open_until_ns, row[2]) for row in traced.still_open]))
            )
        for ranges in ended:
            self._attributor.add_ranges(ranges)
        self._attributor.set_open_ranges(*unended)

    def _telemetry(self) -> Iterator[Batch]:
        readings, self._readings = self._readings, []
        if readings:
            times, devices, names, values = zip(*readings, strict=True)
            rows = {
                "device": column(np.array(devices, np.int32)),
                "time_ns": column(np.array(times)),
                "name": labels_by(np.arange(len(names)), names.__getitem__),
                "value": column(np.array(values, np.float64)),
            }
            yield Batch("telemetry", pa.table(rows))
