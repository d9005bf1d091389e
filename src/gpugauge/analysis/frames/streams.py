"""Reads the frames of each swap chain, and the steps of each process."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.capture.parts import read_part
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import Numbering, Totals, map_rows, rows_of_each
from gpugauge.model.tables import SCHEMAS, STEPS
from gpugauge.query.catalogue import NEVER, Catalogue, has_times, intervals
from gpugauge.query.groups import Group, Member
from gpugauge.query.sweep import CHUNK_ROWS, Chunk, Rows, by_start, take
from gpugauge.timeline.intervals import unions

_FEWEST_STEPS = 3
# Columns of a stream, in which -1 is unknown. All frames are held at once, so none is wider than it must be.
_FIGURES = {
    "id": ("id", np.int64),
    "gpu": ("gpu_busy_ns", np.int64),
    "cpu": ("cpu_busy_ns", np.float32),
    "wait": ("cpu_wait_ns", np.float32),
    "sync_interval": ("sync_interval", np.int8),
    "dropped": ("dropped", np.int8),
}
_COLUMNS = ("pid", "stream", "start_ns", "end_ns", *(column for column, _ in _FIGURES.values()))


@dataclass(frozen=True)
class Stream:
    process: int
    name: str | None
    rows: Rows  # the frames that have times, by start; "chosen" marks those in the user's window
    count: int  # in the user's window, with or without times
    dropped: int | None

    def delivered(self) -> Rows:
        """Steps from the end of one's GPU work to the next's, without the first, which warms up.

        The host runs ahead and then waits, so on its own clock a steady loop can look fast or uneven.
        Frames stay as they are.
        """
        if self.name != STEPS:
            return self.rows
        end = np.maximum.accumulate(np.maximum(self.rows["end"], self.rows.get("done", self.rows["end"])))
        start = np.maximum(self.rows["start"][1:], end[:-1])
        return take(self.rows, slice(1, None)) | {"start": start, "end": end[1:]}


class Frames:
    def __init__(self, group: Group, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._has_work = any(member.parts["work"] for member in group)
        self._streams: Numbering[tuple[int, str | None]] = Numbering()
        # Buffers grow in place, where joining arrays would need twice the memory.
        self._columns: defaultdict[int, defaultdict[str, bytearray]] = defaultdict(
            lambda: defaultdict(bytearray)
        )
        self._types: dict[str, np.dtype[Any]] = {}
        self._counts: Counter[int] = Counter()
        self._dropped: dict[int, int] = {}
        # Frames are numbered through the whole group. For each source: its ids, sorted, and their numbers.
        self._numbers: dict[str, tuple[Ints, Ints]] = {}
        self._read = 0
        self._busy_ns, self._done_ns = Totals(), Totals(np.maximum, NEVER)
        for member in group:
            self._load(member)

    def numbers(self, member: Member, frame_ids: Ints) -> Ints:
        """-1 for an id that no frame has."""
        if member.source.id not in self._numbers:
            return np.full(len(frame_ids), -1)
        ids, numbers = self._numbers[member.source.id]
        at = np.searchsorted(ids[:-1], frame_ids)
        return np.where((ids[at] == frame_ids) & (frame_ids >= 0), numbers[at], -1)

    def end_of_first_step_ns(self) -> int | None:
        """None unless enough steps follow to judge the program by."""
        steps = [columns for code, columns in self._columns.items() if self._streams.keys[code][1] == STEPS]
        ends = [np.frombuffer(columns["end"], np.int64) for columns in steps]
        return min((int(end.min()) for end in ends if len(end) >= _FEWEST_STEPS), default=None)

    def add_work(self, chunk: Chunk) -> None:
        if (framed := chunk.rows["frame"] >= 0).any():
            chunk = chunk.where(framed)
            frame, first = chunk.rows["frame"], int(chunk.rows["frame"].min())
            self._busy_ns.add(unions(frame - first, *chunk.times()), first)
            self._done_ns.add_rows(frame, chunk.rows["end"])

    def streams(self) -> list[Stream]:
        """For when all work has been added."""
        return [self._stream(code) for code in sorted(self._columns)]

    def _stream(self, code: int) -> Stream:
        rows = {name: np.frombuffer(data, self._types[name]) for name, data in self._columns[code].items()}
        if self._has_work:
            number = rows.pop("number")
            rows["done"] = self._done_ns.array(self._read)[number]
            if (rows["gpu"] < 0).all() and (rows["done"] != NEVER).any():
                rows["gpu"] = self._busy_ns.array(self._read)[number]
        return Stream(*self._streams.keys[code], by_start(rows), self._counts[code], self._dropped.get(code))

    def _load(self, member: Member) -> None:
        schema = pa.schema([SCHEMAS["frames"].field(name) for name in _COLUMNS])
        first, ids, waiting, waiting_rows = self._read, [], [], 0
        for part in member.parts["frames"]:
            waiting.append(read_part(part, schema))
            waiting_rows += len(waiting[-1])
            if waiting_rows >= CHUNK_ROWS or part is member.parts["frames"][-1]:
                frames, waiting, waiting_rows = pa.concat_tables(waiting), [], 0
                self._add(member, frames)
                ids += [integers(frames["id"])] if self._has_work and len(frames) else []
        if ids:
            order = np.argsort(all_ids := np.concatenate(ids), kind="stable")
            self._numbers[member.source.id] = all_ids[order], order + first

    def _add(self, member: Member, frames: pa.Table) -> None:
        rows = intervals(member, frames)
        for name, (column, kind) in _FIGURES.items():
            rows[name] = integers(frames[column]).astype(kind)
        if self._has_work:
            rows["number"] = np.arange(len(frames)) + self._read
        self._read += len(frames)
        # A frame is chosen if it lies wholly inside the window, as far as its times are known.
        selection = self._catalogue.selection
        start = np.where(rows["start"] == NEVER, rows["end"], rows["start"])
        rows["chosen"] = (start >= selection.from_ns) & (np.maximum(start, rows["end"]) <= selection.to_ns)
        for code, own in rows_of_each(
            map_rows(partial(self._stream_code, member), frames["pid"], frames["stream"])
        ):
            stream = take(rows, own).copy()
            dropped = stream.pop("dropped")[stream["chosen"]]
            self._counts[code] += len(dropped)
            if (dropped >= 0).any():
                self._dropped[code] = self._dropped.get(code, 0) + int(np.count_nonzero(dropped == 1))
            for name, values in take(stream, has_times(stream)).items():
                self._columns[code][name] += values.tobytes()
                self._types[name] = values.dtype

    def _stream_code(self, member: Member, pid: int | None, name: str | None) -> int:
        return self._streams.number((self._catalogue.process(member, pid), name))
