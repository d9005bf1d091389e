"""Events as columns of integers, and the joins by key and time that make a timeline of them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Ints, join, take
from gpugauge.columns.arrow import UNKNOWN


class Events:
    """Columns of one length, read as attributes: `events.time`. Indexing selects rows."""

    __slots__ = ("columns",)

    def __init__(self, **columns: Ints) -> None:
        self.columns = columns

    @classmethod
    def empty(cls, *names: str) -> "Events":
        return cls(**dict.fromkeys(names, np.empty(0, np.int64)))

    def __getattr__(self, name: str) -> Ints:
        try:
            return self.columns[name]
        except KeyError:
            raise AttributeError(name) from None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: Ints | Bools | slice) -> "Events":
        return Events(**take(self.columns, index))

    def having(self, **columns: NDArray[Any] | int) -> "Events":
        """A copy with more or other columns. A number fills its column."""
        added = {
            name: np.full(len(self), value) if isinstance(value, int) else np.asarray(value, np.int64)
            for name, value in columns.items()
        }
        return Events(**self.columns | added)

    def only(self, *names: str) -> "Events":
        return Events(**{name: self.columns[name] for name in names})

    def in_time_order(self) -> "Events":
        return self[np.argsort(self.time, kind="stable")]


def concatenate(parts: Sequence[Events]) -> Events:
    """The rows of all parts, with the columns of the first."""
    return Events(**join([part.columns for part in parts]))


def pick(values: Ints, index: Ints, otherwise: Ints | int = UNKNOWN) -> Ints:
    """`values[index]`, or `otherwise` where the index is -1."""
    return np.where(index >= 0, values[index] if len(values) else 0, otherwise)


def first_known(values: Ints, otherwise: Ints | int) -> Ints:
    return np.where(values == UNKNOWN, otherwise, values)


def _group_starts(*sorted_keys: Ints) -> Bools:
    """Which rows differ from the one before in any key."""
    starts = np.zeros(len(sorted_keys[0]), np.bool_)
    starts[:1] = True
    for key in sorted_keys:
        starts[1:] |= key[1:] != key[:-1]
    return starts


def distinct(*keys: Ints) -> tuple[Ints, Ints]:
    """The last row of each distinct combination of keys, and for each row the number of its combination."""
    order = np.lexsort(keys[::-1])
    starts = _group_starts(*(key[order] for key in keys))
    codes = np.empty(len(order), np.int64)
    codes[order] = np.cumsum(starts) - 1
    return order[np.roll(starts, -1)], codes


def previous_in_group(group: Ints) -> Ints:
    """For each row, the one before it in the same group, or -1."""
    order = np.argsort(group, kind="stable")
    previous = np.empty_like(order)
    previous[order] = np.where(_group_starts(group[order]), -1, np.roll(order, 1))
    return previous


def _interleave(first: Events, second: Events, on: Sequence[str]) -> tuple[Ints, Ints]:
    """The order of `first` then `second` by keys and time, and the number of each row's key in that order.

    At equal times, rows of `first` come first.
    """
    keys = [np.concatenate([first.columns[name], second.columns[name]]) for name in on]
    order = np.lexsort([np.concatenate([first.time, second.time]), *keys[::-1]])
    return order, np.cumsum(_group_starts(*(key[order] for key in keys))) - 1


def around(rows: Events, others: Events, *on: str) -> tuple[Ints, Ints]:
    """For each row, the last of `others` with its keys up to its time, and the first after it; or -1."""
    before, after = np.full((2, len(rows)), -1)
    if len(rows) and len(others):
        order, group = _interleave(others, rows, on)
        is_other = order < len(others)
        other_at, row_at = np.flatnonzero(is_other), np.flatnonzero(~is_other)
        # Group -1, at the end, catches the rows that have nothing on one side.
        other, other_group = np.append(order[other_at], -1), np.append(group[other_at], -1)
        passed = row_at - np.arange(len(rows))
        for found, nearest in ((before, passed - 1), (after, passed)):
            same = other_group[nearest] == group[row_at]
            found[order[row_at] - len(others)] = np.where(same, other[nearest], -1)
    return before, after


def latest(rows: Events, others: Events, *on: str) -> Ints:
    """For each row, the last of `others` with its keys at or before its time, or -1."""
    return around(rows, others, *on)[0]


def earliest(rows: Events, others: Events, *on: str) -> Ints:
    """For each row, the first of `others` with its keys at or after its time, or -1."""
    return around(rows.having(time=rows.time - 1), others, *on)[1]


def nearest(rows: Events, others: Events, *on: str) -> Ints:
    """As `latest`, but the next one serves where there is none before."""
    before, after = around(rows, others, *on)
    return np.where(before >= 0, before, after)


class Pairs(NamedTuple):
    """Row numbers. `start[i]` goes with `end[i]`."""

    start: Ints
    end: Ints
    waiting: Ints  # starts whose end may yet come
    abandoned: Ints  # starts whose key was taken by a later one
    orphans: Ints  # ends without a start


def pair(starts: Events, ends: Events, *on: str, keys_collide: bool = False) -> Pairs:
    """Pairs each start with its end: the next one in time that agrees in the columns `on`.

    If a key starts twice with no end between, the first start's end is taken as lost. With `keys_collide`,
    both are taken to be in flight, and to end in the order that they started.
    """
    order, group = _interleave(starts, ends, on)
    is_start = order < len(starts)
    superseded = np.zeros(len(order), np.bool_)
    if not keys_collide:
        superseded[:-1] = is_start[:-1] & is_start[1:] & (group[:-1] == group[1:])
    abandoned = order[superseded]
    order, group, is_start = order[~superseded], group[~superseded], is_start[~superseded]

    # An end that takes its key's balance of starts to a new low has no start. Each key begins far below
    # the one before, so that one running minimum serves them all.
    first = _group_starts(group)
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
