"""Pairs each allocation of GPU memory with its free, and gives rows of the `allocations` table."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints, Rows, join, take
from gpugauge.columns.arrow import column, labels, same_label
from gpugauge.model.stacks import stack_column
from gpugauge.model.tables import ALLOCATION_KINDS, Batch
from gpugauge.model.trees import ROOT

USED, RESERVED, FAILED = range(len(ALLOCATION_KINDS))
NONE = -1  # for an address, a size or a time that is not known
# In place of an address: a request that was refused, all that is reserved, and all blocks that we never saw.
REFUSED, _ALL_RESERVED, _UNSEEN = -2, -3, -4


class Event(NamedTuple):
    """Something that an allocator did. `Allocations` takes these fields as columns."""

    time_ns: int
    address: int = NONE  # or REFUSED; NONE if only the totals are news
    size: int = 0  # 0 frees the block at that address
    stack: int = ROOT
    is_earlier: bool = False  # the block was allocated at some unknown time before
    used_bytes: int = NONE  # the allocator's own totals after the event
    reserved_bytes: int = NONE
    free_bytes: int = NONE  # on the device, after a refusal


def event_columns(events: list[Event]) -> Rows:
    return dict(zip(Event._fields, np.array(events, np.int64).reshape(-1, len(Event._fields)).T, strict=True))


def events_at(time_ns: Ints, **columns: Ints | int) -> Rows:
    """The columns of events at these times, with `Event`'s defaults for those that are not given."""
    columns = {"time_ns": time_ns, **Event._field_defaults, **columns}
    return {name: np.full(len(time_ns), values, np.int64) for name, values in columns.items()}


class Allocations:
    """The memory that one allocator of one process holds on one device.

    What is held is kept as the event that began it, with `start_ns`, the start of its current row.
    """

    def __init__(self, allocator: str, device: int | None) -> None:
        self.now_ns = 0
        self._allocator, self._device = allocator, device
        self._held = _begun(event_columns([]))
        self._ended = [self._held | {"end_ns": self._held["start_ns"]}]

    def __len__(self) -> int:
        return len(self._held["address"])

    def add(self, events: Rows) -> None:
        """Take events in their order. Equal times are moved apart by a nanosecond, so rows keep the order."""
        steps = np.arange(len(events["time_ns"]))
        time_ns = np.maximum.accumulate(np.maximum(events["time_ns"] - steps, self.now_ns + 1)) + steps
        events = _begun(events | {"time_ns": time_ns})
        self.now_ns = int(time_ns.max(initial=self.now_ns))
        refused = take(events, events["address"] == REFUSED)
        self._ended.append(refused | {"end_ns": refused["start_ns"]})

        of_blocks = events["address"] >= 0
        change = np.zeros(len(time_ns), np.int64)
        before = int(self._held["size"][self._held["address"] >= 0].sum())
        change[of_blocks] = self._supersede(take(events, of_blocks))
        unseen = np.where(events["used_bytes"] == NONE, NONE, events["used_bytes"] - before - change.cumsum())
        self._follow_total(_ALL_RESERVED, time_ns, events["reserved_bytes"])
        self._follow_total(_UNSEEN, time_ns, np.where(unseen < NONE, 0, unseen))
        if (unseen[-1:] < NONE).any():  # frees were lost, so it is no longer known which blocks are held
            addresses = self._held["address"][self._held["address"] >= 0]
            self._supersede(_begun(events_at(np.full(len(addresses), self.now_ns), address=addresses)))
            self._follow_total(_UNSEEN, time_ns[-1:], events["used_bytes"][-1:])

    def cut(self, time_ns: int) -> None:
        """End a row for all that is still held. It goes on in a further row."""
        self.now_ns = max(time_ns, self.now_ns + 1)
        now_ns = np.full(len(self), self.now_ns)
        self._ended.append(self._held | {"end_ns": now_ns})
        self._held = self._held | {"start_ns": now_ns}

    def take(self, from_ns: int = 0) -> Batch:
        """The rows that have ended since the last call, without what lies before `from_ns`."""
        ended = join(self._ended)
        self._ended, rows = [take(ended, slice(0))], take(ended, ended["end_ns"] >= from_ns)
        address, count = rows["address"], len(rows["address"])
        device = np.full(count, NONE if self._device is None else self._device, np.int32)
        kind = np.select([address == REFUSED, address == _ALL_RESERVED], [FAILED, RESERVED], USED)
        columns = {
            "device": column(device, device == NONE),
            "allocator": same_label(self._allocator, count),
            "kind": labels(kind, ALLOCATION_KINDS),
            "start_ns": column(np.maximum(rows["start_ns"], from_ns)),
            "end_ns": column(rows["end_ns"]),
            "allocated_ns": column(rows["time_ns"], (rows["time_ns"] < from_ns) | (rows["is_earlier"] > 0)),
            "address": column(address, address < 0),
            "bytes": column(rows["size"], rows["size"] == NONE),
            "stack": stack_column(rows["stack"]),
            "free_bytes": column(rows["free_bytes"], rows["free_bytes"] == NONE),
        }
        return Batch("allocations", pa.table(columns))

    def _supersede(self, events: Rows) -> Ints:
        """Each event ends what was held at its address. Gives the bytes that each adds, or takes away."""
        old, rows = len(self), join([self._held, events])
        order = np.argsort(rows["address"], kind="stable")
        pairs = np.flatnonzero(np.diff(rows["address"][order]) == 0)
        successor = np.full(len(order), NONE)
        successor[order[pairs]] = order[pairs + 1]
        holds = rows["size"] > 0
        ended = np.flatnonzero(holds & (successor != NONE))
        self._ended.append(take(rows, ended) | {"end_ns": rows["start_ns"][successor[ended]]})
        self._held, change = take(rows, holds & (successor == NONE)), rows["size"].copy()
        change[successor[ended]] -= rows["size"][ended]
        return change[old:]

    def _follow_total(self, address: int, time_ns: Ints, total: Ints) -> None:
        """A total has a row for each value that it takes, where that is known."""
        time_ns, total = time_ns[total != NONE], total[total != NONE]
        changes = np.diff(total, prepend=self._held["size"][self._held["address"] == address].sum()) != 0
        if changes.any():
            events = events_at(time_ns[changes], address=address, size=total[changes], is_earlier=True)
            self._supersede(_begun(events))


def _begun(events: Rows) -> Rows:
    return events | {"start_ns": events["time_ns"]}
