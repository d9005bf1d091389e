"""Collectives that run on the host, as Gloo's do, found from the copies around them.

Gloo copies a tensor to pinned memory on a stream of its own, reduces it over sockets, and copies it back on
that stream. The time between the two copies is the collective, with the wait for the other ranks.
"""

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.rows import Rows
from gpugauge.query.catalogue import NEVER, Role


def host_collectives(work: Rows) -> tuple[Ints, Ints, Ints]:
    """The row of each copy back, by time, with the start and the end of the collective before it."""
    pinned = (work["role"] == Role.TRANSFER.value) & ~work["pageable"] & (work["bytes"] > 0)
    # A stream that runs kernels is the program's own.
    computes = np.isin(work["queue"], np.unique(work["queue"][work["role"] == Role.COMPUTE.value]))
    copies = np.flatnonzero(pinned & ~computes)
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
