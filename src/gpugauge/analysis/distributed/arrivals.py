"""Each collective on all its ranks, and how long each rank waited for the last."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.distributed.collectives import COLLECTIVE_COLUMNS, Collectives, encode_collectives
from gpugauge.columns.arrays import Rows, join, take
from gpugauge.columns.arrow import column, integers
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.timed_rows import rows_by_start


class Arrival(NamedTuple):
    """One rank's kernel of a collective. Its times are on that rank's own axis."""

    rank: int
    start_ns: int
    end_ns: int
    waited_ns: int  # by how much it took longer than the last rank's


@dataclass(frozen=True)
class Collective:
    name: str | None
    last_rank: int
    waited_ns: int  # by the other ranks, on average
    arrivals: list[Arrival]


def matched_collectives(
    members: list[Member], selection: Selection, most_arrivals: int
) -> tuple[list[Collective], int]:
    """The collectives with the longest waits, as many as `most_arrivals` allows, and the number of all."""
    names: Numbering[str | None] = Numbering()
    by_rank: defaultdict[int, list[Rows]] = defaultdict(list)
    for member in members:
        if (rank := member.source.rank) is not None:
            by_rank[rank] += _communication(member, selection, names)
    collectives, found = Collectives(), []
    for rank, pieces in by_rank.items():
        if pieces:
            rows = join(pieces)
            own = {name: rows[name] for name in ("start", "duration", "full_name")}
            found.append(own | {"key": collectives.add(rank, rows), "rank": np.full_like(own["start"], rank)})
    if (matched_by := collectives.lateness().matched_by) is None:
        return [], 0
    rows = join(found)
    rows = take(rows, rows["key"] >= 0 if matched_by == "sequence" else rows["key"] < -1)
    keys, code = np.unique(rows["key"], return_inverse=True)
    ranks, shortest = np.bincount(code), np.full(len(keys), np.iinfo(np.int64).max)
    np.minimum.at(shortest, code, rows["duration"])
    waits = np.bincount(code, rows["duration"] - shortest[code]) / np.maximum(ranks - 1, 1)
    shared = np.flatnonzero(ranks > 1)
    chosen = shared[np.argsort(-waits[shared], kind="stable")]
    wanted = np.isin(code, chosen[np.cumsum(ranks[chosen]) <= most_arrivals])
    rows = take(rows, wanted)
    made = [_collective(take(rows, own), names.keys) for _, own in rows_of_each(code[wanted])]
    return sorted(filter(None, made), key=lambda one: -one.waited_ns), len(shared)


def _communication(member: Member, selection: Selection, names: Numbering[str | None]) -> list[Rows]:
    def communicates(name: str | None, kind: str | None) -> bool:
        return kind in (None, "kernel", "graph") and selection.is_communication(name)

    pieces = []
    for work in rows_by_start(member, "work", [*COLLECTIVE_COLUMNS, "kind"], selection):
        if len(kernels := work.filter(column(map_rows(communicates, work["name"], work["kind"]) == 1))):
            start, end = integers(kernels["start"]), integers(kernels["end"])
            own: Rows = {"start": start, "full_name": map_rows(names.number, kernels["name"])}
            pieces.append(encode_collectives(member, kernels, start, end) | own)
    return pieces


def _collective(rows: Rows, names: list[str | None]) -> Collective | None:
    """A collective in several kernels counts as one, as it does in the summary."""
    ranks, of_rank = np.unique(rows["rank"], return_inverse=True)
    if len(ranks) < 2:
        return None
    took = np.bincount(of_rank, rows["duration"]).astype(np.int64)
    waited = took - took.min()
    columns = rows["rank"], rows["start"], rows["start"] + rows["duration"], waited[of_rank]
    return Collective(
        names[rows["full_name"][0]],
        int(ranks[took.argmin()]),
        int(waited.sum()) // (len(ranks) - 1),
        list(map(Arrival, *(values.tolist() for values in columns))),
    )
