"""PresentMon's time column. Its name and its unit depend on the version and the options."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Floats
from gpugauge.columns.arrow import integers
from gpugauge.importers.plumbing.csv_cells import Cells
from gpugauge.model.source import Clock, Source

_SECOND_MS, _USUAL_TICK_MS = 1e3, 1e-4
# Milliseconds for each unit, as far as the name tells.
PRESENT_TIMES = {
    "timeinseconds": _SECOND_MS,
    "timeinms": 1.0,
    "timeinqpc": _USUAL_TICK_MS,
    "timeindatetime": 1.0,
}
CPU_START_TIMES = {
    "cpustartqpc": _USUAL_TICK_MS,
    "cpustarttime": 1.0,
    "cpustarttimeinms": 1.0,
    "cpustarttimeinseconds": _SECOND_MS,
    "cpustartqpctime": 1.0,
    "cpustartqpctimeinms": 1.0,
    "cpustartdatetime": 1.0,
}
_DATE = r"^(?P<whole>\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d:\d\d)(?P<fraction>\.\d+)$"


@dataclass
class TimeColumn:
    key: str
    named_unit_ms: float
    _first_second: int | None = None

    def readings(self, cells: Cells) -> Floats:
        """In the column's own unit. Dates become milliseconds."""
        text = cells.text(self.key).drop_null()
        if len(text) and ":" in text[0].as_py():
            self.named_unit_ms = 1.0
            return np.array(
                cells.converted(self.key, self._dates, "a date and time with fractions of a second")
            )
        if self.named_unit_ms == _USUAL_TICK_MS:
            ticks = integers(cells.timestamps(self.key), 0)
            return np.where(ticks > 0, ticks, np.nan)
        return cells.floats(self.key)

    def _dates(self, text: pa.Array) -> pa.Array:
        parts = pc.extract_regex(text, _DATE)
        if parts.null_count > text.null_count:
            raise pa.ArrowInvalid("not a date")
        whole, fraction = parts.flatten()
        dates = pc.strptime(pc.replace_substring(whole, "T", " "), "%Y-%m-%d %H:%M:%S", "s")
        seconds = integers(dates.cast(pa.int64()))
        if self._first_second is None:
            self._first_second = int(seconds.max())
        fractions = fraction.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return pa.array((seconds - self._first_second + fractions) * _SECOND_MS)

    def unit_ms(self, steps: Floats, steps_ms: Floats, source: Source) -> float:
        """The unit that makes the column's steps from frame to frame as long as the file says they were.

        That gives the frequency of a performance counter, and sees through a column with the wrong name.
        """
        usable = (steps > 0) & (steps_ms > 0)
        if not usable.any():
            if self.named_unit_ms == _USUAL_TICK_MS and len(steps) > 1:
                source.warnings.append("No two frames show the counter's frequency. It is taken as 10 MHz.")
            return self.named_unit_ms
        # Where frames were left out of the file a step is too long, never too short.
        ratios = steps_ms[usable] / steps[usable]
        usual = float(np.quantile(ratios, 0.9, method="nearest"))
        for known in (self.named_unit_ms, 1.0, _SECOND_MS):
            if abs(usual / known - 1) < 1e-3:
                return known
        if self.named_unit_ms != _USUAL_TICK_MS:
            return self.named_unit_ms
        agreeing = np.abs(ratios / usual - 1) < 1e-3
        return float(steps_ms[usable][agreeing].sum() / steps[usable][agreeing].sum())

    def clock(self, unit_ms: float) -> Clock:
        counted = self.named_unit_ms == _USUAL_TICK_MS
        return Clock(frequency_hz=round(_SECOND_MS / unit_ms) if counted and unit_ms > 1e-9 else None)
