"""Picks each rank's collectives out of its work, for comparing with other ranks'.

Those of NCCL are kernels. Gloo runs none: it copies a tensor to pinned memory on a stream of its own, reduces
it over sockets, and copies it back on that stream. There the collective is the time between the two copies.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from gpugauge.analysis.distributed.collectives import (
    COLLECTIVE_COLUMNS,
    encode_collectives,
    encode_host_collectives,
)
from gpugauge.analysis.tallies.steady import Steady
from gpugauge.columns.arrays import Bools, Ints, Rows, take
from gpugauge.columns.arrow import column
from gpugauge.query.catalogue import NEVER, Catalogue, Role, has_times
from gpugauge.query.groups import Member


class CollectivesByRank:
    def __init__(self, catalogue: Catalogue, steady: Steady, several_ranks: bool) -> None:
        self.of_rank: defaultdict[int, list[Rows]] = defaultdict(list)
        self.columns = COLLECTIVE_COLUMNS if several_ranks else ()
        self._catalogue, self._steady, self._several_ranks = catalogue, steady, several_ranks

    def add(self, member: Member, work: pa.Table, rows: Rows) -> Bools:
        """`rows` is `work` encoded. Gives which rows are copies back after a collective on the host."""
        source, after_peers = member.source, np.zeros(len(work), np.bool_)
        kernels = rows["role"] == Role.COMMUNICATION.value
        rank = source.rank if self._several_ranks else None
        if kernels.any():
            if rank is not None and (chosen := kernels & self._compared(member, rows)).any():
                named = work.select(COLLECTIVE_COLUMNS).filter(column(chosen))
                found = encode_collectives(member, named, rows["start"][chosen], rows["end"][chosen])
                self.of_rank[rank].append(found)
        elif rank is not None or (source.world_size or 0) > 1:
            back, start, end = _host_collectives(rows)
            after_peers[back] = True
            if rank is not None and (chosen := self._compared(member, take(rows, back))).any():
                found = encode_host_collectives(member, rows["bytes"][back], start, end)
                self.of_rank[rank].append(take(found, chosen))
        return after_peers

    def _compared(self, member: Member, rows: Rows) -> Bools:
        """Which collectives count towards a straggler. A recording's ranks start up at their own pace."""
        from_ns, to_ns = self._catalogue.selection.from_ns, self._catalogue.selection.to_ns
        if member.source.kind == "recording" and self._steady.steps:
            from_ns = int(self._steady.window.start[0]) + 1
        chosen: Bools = has_times(rows) & self._catalogue.wanted_processes()[rows["process"]]
        chosen &= (rows["end"] >= from_ns) & (rows["end"] <= to_ns)
        return chosen


def _host_collectives(work: Rows) -> tuple[Ints, Ints, Ints]:
    """The row of each copy back, by time, with the start and the end of the collective before it."""
    pinned = (work["role"] == Role.TRANSFER.value) & ~work["pageable"] & (work["bytes"] > 0)
    # A stream that runs kernels is the program's own.
    computes = np.isin(work["queue"], np.unique(work["queue"][work["role"] == Role.COMPUTE.value]))
    copies = np.flatnonzero(pinned & ~computes & has_times(work))
    copies = copies[np.lexsort([work[name][copies] for name in ("start", "queue", "process")])]
    out, back = copies[:-1], copies[1:]
    paired = work["to_host"][out] & ~work["to_host"][back]
    for name in ("process", "queue", "bytes"):
        paired &= work[name][out] == work[name][back]
    out, back = out[paired], back[paired]
    end = np.where(work["submit"][back] == NEVER, work["start"][back], work["submit"][back])
    order = np.argsort(end, kind="stable")
    out, back, end = out[order], back[order], end[order]
    # Two that are under way at once wait for the same rank, and that counts once.
    start = np.maximum(work["end"][out], np.append(NEVER, end[:-1]))
    # A copy back that was queued beforehand, as in offloading, waited for nothing on the host.
    waited = end > work["end"][out]
    return back[waited], start[waited], end[waited]
