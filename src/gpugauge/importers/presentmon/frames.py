"""PresentMon's rows as frames. A frame runs from the end of one Present call to the end of the next."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import integers, label_codes
from gpugauge.importers.plumbing.csv_cells import Cells, Header
from gpugauge.importers.plumbing.csv_table import read_cells, without_tail
from gpugauge.importers.plumbing.decimals import scaled_floats
from gpugauge.importers.presentmon.clock import CPU_START_TIMES, PRESENT_TIMES, TimeColumn
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.source import Process, Source
from gpugauge.model.tables import Batch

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
_OTHERS = ("application", "processid", "swapchainaddress", "syncinterval", "frametype")
# OCAT describes the machine in its first row alone, and FrameView's rows end with the sensors that there are.
_TAILS = ("motherboard", "gpu0clkmhz")
_RENDERED = re.compile(r"application|notset|repeated|unknown|unspecified|", re.IGNORECASE)
_BATCH_ROWS = 1 << 17
_LONGEST_CAPTURE_MS = 1e11  # three years

Figures = dict[str, Floats]


def read_frames(file: TraceFile, header: Header, source: Source) -> Iterator[Batch]:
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
    if len(frames) < len(rows):
        source.lost = len(rows) - len(frames)
        source.warnings.append(
            f"{file.name} has rows without a valid time. They were left out: {source.lost:,}."
        )
    for first in range(0, len(frames), _BATCH_ROWS):
        yield Batch("frames", frames.slice(first, _BATCH_ROWS))


def _time_column(header: Header, name: str) -> TimeColumn:
    keys = set(header.keys)
    times = {
        **(PRESENT_TIMES if "msbetweenpresents" in keys else {}),
        **(CPU_START_TIMES if keys & {*_FIGURES["frame_time"], *_FIGURES["cpu_busy"]} else {}),
    }
    key = next((key for key in times if key in keys), None)
    lacking = [column for column in ("ProcessID", "SwapChainAddress") if column.lower() not in keys]
    if key is None or lacking:
        raise InputError(
            f"{name} looks like PresentMon's output, but lacks "
            f"{' and '.join(lacking) or 'a time (such as TimeInSeconds or CPUStartTime) with a frame time'}. "
            "Use a file with all of PresentMon's columns."
        )
    return TimeColumn(key, times[key])


def _columns(cells: Cells, time: TimeColumn) -> pa.Table:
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
            "sync_interval": pa.array(sync_interval, mask=(sync_interval < 0) | (sync_interval > 255)),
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


def _frames(rows: pa.Table, time: TimeColumn, header: Header, source: Source) -> pa.Table:
    unknown = np.full(len(rows), np.nan)
    ms = {name: rows[name].to_numpy() if name in rows.column_names else unknown for name in _FIGURES}
    chain = integers(rows["pid"]) << 24 ^ label_codes(rows["stream"])[0]
    at = rows["time"].to_numpy()
    at = at - np.fmin.reduce(at)
    previous, following = _neighbours(chain, at)
    by_present = time.key in PRESENT_TIMES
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
    return np.append(values, np.nan)[rows]


def _around_present(present: Floats, ms: Figures, previous: Ints) -> Figures:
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
        return pa.array(ms["dropped"] == 1, mask=np.isnan(ms["dropped"]))
    tracked = {"until_displayed", "display_latency"}.intersection(rows.column_names)
    return pa.array(np.isnan(display)) if tracked else pa.nulls(len(rows), pa.bool_())
