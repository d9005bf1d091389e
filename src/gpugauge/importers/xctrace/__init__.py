"""What `xctrace export` writes of Apple's Metal System Trace: one table, or a folder of them.

Times stay as Instruments shows them, from the start of the recording.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.attribution.launches import find_launches
from gpugauge.attribution.ranges import only
from gpugauge.columns.arrow import UNKNOWN, column, integers, nullable, same_label, with_columns
from gpugauge.columns.codes import Numbering, label_rows, map_rows
from gpugauge.importers.formats import FORMATS, HOW_TO_EXPORT_METAL
from gpugauge.importers.plumbing.text import LARGEST, head_text
from gpugauge.importers.protocol import APPLE, TraceFile, count_lost, gpu
from gpugauge.importers.xctrace.tables import Export, Table
from gpugauge.importers.xctrace.tags import DamageError
from gpugauge.model.errors import InputError
from gpugauge.model.source import Clock, Process, Source
from gpugauge.model.tables import Batch
from gpugauge.model.trees import ROOT, ScopeTree
from gpugauge.model.units import listed
from gpugauge.timeline.intervals import busy_by_group, extent_by_group

INTERVALS = "metal-gpu-intervals"
ENCODERS = "metal-application-encoders-list"
COUNTERS = "metal-gpu-counter-intervals"

_SCHEMA = re.compile(r"""<schema\s+name=["']([\w.-]+)""")

_APPLE_GPU = re.compile(r"Apple|[AM]\d")
# As in "Command Buffer 0:Render Command 2", but not "Read Surface: 6" or "std::sort".
_BUFFER_AND_ENCODER = re.compile(r"(.*?[^:]):(?![: ])(.+)", re.DOTALL)
_NO_FRAME = 2**32 - 1
_I64 = pa.int64()
_NO_ROWS = Table("", 0, {}, pa.array([], pa.large_binary()))


def is_companion(file: TraceFile) -> bool:
    """Whether the file is only read along with a table of intervals. Counters can also be read alone."""
    schema = _schema(file)
    if schema == COUNTERS:
        return any(
            file.name in {other.name for other in _companions(each)} for each in _tables(file, INTERVALS)
        )
    return schema != INTERVALS and not _holds_several(file)


def _companions(intervals: TraceFile) -> list[TraceFile]:
    """The tables of encoders and counters that were exported from the same recording."""
    alone, found = not _tables(intervals, INTERVALS), []
    for schema in (ENCODERS, COUNTERS):
        tables = _tables(intervals, schema)
        named_alike = [table for table in tables if _run(table, schema) == _run(intervals, INTERVALS)]
        found += named_alike[:1] or (tables if alone and len(tables) == 1 else [])
    return found


def _schema(file: TraceFile) -> str | None:
    """The name of the file's first table."""
    head = file.head
    found = _SCHEMA.search(head_text(head[:4096]))
    return found[1] if found and FORMATS["xctrace"].recognises(head) else None


def _holds_several(file: TraceFile) -> bool:
    """Whether the intervals follow another table in this file, as a wide XPath exports them."""
    mark, last = f'"{INTERVALS}"'.encode(), b""
    if _schema(file) is None:
        return False
    with file.open() as stream:
        while block := stream.read(1 << 20):
            if mark in last[-len(mark) :] + block:
                return True
            last = block
    return False


def _tables(file: TraceFile, schema: str) -> list[TraceFile]:
    """The other files in the folder that begin with this table."""
    found = []
    for other in file.neighbours():
        # A file that has nothing to do with the recording must not stop it from being read.
        with suppress(InputError, OSError):
            if ".xml" in other.name.lower() and _schema(other) == schema:
                found.append(other)
    return found


def _run(file: TraceFile, schema: str) -> str:
    return PurePath(file.name).name.removesuffix(".gz").replace(schema, "")


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    recording = _Recording(source)
    for each in (file, *(_companions(file) if _schema(file) == INTERVALS else [])):
        try:
            recording.add(Export(each, {INTERVALS, ENCODERS, COUNTERS} - recording.read, source), each.name)
        except DamageError as error:
            raise InputError(
                f"{each.name} cannot be read as xctrace's XML: {error}. {HOW_TO_EXPORT_METAL}"
            ) from None
    return recording.batches()


class _Recording:
    def __init__(self, source: Source) -> None:
        self._source, self._gpus = source, Numbering[str | None]()
        self._process_names: dict[int, str] = {}
        self.read: set[str] = set()
        self._work, self._encoders = self._intervals(_NO_ROWS), self._calls(_NO_ROWS)
        self._counters = pa.table({})

    def add(self, export: Export, name: str) -> None:
        self.read.update(export.tables)
        if not self.read & {INTERVALS, COUNTERS} and self._source.complete:
            holds = f"the table {listed(export.schemas)}" if export.schemas else "no table"
            raise InputError(
                f"{name} is from xctrace, but holds {holds}, and not {INTERVALS}. {HOW_TO_EXPORT_METAL}"
            )
        self._process_names |= export.process_names
        rows = sum(table.length for table in export.tables.values())
        self._source.records = (self._source.records or 0) + rows
        if INTERVALS in export.tables:
            self._work = self._intervals(export.tables[INTERVALS])
        if ENCODERS in export.tables:
            self._encoders = self._calls(export.tables[ENCODERS])
        if COUNTERS in export.tables:
            self._counters = self._readings(export.tables[COUNTERS])

    def batches(self) -> Iterator[Batch]:
        work, frames = _with_frames(_with_encoders(self._work, self._encoders))
        self._describe(work, frames)
        yield Batch("work", work)
        yield Batch("frames", frames)
        yield Batch("calls", self._encoders.drop_columns(["buffer", "encoder"]))
        yield Batch("telemetry", self._counters)

    def _intervals(self, table: Table) -> pa.Table:
        columns = {
            "device": self._devices(table),
            "queue": table.labels("channel-name"),
            "pid": table.numbers("process", _I64),
            "label": table.labels("event-label"),
            "frame": _bounded(table, "frame-number"),
            "latency": _bounded(table, "start-latency"),
            "submission_id": _object_ids(table, "cmdbuffer-id"),
            "correlation": _object_ids(table, "encoder-id"),
        }
        return self._timed(table, columns)

    def _calls(self, table: Table) -> pa.Table:
        columns = {
            "pid": table.numbers("process", _I64),
            "thread": table.numbers("thread", _I64),
            "name": table.labels("event-type"),
            "kind": same_label("launch", table.length),
            "correlation": _object_ids(table, "encoder-id"),
            "buffer": table.labels("cmdbuffer-label"),
            "encoder": table.labels("encoder-label"),
        }
        return self._timed(table, columns)

    def _readings(self, table: Table) -> pa.Table:
        value = pc.coalesce(*(table.numbers(name, pa.float64()) for name in ("value", "percent-value")))
        time_ns, name = _bounded(table, "start"), table.labels("name")
        return pa.table(
            {"device": self._devices(table), "time_ns": time_ns, "name": name, "value": value}
        ).drop_null()

    def _devices(self, table: Table) -> pa.Array:
        return column(map_rows(self._gpus.number, table.labels("gpu")))

    def _timed(self, table: Table, columns: dict[str, pa.Array]) -> pa.Table:
        start, duration = (integers(_bounded(table, name)) for name in ("start", "duration"))
        rows = pa.table({**columns, "start_ns": column(start), "end_ns": column(start + duration)})
        timed = (start >= 0) & (duration >= 0)
        lost = int(np.count_nonzero(~timed))
        count_lost(
            self._source, lost, f"Rows of {table.schema} have no valid time. They were left out: {lost:,}."
        )
        return only(rows, timed)

    def _describe(self, work: pa.Table, frames: pa.Table) -> None:
        source = self._source
        source.api, source.clock = "Metal", Clock()
        for index, name in enumerate(self._gpus.keys):
            source.devices.append(
                gpu(APPLE if _APPLE_GPU.match(name or "") else None, index=index, name=name)
            )
        pids = {
            pid for rows in (work, self._encoders) for pid in rows["pid"].unique().drop_null().to_pylist()
        }
        source.processes = [Process(pid, self._process_names.get(pid)) for pid in sorted(pids)]
        source.api_calls, source.frames = len(self._encoders) or None, len(frames) or None
        if len(work):
            source.window_start_ns = int(integers(work["start_ns"]).min())
            source.window_end_ns = int(integers(work["end_ns"]).max())
        else:
            source.no_work_reason = f"It has no rows of {INTERVALS}. {HOW_TO_EXPORT_METAL}"


def _bounded(table: Table, name: str) -> pa.Array:
    """A column of times or counts, which is null where no clock or counter could have given it."""
    values = integers(table.numbers(name, _I64))
    return column(values, (values < 0) | (values >= LARGEST // 2))


def _object_ids(table: Table, name: str) -> pa.Array:
    """A column of ids of command buffers or encoders. It is null where Metal wrote 0 for unknown."""
    ids = integers(table.numbers(name, pa.uint64()), 0) & (1 << 63) - 1
    return column(ids, ids == 0)


def _with_encoders(work: pa.Table, encoders: pa.Table) -> pa.Table:
    """Names each interval for its encoder, and makes its command buffer's label its scope."""
    launch = find_launches(work, encoders)
    encoded = encoders.take(column(launch, launch < 0))
    tree, labels = ScopeTree(), (work["label"], encoded["buffer"], encoded["encoder"])

    def scope(label: str | None, buffer: str | None, encoder: str | None) -> int:
        name = _labels(label, buffer, encoder)[0]
        return tree.child(ROOT, name) if name else ROOT

    latency, start = integers(work["latency"]), integers(work["start_ns"])
    return with_columns(
        work.drop_columns(["label", "latency"]),
        **tree.columns(map_rows(scope, *labels), "scope"),
        name=label_rows(lambda queue, *own: _labels(*own)[1] or queue, work["queue"], *labels),
        kind=same_label("pass", len(work)),
        thread=encoded["thread"],
        submit_ns=nullable(np.where(latency >= 0, start - latency, integers(encoded["end_ns"], UNKNOWN))),
    )


def _labels(label: str | None, buffer: str | None, encoder: str | None) -> tuple[str | None, str | None]:
    """The command buffer's label and the encoder's: as they were listed, or else from the interval's own."""
    if encoder is not None:
        return buffer, encoder
    both = _BUFFER_AND_ENCODER.fullmatch(label or "")
    return (both[1], both[2]) if both else (None, label)


def _with_frames(work: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The work with its `frame`, and the rows of `frames`.

    Each process numbers its own frames. One lasts from its first submission to that of the next, so the
    end of its last is unknown. Numbers can be skipped: WindowServer takes every second one.
    """
    pid, number = integers(work["pid"]), integers(work["frame"])
    framed = (pid >= 0) & (pid < 1 << 31) & (number >= 0) & (number < _NO_FRAME)
    keys, frame = np.unique(pid[framed] << 32 | number[framed], return_inverse=True)
    start, end = (integers(work[edge])[framed] for edge in ("start_ns", "end_ns"))
    submit = np.minimum(integers(work["submit_ns"], LARGEST)[framed], start).clip(min=0)
    first, _ = extent_by_group(frame, submit, end, len(keys))
    following = np.roll(first, -1)
    frames = {
        "pid": column(keys >> 32),
        "stream": same_label("Metal", len(keys)),
        "start_ns": column(first),
        "end_ns": column(following, (np.diff(keys >> 32, append=-1) != 0) | (following <= first)),
        "gpu_busy_ns": column(busy_by_group(frame, start, end, len(keys))),
    }
    ids = np.zeros(len(work), np.int64)
    ids[framed] = frame
    return with_columns(work, frame=column(ids, ~framed)), pa.table(frames)
