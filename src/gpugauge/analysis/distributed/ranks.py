"""The table of ranks, those that are missing, and the straggler."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpugauge.analysis.distributed.matching import Lateness
from gpugauge.analysis.results import DeviceSummary, ProcessSummary, RankSummary
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Floats, Ints, Rows, take
from gpugauge.columns.codes import map_rows
from gpugauge.model.source import Source
from gpugauge.query.groups import Member
from gpugauge.query.scan import Bundle, Scan, bundles, has_times, times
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
    hosts = {source.rank: source.host for source in sources if source.rank is not None}
    if len(hosts) < 2:
        return []
    own_devices, own_processes = defaultdict(list), defaultdict(list)
    for device in devices:
        own_devices[device.rank].append(device)
    for process in processes:
        own_processes[process.rank].append(process)
    return [
        _rank(rank, host, own_devices[rank], own_processes[rank], lateness)
        for rank, host in sorted(hosts.items())
    ]


def _rank(
    rank: int,
    host: str | None,
    devices: list[DeviceSummary],
    processes: list[ProcessSummary],
    lateness: Lateness,
) -> RankSummary:
    """`devices` are those that the rank has to itself."""
    compared = rank in lateness.compared
    busy = [d.busy_ns for d in devices] or [p.busy_ns for p in processes if p.busy_ns is not None]
    return RankSummary(
        rank=rank,
        host=host,
        work_count=sum(process.work_count for process in processes),
        span_ns=max((device.span_ns for device in devices), default=None),
        busy_ns=sum(busy) if busy else None,
        comm_ns=sum(device.comm_ns for device in devices) if devices else None,
        overlap_ns=sum(device.overlap_ns for device in devices) if devices else None,
        arrived_last=lateness.arrived_last[rank] if compared else None,
        kept_waiting_ns=lateness.kept_waiting_ns[rank] if compared else None,
    )


def missing_ranks(sources: Sequence[Source]) -> list[int]:
    """Those below the world size or, among several ranks, below the highest."""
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
        work = read_columns(bundle.parts, "work", ["name", "kind", "start_ns", "end_ns"])
        rows = {"start": times(member, work["start_ns"]), "end": times(member, work["end_ns"])}
        return take(rows, has_times(rows) & (map_rows(computes, work["name"], work["kind"]) == 1))

    parts = bundles([member], "work")
    busy_ns = np.zeros(len(edges) - 1, np.int64)
    for chunk in Scan(parts, load).chunks(int(edges[-1])):
        busy_ns += np.diff(IntervalSet(*chunk.times()).until(edges))
    traced = (edges[1:] > parts[0].first_ns) & (edges[:-1] < max(part.last_ns for part in parts))
    return np.where(traced, busy_ns / np.diff(edges), np.nan)
