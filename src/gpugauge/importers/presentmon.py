"""The frame logs of PresentMon (1.x, 2.0 and today), OCAT and FrameView. They hold no GPU work.

Each row is a frame, which runs from the end of one Present call to the end of the next.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import column, integers, label_codes
from gpugauge.importers.plumbing.csv_table import Cells, Header, find_header, read_cells, without_tail
from gpugauge.importers.plumbing.text import scaled_floats
from gpugauge.importers.protocol import TraceFile, count_lost
from gpugauge.model.errors import InputError
from gpugauge.model.source import Clock, Process, Source
from gpugauge.model.tables import Batch

_SECOND_MS, _USUAL_TICK_MS = 1e3, 1e-4
# Milliseconds for each unit, as far as the name tells.
_PRESENT_TIMES = {
    "timeinseconds": _SECOND_MS,
    "timeinms": 1.0,
    "timeinqpc": _USUAL_TICK_MS,
    "timeindatetime": 1.0,
}
_CPU_START_TIMES = {
    "cpustartqpc": _USUAL_TICK_MS,
    "cpustarttime": 1.0,
    "cpustarttimeinms": 1.0,
    "cpustarttimeinseconds": _SECOND_MS,
    "cpustartqpctime": 1.0,
    "cpustartqpctimeinms": 1.0,
    "cpustartdatetime": 1.0,
}
_DATE = r"^(?P<whole>\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d:\d\d)(?P<fraction>\.\d+)$"

# Each figure, and the columns that hold it in one version or another. All but `dropped` are milliseconds.
_FIGURES = {
    "between_presents": ("msbetweenpresents",),
    "frame_time": ("frametime", "msbetweenappstart", "cpuframetime"),
    "cpu_busy": ("cpubusy", "mscpubusy"),
    "cpu_wait": ("cpuwait", "mscpuwait", "msinpresentapi"),
    "in_present": ("msinpresentapi",),
    "gpu_busy": ("gpubusy", "msgpubusy", "msgpuactive"),
    "until_displayed": ("msuntildisplayed",),
    "display_latency": ("displaylatency",),
    "displayed_for": ("displayedtime",),
    "dropped": ("dropped",),
}
_SIGNS = {"processid", "swapchainaddress", "presentmode", "presentflags", "syncinterval", "msbetweenpresents"}
_OTHERS = ("application", "processid", "swapchainaddress", "syncinterval", "frametype")
# OCAT describes the machine in its first row alone, and FrameView's rows end with the sensors that there are.
_TAILS = ("motherboard", "gpu0clkmhz")
_RENDERED = re.compile(r"application|notset|repeated|unknown|unspecified|", re.IGNORECASE)
_BATCH_ROWS = 1 << 17
_LONGEST_CAPTURE_MS = 1e11  # three years

Figures = dict[str, Floats]


@dataclass
class _TimeColumn:
    """The column with each row's time. Its name and its unit depend on the version and the options."""

    key: str
    named_unit_ms: float
    _first_second: int | None = None

    def readings(self, cells: Cells) -> Floats:
        """The times in the column's own unit, or in milliseconds if they are dates."""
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
        """The milliseconds in one unit of the column, from its `steps` and the frame times that they match.

        That gives the frequency of a performance counter, and corrects a column with the wrong name.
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


def header_of(head: bytes) -> Header | None:
    return find_header(head, lambda keys: len(keys & _SIGNS) >= 3)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    header = header_of(file.head)
    assert header is not None
    time = _time_column(header, file.name)
    wanted = {time.key, *_OTHERS, *(key for keys in _FIGURES.values() for key in keys)}
    header = without_tail(header, _TAILS, wanted)
    parts = [_columns(cells, time) for cells in read_cells(file, header, wanted, source)]
    source.no_work_reason = (
        "PresentMon records frames, not the GPU's jobs. For those, record with: wpr -start GPU -filemode"
    )
    source.records = source.frames = 0
    if not parts:
        return
    rows = pa.concat_tables(parts).unify_dictionaries()
    del parts
    frames = _frames(rows, time, header, source)
    source.records, source.frames = len(rows), len(frames) - frames["generated"].combine_chunks().true_count
    source.processes = _processes(rows)
    lost = len(rows) - len(frames)
    count_lost(source, lost, f"{file.name} has rows without a valid time. They were left out: {lost:,}.")
    for first in range(0, len(frames), _BATCH_ROWS):
        yield Batch("frames", frames.slice(first, _BATCH_ROWS))


def _time_column(header: Header, name: str) -> _TimeColumn:
    keys = set(header.keys)
    times = {
        **(_PRESENT_TIMES if "msbetweenpresents" in keys else {}),
        **(_CPU_START_TIMES if keys & {*_FIGURES["frame_time"], *_FIGURES["cpu_busy"]} else {}),
    }
    key = next((key for key in times if key in keys), None)
    lacking = [column for column in ("ProcessID", "SwapChainAddress") if column.lower() not in keys]
    if key is None or lacking:
        raise InputError(
            f"{name} looks like PresentMon's output, but lacks "
            f"{' and '.join(lacking) or 'a time (such as TimeInSeconds or CPUStartTime) with a frame time'}. "
            "Use a file with all of PresentMon's columns."
        )
    return _TimeColumn(key, times[key])


def _columns(cells: Cells, time: _TimeColumn) -> pa.Table:
    cells.require("processid", "swapchainaddress")
    sync_interval = integers(cells.integers("syncinterval"))
    return pa.table(
        {
            "time": time.readings(cells),
            "pid": cells.integers("processid"),
            "application": cells.labels("application"),
            "generated": cells.labels(
                "frametype", lambda kind: None if _RENDERED.fullmatch(kind) else kind
            ).is_valid(),
            "stream": cells.labels("swapchainaddress", _address),
            # -1 is PresentMon's word for unknown.
            "sync_interval": column(sync_interval, (sync_interval < 0) | (sync_interval > 255)),
            **{
                figure: cells.floats(key)
                for figure, keys in _FIGURES.items()
                if (key := cells.first_of(*keys)) in cells.header.keys
            },
        }
    )


def _address(text: str) -> str:
    """A swap chain's address without leading zeros, which only some versions write."""
    return f"0x{int(text, 16):X}" if re.fullmatch("0[xX][0-9a-fA-F]{1,16}", text) else text


def _processes(rows: pa.Table) -> list[Process]:
    codes, names = label_codes(rows["application"])
    pids, first = np.unique(integers(rows["pid"]), return_index=True)
    known = [None if name in ("<error>", "<unknown>") else name for name in names] + [None]
    return [Process(int(pid), known[code]) for pid, code in zip(pids, codes[first], strict=True) if pid >= 0]


def _frames(rows: pa.Table, time: _TimeColumn, header: Header, source: Source) -> pa.Table:
    unknown = np.full(len(rows), np.nan)
    ms = {name: rows[name].to_numpy() if name in rows.column_names else unknown for name in _FIGURES}
    chain = integers(rows["pid"]) << 24 ^ label_codes(rows["stream"])[0]
    at = rows["time"].to_numpy()
    at = at - np.fmin.reduce(at)
    previous, following = _neighbours(chain, at)
    by_present = time.key in _PRESENT_TIMES
    with np.errstate(all="ignore"):
        length = np.where(np.isnan(ms["frame_time"]), ms["cpu_busy"] + ms["cpu_wait"], ms["frame_time"])
        step = ms["between_presents"] if by_present else _of(length, previous)
        unit_ms = time.unit_ms(at - _of(at, previous), step, source)
        at = at * unit_ms
        frame = _around_present(at, ms, previous) if by_present else _from_cpu_start(at, length, ms)
        frame["displayed_for"] = _time_on_screen(frame["display"], chain, ms["displayed_for"])
        own_ms = ms["between_presents"] if by_present else length
        # Without FrameType, a generated frame shows as one of no length at the time of a rendered one.
        twin = (at == _of(at, previous)) | (at == _of(at, following))
        generated = (integers(rows["generated"]) > 0) | ((own_ms == 0) & twin)
        # The first row of version 1 does not say when the Present call before it returned.
        unmeasured = (
            by_present
            & (previous < 0)
            & np.isnan(frame["cpu_busy"])
            & ((ms["in_present"] > 0) | ~(own_ms > 0))
        )
        frame["start"] = np.where(generated | unmeasured, np.fmin(frame["start"], at), frame["start"])
        frame["end"] = np.where(generated, at, frame["end"])
        timed = (frame["start"] <= frame["end"]) & (frame["end"] - frame["start"] + at < _LONGEST_CAPTURE_MS)
    # Version 1 writes 0 for what it does not know.
    frame["gpu_busy"] = np.where(
        (ms["gpu_busy"] == 0) & ("msgpuactive" in header.keys), np.nan, ms["gpu_busy"]
    )
    origin = frame["start"][timed].min() if timed.any() else 0.0
    for name in ("start", "end", "display"):
        frame[name] = frame[name] - origin
    source.clock = time.clock(unit_ms)
    if timed.any():
        source.window_start_ns, source.window_end_ns = 0, round(frame["end"][timed].max() * 1e6)
    frame["start"][unmeasured] = np.nan
    # A generated frame was only shown. The application spent no time on it.
    for name in ("start", "end", "cpu_busy", "cpu_wait", "gpu_busy"):
        frame[name] = np.where(generated, np.nan, frame[name])
    columns = {f"{name}_ns": scaled_floats(values, 6) for name, values in frame.items()}
    copied = {name: rows[name] for name in ("pid", "stream", "sync_interval")}
    flags = {"dropped": _dropped(rows, ms, frame["display"]), "generated": pa.array(generated)}
    return pa.table({**columns, **copied, **flags}).filter(timed)


def _neighbours(chain: Ints, at: Floats) -> tuple[Ints, Ints]:
    """For each row that has a time, the one before it and the one after it on its swap chain, or -1."""
    timed = np.flatnonzero(~np.isnan(at))
    order = timed[np.lexsort((at[timed], chain[timed]))]
    linked = chain[order[1:]] == chain[order[:-1]]
    earlier, later = order[:-1][linked], order[1:][linked]
    previous, following = np.full((2, len(at)), -1)
    previous[later], following[earlier] = earlier, later
    return previous, following


def _of(values: Floats, rows: Ints) -> Floats:
    """`values[rows]`, with NaN where the row is -1."""
    return np.append(values, np.nan)[rows]


def _around_present(present: Floats, ms: Figures, previous: Ints) -> Figures:
    """The times of frames whose rows are dated by their Present call, as in version 1."""
    last_present = present - ms["between_presents"]
    # The row before is the present before only if no dropped frame was left out between them.
    adjacent = np.abs(_of(present, previous) - last_present) < 1e-2
    worked_out = np.where(adjacent, ms["between_presents"] - _of(ms["in_present"], previous), np.nan)
    cpu_busy = np.where(np.isnan(ms["cpu_busy"]), np.maximum(worked_out, 0), ms["cpu_busy"])
    shown = (ms["dropped"] != 1) & (ms["until_displayed"] != 0)
    return {
        "start": np.where(np.isnan(cpu_busy), last_present, present - cpu_busy),
        "end": present + np.nan_to_num(ms["cpu_wait"]),
        "cpu_busy": cpu_busy,
        "cpu_wait": ms["cpu_wait"],
        "display": np.where(shown, present + ms["until_displayed"], np.nan),
    }


def _from_cpu_start(start: Floats, length: Floats, ms: Figures) -> Figures:
    """The times of frames whose rows are dated by the start of their work on the CPU."""
    after_present = ms["cpu_busy"] + ms["until_displayed"]
    return {
        "start": start,
        "end": start + length,
        "cpu_busy": ms["cpu_busy"],
        "cpu_wait": ms["cpu_wait"],
        "display": start + np.where(np.isnan(ms["display_latency"]), after_present, ms["display_latency"]),
    }


def _time_on_screen(display: Floats, chain: Ints, stated: Floats) -> Floats:
    _, following = _neighbours(chain, display)
    return np.where(np.isnan(stated), _of(display, following) - display, stated)


def _dropped(rows: pa.Table, ms: Figures, display: Floats) -> pa.Array:
    """The `dropped` column, which is null if PresentMon did not track the display."""
    if "dropped" in rows.column_names:
        return column(ms["dropped"] == 1, np.isnan(ms["dropped"]))
    tracked = {"until_displayed", "display_latency"}.intersection(rows.column_names)
    return pa.array(np.isnan(display)) if tracked else pa.nulls(len(rows), pa.bool_())
