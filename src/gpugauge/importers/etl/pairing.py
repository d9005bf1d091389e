"""Pairs the event that starts something with the one that ends it."""

from typing import NamedTuple

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.importers.etl.rows import Events, group_starts, interleave


class Pairs(NamedTuple):
    """Row numbers. `start[i]` goes with `end[i]`."""

    start: Ints
    end: Ints
    waiting: Ints  # starts whose end may yet come
    abandoned: Ints  # starts whose key was taken by a later one
    orphans: Ints  # ends without a start


def pair(starts: Events, ends: Events, *on: str, keys_collide: bool = False) -> Pairs:
    """Pair by key, in time.

    A key that starts twice with no end between has been reused, and the first start's end was lost. If
    `keys_collide`, both are in flight instead, and they end in the order that they started.
    """
    order, group = interleave(starts, ends, on)
    is_start = order < len(starts)
    superseded = np.zeros(len(order), np.bool_)
    if not keys_collide:
        superseded[:-1] = is_start[:-1] & is_start[1:] & (group[:-1] == group[1:])
    abandoned = order[superseded]
    order, group, is_start = order[~superseded], group[~superseded], is_start[~superseded]

    # An end that takes its key's balance of starts to a new low has no start. Each key begins far below
    # the one before, so that one running minimum serves them all.
    first = group_starts(group)
    balance = np.cumsum(np.where(is_start, 1, -1)) - group * 2 * len(order)
    opening = balance - np.where(is_start, 1, -1)
    orphan = ~is_start & (opening == np.minimum.accumulate(opening))

    closing = ~is_start & ~orphan
    started = np.cumsum(is_start)
    rank: Ints = started - (started - is_start)[first][group]
    closed = is_start & (rank <= np.bincount(group[closing], minlength=len(order))[group])
    return Pairs(
        start=order[closed],
        end=order[closing] - len(starts),
        waiting=np.sort(order[is_start & ~closed]),
        abandoned=abandoned,
        orphans=order[orphan] - len(starts),
    )
