"""The frames of each swap chain and the steps of each process, whether they were marked or found."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.analysis.frames.detection import FoundSteps, find_steps
from gpugauge.analysis.frames.loops import Loop
from gpugauge.analysis.frames.steps import Steps, steps_of
from gpugauge.columns.arrays import Ints, Rows, by_start, take
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import Numbering, Totals, map_rows, rows_of_each
from gpugauge.model.names import name_pattern
from gpugauge.model.source import GRAPHICS_APIS
from gpugauge.model.tables import STEPS
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.groups import Group, Member
from gpugauge.query.scan import FARTHEST_NS, NEVER, TIMES, Bundle, Scan, bundles, has_times, intervals, times
from gpugauge.query.selection import Selection
from gpugauge.timeline.intervals import unions

# Columns of a stream, in which -1 is unknown. All frames are held at once, so none is wider than it must be.
_FIGURES = {
    "id": ("id", np.int64),
    "gpu": ("gpu_busy_ns", np.int64),
    "cpu": ("cpu_busy_ns", np.float32),
    "wait": ("cpu_wait_ns", np.float32),
    "run": ("cpu_run_ns", np.float32),
    "sync_interval": ("sync_interval", np.int8),
    "dropped": ("dropped", np.int8),
    "slowed": ("slowed", np.int8),
}
_COLUMNS = ("pid", "stream", "display_ns", "generated", *(column for column, _ in _FIGURES.values()))


@dataclass(frozen=True)
class Stream:
    """The frames of one swap chain, or the steps of one process."""

    process: int
    name: str | None
    rows: Rows  # the frames that have times, by start; "chosen" marks those in the user's window
    count: int  # in the user's window, with or without times
    dropped: int | None
    steps: Steps | None = None  # None for a swap chain
    displayed_ns: Ints | None = None  # when each frame in the window reached the screen, generated ones too
    of_graphics: bool = False  # its steps were marked by gg.frame() on a graphics device
    note: str | None = None  # for the user, on how a pattern was read

    def steady_rows(self) -> Rows:
        """The frames to judge its speed by: all of a swap chain's, or steady steps on the GPU's timeline."""
        if (steps := self.steps) is None:
            return self.rows
        return take(self.rows | {"start": steps.start_ns, "end": steps.end_ns}, steps.steady)


def read_streams(catalogue: Catalogue, like: Loop | None = None, marks: bool = True) -> list[Stream]:
    """A group's frames and steps, which takes a pass over its work.

    Marks win over repetition, unless `marks` is False, and the selection's `frame_on` wins over both. `like`
    is the loop of another trace, for steps that are to be compared with its steps.
    """
    asked, streams, with_marks = catalogue.selection.frame_on, [], []
    for member in catalogue.group:
        has_work, has_marks = bool(member.parts["work"]), marks and bool(member.parts["frames"])
        marked, marked_by = has_marks and not (asked and has_work), member.source.details.get("frame_on")
        pattern = marked_by if marked and isinstance(marked_by, str) else asked
        found = {}
        if has_work and (pattern or not marked):
            found = find_steps(member, catalogue, name_pattern(pattern) if pattern else None, like)
        # Marks that a pattern made while recording stand, unless it fired several times in a step.
        if marked and not any(steps.note for steps in found.values()):
            with_marks.append(member)
        else:
            streams += [_found_stream(member, *pair, catalogue.selection) for pair in found.items()]
    return streams + _Marks(with_marks, catalogue).streams()


def edges_of(group: Group, streams: Sequence[Stream]) -> list[int]:
    """When each source's work and each stream begins and ends, whatever the user's window."""
    edges = [edge for member in group for edge in member.work_extent_ns or ()]
    for rows in (stream.rows for stream in streams):
        edges += [*rows["start"][:1].tolist(), *rows["end"][-1:].tolist()]
    return [edge for edge in edges if abs(edge) < FARTHEST_NS]


def _found_stream(member: Member, process: int, found: FoundSteps, selection: Selection) -> Stream:
    count = len(found.rows["end"])
    unknown = {name: np.broadcast_to(np.array(-1, kind), count) for name, (_, kind) in _FIGURES.items()}
    chosen = (found.rows["start"] >= selection.from_ns) & (found.rows["end"] <= selection.to_ns)
    rows = unknown | found.rows | {"id": np.arange(count), "chosen": chosen}
    steps = steps_of(process, rows, "found" if found.loop else "pattern", [member], found.loop)
    return Stream(process, STEPS, rows, int(np.count_nonzero(chosen)), None, steps, note=found.note)


class _Marks:
    """Reads the `frames` table, and adds what the work that names each frame says about it."""

    def __init__(self, members: Sequence[Member], catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._has_work = any(member.parts["work"] for member in members)
        self._streams: Numbering[tuple[int, str | None]] = Numbering()
        self._members: defaultdict[int, dict[str, Member]] = defaultdict(dict)  # of each stream
        # Buffers grow in place, where joining arrays would need twice the memory.
        self._columns: defaultdict[int, defaultdict[str, bytearray]] = defaultdict(
            lambda: defaultdict(bytearray)
        )
        self._types: dict[str, np.dtype[Any]] = {}
        self._counts: Counter[int] = Counter()
        self._dropped: dict[int, int] = {}
        self._displayed_ns: defaultdict[int, list[Ints]] = defaultdict(list)
        # Frames are numbered through the whole group. For each source: its ids, sorted, and their numbers.
        self._numbers: dict[str, tuple[Ints, Ints]] = {}
        self._read = 0
        self._busy_ns, self._work, self._done_ns = Totals(), Totals(), Totals(np.maximum, NEVER)
        for member in members:
            self._load(member)

    def streams(self) -> list[Stream]:
        framed = [bundle for bundle in self._catalogue.work if bundle.member.source.id in self._numbers]
        for chunk in Scan(framed, self._load_work).chunks():
            if len(frame := chunk.rows["frame"]):
                first = int(frame.min())
                self._busy_ns.add(unions(frame - first, *chunk.times()), first)
                self._work.add(np.bincount(frame[chunk.fresh] - first), first)
                self._done_ns.add_rows(frame, chunk.rows["end"])
        return [self._stream(code) for code in sorted(self._columns)]

    def _load_work(self, bundle: Bundle) -> Rows:
        work, rows = self._catalogue.read(bundle, "frame")
        (ids, numbers), wanted = self._numbers[bundle.member.source.id], integers(work["frame"])
        at = np.searchsorted(ids[:-1], wanted)
        rows["frame"] = numbers[at]
        return take(rows, has_times(rows) & (ids[at] == wanted) & (wanted >= 0))

    def _stream(self, code: int) -> Stream:
        rows = {name: np.frombuffer(data, self._types[name]) for name, data in self._columns[code].items()}
        if self._has_work:
            number = rows.pop("number")
            rows["done"] = self._done_ns.array(self._read)[number]
            if (rows["done"] != NEVER).any():
                rows["work"] = self._work.array(self._read)[number]
                if (rows["gpu"] < 0).all():
                    rows["gpu"] = self._busy_ns.array(self._read)[number]
        (process, name), rows = self._streams.keys[code], by_start(rows)
        members = list(self._members[code].values())
        has_steps = name == STEPS and len(rows["end"])
        steps = steps_of(process, rows, "marked", members, None) if has_steps else None
        of_graphics = name == STEPS and all(member.source.api in GRAPHICS_APIS for member in members)
        displayed_ns = np.sort(np.concatenate(self._displayed_ns[code]))
        return Stream(
            process, name, rows, self._counts[code], self._dropped.get(code), steps, displayed_ns, of_graphics
        )

    def _load(self, member: Member) -> None:
        first, ids = self._read, []
        for bundle in bundles([member], "frames"):
            frames = bundle.read(*TIMES, *_COLUMNS)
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
        rows["chosen"] &= integers(frames["generated"]) < 1
        display = times(member, frames["display_ns"])
        shown = (display != NEVER) & (display >= selection.from_ns) & (display <= selection.to_ns)
        codes = map_rows(partial(self._stream_code, member), frames["pid"], frames["stream"])
        for code, own in rows_of_each(codes):
            stream = take(rows, own).copy()
            dropped = stream.pop("dropped")[stream["chosen"]]
            self._counts[code] += len(dropped)
            self._displayed_ns[code].append(display[own][shown[own]])
            self._members[code][member.source.id] = member
            if (dropped >= 0).any():
                self._dropped[code] = self._dropped.get(code, 0) + int(np.count_nonzero(dropped == 1))
            for name, values in take(stream, has_times(stream)).items():
                self._columns[code][name] += values.tobytes()
                self._types[name] = values.dtype

    def _stream_code(self, member: Member, pid: int | None, name: str | None) -> int:
        return self._streams.number((self._catalogue.process(member, pid), name))
