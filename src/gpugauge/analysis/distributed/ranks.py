"""The table of ranks, those that are missing, and how much of its time each rank computes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpugauge.analysis.distributed.matching import Lateness
from gpugauge.analysis.results import DeviceSummary, ProcessSummary, RankSummary
from gpugauge.columns.arrays import Floats, Ints, Rows, take
from gpugauge.columns.codes import map_rows
from gpugauge.model.source import Source
from gpugauge.query.groups import Member
from gpugauge.query.scan import TIMES, Bundle, Scan, bundles, has_times, intervals
from gpugauge.query.selection import Selection
from gpugauge.timeline.intervals import IntervalSet

# A damaged world size must not become a list that fills the memory. The largest jobs have a fifth of this.
_MOST_RANKS = 1 << 20


def rank_table(
    sources: Sequence[Source],
    devices: Sequence[DeviceSummary],
    processes: Sequence[ProcessSummary],
    lateness: Lateness,
) -> list[RankSummary]:
    """Empty unless there are several ranks. A rank's device figures are of those that it has to itself."""
    hosts = {source.rank: source.host for source in sources if source.rank is not None}
    devices_of, processes_of, table = defaultdict(list), defaultdict(list), []
    for device in devices:
        devices_of[device.rank].append(device)
    for process in processes:
        processes_of[process.rank].append(process)
    for rank, host in sorted(hosts.items()) if len(hosts) > 1 else ():
        own, compared = devices_of[rank], rank in lateness.compared
        busy = [d.busy_ns for d in own] or [p.busy_ns for p in processes_of[rank] if p.busy_ns is not None]
        row = RankSummary(
            rank=rank,
            host=host,
            work_count=sum(process.work_count for process in processes_of[rank]),
            span_ns=max((device.span_ns for device in own), default=None),
            busy_ns=sum(busy) if busy else None,
            comm_ns=sum(device.comm_ns for device in own) if own else None,
            overlap_ns=sum(device.overlap_ns for device in own) if own else None,
            arrived_last=lateness.arrived_last[rank] if compared else None,
            kept_waiting_ns=lateness.kept_waiting_ns[rank] if compared else None,
        )
        table.append(row)
    return table


def missing_ranks(sources: Sequence[Source]) -> list[int]:
    """The ranks that no source has, up to the world size or, among several, the highest rank."""
    present = {source.rank for source in sources if source.rank is not None}
    if not present:
        return []
    world_size = max(source.world_size or 0 for source in sources)
    if len(present) > 1:
        world_size = max(world_size, max(present) + 1)
    return [rank for rank in range(min(world_size, _MOST_RANKS)) if rank not in present]


@dataclass(frozen=True)
class RankActivity:
    ranks: list[int]
    edges_ns: Ints
    computing: Floats  # for each rank and cell, the share of the time; NaN where the rank was not traced


def rank_activity(
    members: list[Member], selection: Selection, first_ns: int, last_ns: int, cells: int
) -> RankActivity:
    """How much each rank computes in each of `cells` equal stretches of this time."""
    edges = np.unique(np.linspace(0, last_ns - first_ns, cells + 1).astype(np.int64)) + first_ns

    @functools.cache
    def computes(name: str | None, kind: str | None) -> bool:
        return kind not in ("copy", "memset") and not selection.is_communication(name)

    shares: dict[int, Floats] = {}
    for member in members:
        if (rank := member.source.rank) is not None and member.parts["work"]:
            # A rank's several sources may not share a clock, so the busiest stands for it.
            shares[rank] = np.fmax(_computing(member, edges, computes), shares.get(rank, np.nan))
    ranks = sorted(shares)
    return RankActivity(ranks, edges, np.array([shares[rank] for rank in ranks]))


def _computing(member: Member, edges: Ints, computes: Callable[..., bool]) -> Floats:
    def load(bundle: Bundle) -> Rows:
        rows = intervals(member, work := bundle.read(*TIMES, "name", "kind"))
        return take(rows, has_times(rows) & (map_rows(computes, work["name"], work["kind"]) == 1))

    parts = bundles([member], "work")
    busy_ns = np.zeros(len(edges) - 1, np.int64)
    for chunk in Scan(parts, load).chunks(int(edges[-1])):
        busy_ns += np.diff(IntervalSet(*chunk.times()).until(edges))
    traced = (edges[1:] > parts[0].first_ns) & (edges[:-1] < max(part.last_ns for part in parts))
    return np.where(traced, busy_ns / np.diff(edges), np.nan)
