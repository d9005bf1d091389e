"""The latest seconds of a capture that is being written."""

from pathlib import Path

from msgspec import Struct

from gpugauge.analysis.results import DeviceSummary, Finding, WorkSummary
from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import NoWorkError
from gpugauge.query.groups import shifts_ns
from gpugauge.query.selection import EVERYTHING, select

# The window holds this many steps, within these bounds.
_STEPS, _SHORTEST_NS, _LONGEST_NS = 10, 5 * 10**9, 120 * 10**9
_MOST_NAMES = 10


class Recent(Struct, frozen=True, kw_only=True):
    name: str
    recording: bool  # whether any of its sources is still open, or was cut short
    window_ns: int
    step_ns: int | None = None  # the mean of the steady steps in the window
    devices: list[DeviceSummary] = []
    work: list[WorkSummary] = []  # the names with most time
    findings: list[Finding] = []


class LiveCapture:
    """A capture that is being written. Each `read` opens it anew, and summarises only its end."""

    def __init__(self, root: Path) -> None:
        self._root, self._window_ns = root, _SHORTEST_NS
        self.has_counters = bool(CaptureReader(root).parts("device_counters"))

    def read(self) -> Recent:
        capture = CaptureReader(self._root)
        shifts = shifts_ns(capture.sources)
        ends = (part.last_ns + shifts[s.id] for s in capture.sources for part in capture.parts("work", s.id))
        written = (
            s.window_end_ns + shifts[s.id] for s in capture.sources if s.window_end_ns and not s.complete
        )
        end_ns = max([0, *ends, *written])
        window_ns, recording = min(self._window_ns, end_ns), not all(s.complete for s in capture.sources)
        try:
            summary = summarise(capture, select(end_ns - window_ns) if window_ns < end_ns else EVERYTHING)
        except NoWorkError:
            return Recent(name=capture.name, recording=recording or not capture.sources, window_ns=window_ns)
        step_ns = summary.steady.time_ns if summary.steady else None
        wanted_ns = _STEPS * step_ns if step_ns else 2 * self._window_ns
        self._window_ns = min(max(wanted_ns, _SHORTEST_NS), _LONGEST_NS)
        return Recent(
            name=capture.name,
            recording=recording,
            window_ns=window_ns,
            step_ns=step_ns,
            devices=summary.devices,
            work=summary.work[:_MOST_NAMES],
            findings=summary.findings,
        )
