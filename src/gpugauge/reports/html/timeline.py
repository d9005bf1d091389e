"""The slices that the page's timeline draws: all of them if they fit, and else blocks of them."""

from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers
from gpugauge.model.tables import STEPS
from gpugauge.query.catalogue import NEVER, times
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.timed_rows import rows_by_start
from gpugauge.query.tracks import Track, Tracks, track_columns
from gpugauge.reports.html.packing import pack_columns
from gpugauge.reports.html.slice_details import DETAIL_COLUMNS, SliceDetails
from gpugauge.timeline.blocks import Blocks, Pile

# A million slices take about 10 MB of the page. Merged ones are for an overview, so fewer will do.
_MOST_SLICES = 1_200_000
_MOST_BLOCKS = 100_000
# Waits are at most a third of the bytes.
_SAVED_WITHOUT_WAITS = 1.5
# What lies deeper shares the last lane.
_MOST_LANES = 64
# Numbers that differ from slice to slice, as the page calls them and as each table does.
_NUMBERS = ("wait", "frame", "bytes", "gpu")
_NUMBER_COLUMNS = {
    "frames": {"frame": "id", "gpu": "gpu_busy_ns"},
    "work": {"wait": "submit_ns", "frame": "frame", "bytes": "bytes"},
    "scopes": {},
}


class Timeline:
    def __init__(self, members: list[Member], window: Selection) -> None:
        self._tracks, self._looks = Tracks(), SliceDetails()
        self._piles = {table: Pile(_MOST_SLICES, _MOST_BLOCKS) for table in _NUMBER_COLUMNS}
        self._window = window
        self._with_waits = True
        self._unpacked: tuple[dict[str, object], dict[str, Ints]] | None = None
        self._member_of_track: list[int] = []
        for number, member in enumerate(members):
            for table in self._piles:
                self._add(member, table)
            self._member_of_track += [number] * (len(self._tracks.all) - len(self._member_of_track))
        if "work" in self.merged():
            for pile in filter(len, self._piles.values()):
                pile.shrink_to(_MOST_BLOCKS)

    def __len__(self) -> int:
        return sum(map(len, self._piles.values()))

    def merged(self) -> dict[str, int]:
        """For each table in which slices were merged, the length from which all are still whole."""
        return {table: pile.cell_ns for table, pile in self._piles.items() if pile.cell_ns is not None}

    def shrink(self, times_too_large: float) -> bool:
        """Give up some detail: first how long work waited, and last its slices. False if none is left."""
        if self._with_waits and times_too_large < _SAVED_WITHOUT_WAITS:
            self._with_waits = False
            return True
        self._unpacked = None
        weight = {table: len(pile) * (1 if table == "work" else 8) for table, pile in self._piles.items()}
        piles = [self._piles[table] for table in sorted(weight, key=lambda t: -weight[t]) if weight[table]]
        return any(pile.shrink_to(min(len(pile) // 2, _MOST_BLOCKS)) for pile in piles)

    def packed(self) -> str:
        header, columns = self._unpacked = self._unpacked or self._header_and_columns()
        if not self._with_waits:
            columns["wait"] = np.full_like(columns["wait"], NEVER)
        return pack_columns(header, columns)

    def _header_and_columns(self) -> tuple[dict[str, object], dict[str, Ints]]:
        contents = [pile.contents() for pile in self._piles.values() if len(pile)]
        blocks = Blocks(*map(np.concatenate, zip(*(blocks for blocks, _ in contents), strict=True)))
        look, *numbers = np.concatenate([tags for _, tags in contents]).T
        look, texts, codes = self._looks.compacted(look)
        origin_ns, is_block = int(blocks.start.min()), blocks.slices > 1
        columns = {
            "gap": blocks.start - np.r_[origin_ns, blocks.end[:-1]],
            "length": blocks.end - blocks.start,
            "slices": np.where(is_block, blocks.slices, NEVER),
            "busy": np.where(is_block, blocks.busy, NEVER),
            "look": look,
            **{name: np.where(is_block, NEVER, own) for name, own in zip(_NUMBERS, numbers, strict=True)},
            **{f"look.{field}": column for field, column in codes.items()},
        }
        header = {
            "origin": origin_ns,
            "from": max(self._window.from_ns, origin_ns),
            "to": min(self._window.to_ns, int(blocks.end.max())),
            "tracks": self._listed_tracks(blocks.lane),
            "texts": texts,
        }
        return header, columns

    def _add(self, member: Member, table: str) -> None:
        columns = [*track_columns(table), *DETAIL_COLUMNS[table], *_NUMBER_COLUMNS[table].values()]
        for rows in rows_by_start(member, table, columns, self._window):
            start, end = integers(rows["start"]), integers(rows["end"])
            track = self._tracks.of_rows(member, table, rows)
            lane = track * _MOST_LANES + np.minimum(self._tracks.lanes(track, start, end), _MOST_LANES - 1)
            self._piles[table].add(lane, start, end, partial(self._tags, member, table, rows))

    def _tags(self, member: Member, table: str, batch: pa.Table, kept: Ints) -> Ints:
        """For each kept row, its look and then its numbers."""
        rows, order = (batch, kept) if len(kept) == len(batch) else (batch.take(kept), slice(None))
        tags = np.full((len(rows), 1 + len(_NUMBERS)), NEVER)
        tags[:, 0] = self._looks.of_rows(member, table, rows)
        for name, column in _NUMBER_COLUMNS[table].items():
            values = integers(rows[column], NEVER)
            if name == "wait":
                values = np.where(
                    values == NEVER, NEVER, integers(rows["start"]) - times(member, rows[column])
                )
            tags[:, 1 + _NUMBERS.index(name)] = values
        return tags[order]

    def _listed_tracks(self, lane: Ints) -> list[dict[str, object]]:
        """Source by source: frames, queues, scopes. Each lane is given as the range of its slices."""
        edges = np.r_[0, np.flatnonzero(np.diff(lane)) + 1, len(lane)].tolist()
        lanes: dict[int, list[tuple[int, int]]] = {}
        for first, stop in pairwise(edges):
            lanes.setdefault(int(lane[first]) // _MOST_LANES, []).append((first, stop))

        def place(number: int) -> tuple[object, ...]:
            track = self._tracks.all[number]
            return self._member_of_track[number], list(self._piles).index(track.table), track.order()

        return [{**_heading(self._tracks.all[n]), "lanes": lanes[n]} for n in sorted(lanes, key=place)]


def _heading(track: Track) -> dict[str, str]:
    """The frames of all processes lie together, so there the process names the track."""
    group, name = track.group, track.name
    if track.table == "frames":
        group = "Steps" if track.part == STEPS else "Frames"
        name = track.group if track.part in (None, STEPS) else f"{track.group}, {track.part}"
    return {"group": group, "name": name, "table": track.table}
