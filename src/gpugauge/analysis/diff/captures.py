"""Reads each capture for what it holds, and puts the whole diff together."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gpugauge.analysis.caveats import source_warnings
from gpugauge.analysis.diff.conditions import Facts, clock_differences, device_facts, differences
from gpugauge.analysis.diff.gate import judge, shares_nothing
from gpugauge.analysis.diff.measurements import measurement_changes
from gpugauge.analysis.diff.profile import Profile, profile_of
from gpugauge.analysis.diff.ratios import ranked
from gpugauge.analysis.diff.results import Diff
from gpugauge.analysis.diff.traces import length_of, trace_changes
from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.measurements import Stored, read_measurements
from gpugauge.capture.reader import CaptureReader
from gpugauge.parallel.local import Map
from gpugauge.query.selection import select


@dataclass(frozen=True)
class Side:
    name: str
    measurements: Sequence[Stored]
    trace: Profile = field(default_factory=lambda: Profile({}, {}, {}, 0, []))
    devices: Sequence[Facts] = ()  # that the trace used
    warnings: Sequence[str] = ()


def read_side(capture: CaptureReader, process: int | str | None = None, map: Map = map) -> Side:
    selection = select(None, None, process, ())
    stored = [s for s in read_measurements(capture) if selection.wants(s.source.pid, s.source.program)]
    if stored and not (capture.parts("work") or capture.parts("frames")):
        return Side(capture.name, stored, warnings=source_warnings(capture.sources))
    summary = summarise(capture, selection, map)
    used = {device.name for device in summary.devices}
    devices = [device_facts(d) for source in capture.sources for d in source.devices if d.name in used]
    return Side(capture.name, stored, profile_of(capture, summary, selection), devices, summary.warnings)


def diff_sides(old: Side, new: Side, fail_above: float | None = None, allow_vanished: bool = False) -> Diff:
    """`fail_above` is a percentage."""
    length = length_of(old.trace, new.trace)
    of_traces = [
        *differences(old.devices, new.devices),
        *clock_differences(old.trace.clocks_mhz, new.trace.clocks_mhz),
    ]
    found = [
        *measurement_changes(old.measurements, new.measurements),
        *trace_changes(old.trace, new.trace, length, of_traces),
    ]
    changes = ranked(found)
    warnings = [f"{side.name}: {warning}" for side in (old, new) for warning in side.warnings]
    if fail_above is None and shares_nothing(changes):
        warnings.append("The two share nothing: no measurement, kernel or scope is in both.")
    return Diff(
        old=old.name,
        new=new.name,
        warnings=list(dict.fromkeys(warnings)),
        differences=list(dict.fromkeys(each for change in changes for each in change.differences)),
        length=length,
        changes=changes,
        gate=None if fail_above is None else judge(changes, fail_above, allow_vanished),
    )
