"""The conditions under which each side ran, and where they differ."""

from collections.abc import Mapping, Sequence
from statistics import median

from gpugauge.analysis.diff.results import Difference
from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import column, label_codes
from gpugauge.model.source import Device

# None is unknown, and differs from nothing.
Facts = Mapping[str, str | None]

# With another of these, a time answers another question. The rest can move it, but users do not choose them.
DEFINING = ("GPU", "back end", "basis", "cache", "regime", "kernels", "copies")
# A clock that is read now and then wanders by a step or two.
_SAME_CLOCK = 0.01


def device_facts(device: Device) -> Facts:
    return {"GPU": device.name, "driver": device.driver}


def measurement_facts(stored: Stored) -> Facts:
    held = stored.figures.conditions
    return {
        **device_facts(next(iter(stored.source.devices), Device())),
        "back end": held.backend,
        "basis": held.basis,
        "cache": held.cache,
        "regime": held.regime,
        "kernels": held.kernels or "all",
        "copies": "counted" if held.copies else "left out",
        "repeats": str(held.repeats),
        "throttling": held.throttle or ("none" if held.clock_mhz else None),
    }


def differences(old: Sequence[Facts], new: Sequence[Facts]) -> list[Difference]:
    found = []
    for what in old[0] if old else ():
        before, after = (", ".join(sorted({each[what] or "" for each in side} - {""})) for side in (old, new))
        if before and after and before != after:
            found.append(Difference(what=what, old=before, new=after, comparable=what not in DEFINING))
    return found


def trace_differences(old: CaptureReader | None, new: CaptureReader | None) -> list[Difference]:
    if old is None or new is None:
        return []
    return differences(_devices(old), _devices(new)) + clock_differences(_clocks_mhz(old), _clocks_mhz(new))


def _devices(capture: CaptureReader) -> list[Facts]:
    """Of those that ran work: a trace can list all the machine's GPUs."""
    facts = []
    for source in (source for source in capture.sources if capture.parts("work", source.id)):
        used: set[int | None] = {None}
        if len({device.name for device in source.devices}) > 1:
            used = set(capture.table("work", ["device"], source.id)[0].unique().to_pylist())
        facts += [device_facts(device) for device in source.devices if used == {None} or device.index in used]
    return facts


def _clocks_mhz(capture: CaptureReader) -> list[float]:
    clocks = []
    for readings in capture.batches("telemetry", ["name", "value"]):
        codes, names = label_codes(readings["name"])
        if "clock_mhz" in names:
            clocks += readings["value"].filter(column(codes == names.index("clock_mhz"))).to_pylist()
    return list(filter(None, clocks))


def clock_differences(old_mhz: Sequence[float], new_mhz: Sequence[float]) -> list[Difference]:
    if not old_mhz or not new_mhz:
        return []
    before, after = median(old_mhz), median(new_mhz)
    if abs(after - before) <= _SAME_CLOCK * before:
        return []
    return [Difference(what="clock", old=f"{before:.0f} MHz", new=f"{after:.0f} MHz", comparable=True)]
