"""The frames of each swap chain and the steps of each process, whether they were marked or found."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.analysis.frames.detection import Cut, cut_steps
from gpugauge.analysis.frames.loops import Loop
from gpugauge.analysis.frames.steps import Steps, steps_of
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Ints, Rows, by_start, take
from gpugauge.columns.arrow import integers
from gpugauge.columns.codes import Numbering, Totals, map_rows, rows_of_each
from gpugauge.model.names import name_pattern
from gpugauge.model.source import GRAPHICS_APIS
from gpugauge.model.tables import STEPS
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.groups import Group, Member
from gpugauge.query.scan import NEVER, TIMES, Bundle, Scan, bundles, has_times, intervals, times
from gpugauge.timeline.intervals import unions

# Columns of a stream, in which -1 is unknown. All frames are held at once, so none is wider than it must be.
_FIGURES = {
    "id": ("id", np.int64),
    "gpu": ("gpu_busy_ns", np.int64),
    "cpu": ("cpu_busy_ns", np.float32),
    "wait": ("cpu_wait_ns", np.float32),
    "sync_interval": ("sync_interval", np.int8),
    "dropped": ("dropped", np.int8),
    "slowed": ("slowed", np.int8),
}
_COLUMNS = (
    "pid",
    "stream",
    "start_ns",
    "end_ns",
    "display_ns",
    "generated",
    *(column for column, _ in _FIGURES.values()),
)


@dataclass(frozen=True)
class Stream:
    process: int
    name: str | None
    rows: Rows  # the frames that have times, by start; "chosen" marks those in the user's window
    count: int  # in the user's window, with or without times
    dropped: int | None
    steps: Steps | None = None  # None for a swap chain
    displayed_ns: Ints | None = None  # when each frame in the window reached the screen, generated ones too
    of_graphics: bool = False  # its steps were marked by gg.frame() on a graphics device

    @property
    def title(self) -> str | None:
        """Its name in a summary, where a graphics program's steps are called frames."""
        return "frames" if self.of_graphics else self.name

    def paced(self) -> Rows:
        """The frames to judge the pace by: all of a swap chain's, and steady steps on the GPU's timeline."""
        if (steps := self.steps) is None:
            return self.rows
        return take(self.rows | {"start": steps.start_ns, "end": steps.end_ns}, steps.steady)


class Frames:
    """A group's frames and steps. Making it takes a pass over the work.

    Marks win over repetition, and the selection's `frame_on` over both. `like` is the loop of another trace,
    for steps that are to be compared with its steps.
    """

    def __init__(self, group: Group, catalogue: Catalogue, like: Loop | None = None) -> None:
        self._catalogue = catalogue
        self._streams: list[Stream] = []
        self.notes: list[str] = []  # for the user
        marked = [member for member in group if not self._cut(member, like)]
        self._streams += _Marks(marked, catalogue).streams()
        self.steps = [stream.steps for stream in self._streams if stream.steps]

    def streams(self) -> list[Stream]:
        return self._streams

    def _cut(self, member: Member, like: Loop | None) -> bool:
        """Cut a source's work into steps, unless its marks are to be used. Gives whether it did."""
        asked = self._catalogue.selection.frame_on
        marked, marked_by = bool(member.parts["frames"]) and not asked, member.source.details.get("frame_on")
        pattern = marked_by if marked and isinstance(marked_by, str) else asked
        if not member.parts["work"] or (marked and not pattern):
            return False
        cuts = cut_steps(member, self._catalogue, name_pattern(pattern) if pattern else None, like)
        # Marks that a pattern made while recording stand, unless it fired several times in a step.
        if marked and not any(cut.note for cut in cuts.values()):
            return False
        for process, cut in cuts.items():
            self._streams.append(self._stream_of(member, process, cut))
            self.notes += filter(None, [cut.note])
        return True

    def _stream_of(self, member: Member, process: int, cut: Cut) -> Stream:
        count, selection = len(cut.rows["end"]), self._catalogue.selection
        unknown = {name: np.broadcast_to(np.array(-1, kind), count) for name, (_, kind) in _FIGURES.items()}
        chosen = (cut.rows["start"] >= selection.from_ns) & (cut.rows["end"] <= selection.to_ns)
        rows = unknown | cut.rows | {"id": np.arange(count), "chosen": chosen}
        steps = steps_of(process, rows, "found" if cut.loop else "pattern", [member], cut.loop)
        return Stream(process, STEPS, rows, int(np.count_nonzero(chosen)), None, steps)


class _Marks:
    """Reads the `frames` table, and adds what the work that names each frame says about it."""

    def __init__(self, members: Sequence[Member], catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._with_work = [member for member in members if member.parts["work"]]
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
        framed = [member for member in self._with_work if member.source.id in self._numbers]
        for chunk in Scan(bundles(framed, "work"), self._load_work).chunks():
            if len(frame := chunk.rows["frame"]):
                first = int(frame.min())
                self._busy_ns.add(unions(frame - first, *chunk.times()), first)
                self._work.add(np.bincount(frame[chunk.fresh] - first), first)
                self._done_ns.add_rows(frame, chunk.rows["end"])
        return [self._stream(code) for code in sorted(self._columns)]

    def _load_work(self, bundle: Bundle) -> Rows:
        work = read_columns(bundle.parts, "work", ["frame", *TIMES])
        rows, wanted = intervals(bundle.member, work), integers(work["frame"])
        ids, numbers = self._numbers[bundle.member.source.id]
        at = np.searchsorted(ids[:-1], wanted)
        rows["frame"] = numbers[at]
        return take(rows, has_times(rows) & (ids[at] == wanted) & (wanted >= 0))

    def _stream(self, code: int) -> Stream:
        rows = {name: np.frombuffer(data, self._types[name]) for name, data in self._columns[code].items()}
        if self._with_work:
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
            frames = read_columns(bundle.parts, "frames", _COLUMNS)
            self._add(member, frames)
            ids += [integers(frames["id"])] if self._with_work and len(frames) else []
        if ids:
            order = np.argsort(all_ids := np.concatenate(ids), kind="stable")
            self._numbers[member.source.id] = all_ids[order], order + first

    def _add(self, member: Member, frames: pa.Table) -> None:
        rows = intervals(member, frames)
        for name, (column, kind) in _FIGURES.items():
            rows[name] = integers(frames[column]).astype(kind)
        if self._with_work:
            rows["number"] = np.arange(len(frames)) + self._read
        self._read += len(frames)
        # A frame is chosen if it lies wholly inside the window, as far as its times are known.
        selection = self._catalogue.selection
        start = np.where(rows["start"] == NEVER, rows["end"], rows["start"])
        rows["chosen"] = (start >= selection.from_ns) & (np.maximum(start, rows["end"]) <= selection.to_ns)
        rows["chosen"] &= integers(frames["generated"]) < 1
        display = times(member, frames["display_ns"])
        shown = (display != NEVER) & (display >= selection.from_ns) & (display <= selection.to_ns)
        for code, own in rows_of_each(
            map_rows(partial(self._stream_code, member), frames["pid"], frames["stream"])
        ):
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
