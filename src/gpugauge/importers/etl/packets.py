"""From the scheduler's events to the time that each packet ran, a slice of time at once.

A program's submission is a queue packet. The scheduler hands it to an engine as a DMA packet, again after
each preemption; under hardware scheduling it goes to a hardware queue instead.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.engines import Engines
from gpugauge.importers.etl.events import QUEUE_WAIT, QUEUE_WORK, failed
from gpugauge.importers.etl.rows import (
    Events,
    concatenate,
    distinct,
    first_known,
    latest,
    nearest,
    pair,
    pick,
)
from gpugauge.importers.etl.scan import Scan
from gpugauge.timeline.intervals import running_starts

# How many packets are remembered from one slice to the next. Far fewer are ever in flight.
CARRIED_ROWS = 1 << 15

_PREEMPTED, _FAULTS = 2, (4, 9)
_KINDS = ("selections", "queue_starts", "dma_starts", "dma_ends", "hardware_starts", "hardware_ends")
_QUEUED = ("time", "pid", "thread", "handle", "sequence", "presents", "id", "due")

# The first three are in the order of Windows' numbers for DMA packets.
PACKET_TYPES = ("render", "client paging", "system paging", "hardware queue", "other")
HARDWARE_QUEUE, OTHER_TYPE = 3, 4
# What a packet does on its queue. A wait holds up those behind it; a refused one never gets there.
WORK, WAIT, REFUSED = 0, 1, 2
START_COLUMNS = ("time", "handle", "id", "sequence", "type", "role")

_STARTED = (*START_COLUMNS, "lane", "context", "pid", "thread", "submitted", "presents")
_PREEMPTION_REQUEST = 3
_COMPLETED = 1


@dataclass
class PacketCounts:
    paired: int = 0
    preempted: int = 0
    faulted: int = 0
    refused: int = 0
    without_start: int = 0
    without_end: int = 0
    # Of those two, the ones that the trace's first and last moments do not explain.
    unpaired_midway: int = 0
    never_handed_over: int = 0


class _Submissions(NamedTuple):
    """Packets going to the hardware and coming back. A trace logs that in one of three ways."""

    starts: Events  # START_COLUMNS; `handle` and `id` are the key
    ends: Events  # time, handle, id, interrupt
    on_hardware_queues: bool
    # Which column, with `handle`, finds the queue packet that a start came from.
    link: str


class Packets:
    """Times packets. A packet's `time` is when it went to the GPU, and `submitted` when it was queued."""

    def __init__(self, scan: Scan, engines: Engines) -> None:
        self.counts = PacketCounts()
        self._spool, self._engines = scan.spool, engines
        self._queue_packets_only = (
            len(engines.hardware_queues) > 0 and "hardware_starts" not in scan.kinds_seen
        )
        # Recent queue packets. One is `due` while it is work that has not been handed over.
        self._queued = Events.empty(*_QUEUED)
        self._waiting = {on_hardware_queues: Events.empty(*_STARTED) for on_hardware_queues in (False, True)}
        # For each lane: its last end, and its last whole packet.
        self._last_ends = Events.empty("time", "lane")
        self._last_whole = Events.empty("time", "end", "lane")
        self._untimed: list[Events] = []

    def slices(self) -> Iterator[tuple[Events, Events]]:
        """For each slice, the packets that ran (`start`, `end`), and those that cannot be timed."""
        kinds = (*_KINDS, "queue_waits", "queue_ends") if self._queue_packets_only else _KINDS
        for _, _, events in self._spool.slices(kinds):
            self._engines.advance(events["selections"])
            arrived = events["queue_starts"]
            self._queued = concatenate([self._queued, arrived.having(due=np.isin(arrived.type, QUEUE_WORK))])
            ran = concatenate([self._run(each) for each in self._submissions(events)])
            self._forget(keep=CARRIED_ROWS)
            yield ran, self._take_untimed()

    def unfinished(self) -> Events:
        """After the last slice: the packets that were still on their way."""
        self._forget(keep=0)
        return self._take_untimed()

    def _submissions(self, events: Mapping[str, Events]) -> list[_Submissions]:
        if self._queue_packets_only:
            others = _hardware_queue_packets(events, self._engines.hardware_queues.handle)
        else:
            others = _hardware_packets(events)
        return [_dma_packets(events), others]

    def _run(self, new: _Submissions) -> Events:
        hardware = new.on_hardware_queues
        starts = concatenate([self._waiting[hardware], self._describe(new)])
        pairs = pair(starts, new.ends, "handle", "id", keys_collide=hardware)
        self._waiting[hardware] = starts[pairs.waiting]
        whole = starts[pairs.start].having(
            end=new.ends.time[pairs.end], interrupt=new.ends.interrupt[pairs.end]
        )
        self.counts.refused += int((whole.role == REFUSED).sum())
        whole = whole[whole.role != REFUSED]
        orphans = self._engines.place(new.ends[pairs.orphans], hardware)
        whole = self._with_running_starts(whole, orphans)
        self._count_unpaired(whole, orphans, starts[pairs.abandoned])
        whole = whole[whole.role == WORK]
        self.counts.paired += len(whole)
        self.counts.faulted += int(np.isin(whole.interrupt, _FAULTS).sum())
        self.counts.preempted += int((whole.interrupt == _PREEMPTED).sum())
        return whole.having(preempted=whole.interrupt == _PREEMPTED)

    def _describe(self, new: _Submissions) -> Events:
        """The starts with their lane, process and submission. Their own headers name the system process."""
        if not len(new.starts):
            return Events.empty(*_STARTED)
        starts, queued = self._engines.place(new.starts, new.on_hardware_queues), self._queued
        link = latest(starts, queued, "handle", new.link)
        pid = pick(queued.pid, link, starts.owner)
        if (link < 0).any():
            pid = first_known(pid, pick(queued.pid, nearest(starts, queued, "handle")))
        submitted = pick(queued.time, link)
        self._settle_queued(Events(handle=starts.handle, time=first_known(submitted, starts.time)))
        return starts.having(
            pid=pid,
            submitted=submitted,
            thread=pick(queued.thread, link),
            presents=pick(queued.presents, link, 0),
            sequence=first_known(starts.sequence, pick(queued.sequence, link)),
        )

    def _settle_queued(self, submissions: Events) -> None:
        """Mark each context's queued packets as no longer due, up to the latest that has reached the GPU."""
        submissions = submissions.in_time_order()
        newest = submissions[distinct(submissions.handle)[0]]
        place = np.minimum(np.searchsorted(newest.handle, self._queued.handle), len(newest) - 1)
        settled = (newest.handle[place] == self._queued.handle) & (self._queued.time <= newest.time[place])
        self._queued = self._queued.having(due=self._queued.due * ~settled)

    def _with_running_starts(self, whole: Events, orphans: Events) -> Events:
        # An end without a start makes no row, but the packet behind it still had to wait for it.
        bare_ends = concatenate([self._last_ends, orphans])
        everything = concatenate([bare_ends.having(end=bare_ends.time), whole])
        starts = running_starts(everything.lane, everything.time, everything.end)
        self._last_ends = _newest_by_lane(Events(time=everything.end, lane=everything.lane))
        return whole.having(start=starts[len(bare_ends) :])

    def _count_unpaired(self, whole: Events, orphans: Events, abandoned: Events) -> None:
        earlier = concatenate([self._last_whole, whole])
        if len(orphans):
            self.counts.without_start += len(orphans)
            preceded = latest(orphans, earlier.having(time=earlier.end), "lane") >= 0
            self.counts.unpaired_midway += int(preceded.sum())
        self._last_whole = _newest_by_lane(earlier)
        self._give_up(abandoned)

    def _give_up(self, starts: Events) -> None:
        starts = starts[starts.role == WORK]
        overtaken = starts.time < pick(self._last_whole.time, nearest(starts, self._last_whole, "lane"))
        self.counts.without_end += len(starts)
        self.counts.unpaired_midway += int(overtaken.sum())
        self._untimed.append(starts)

    def _forget(self, keep: int) -> None:
        """Give up all but the newest `keep` of the packets that have not ended, and count them."""
        for hardware, waiting in self._waiting.items():
            old, self._waiting[hardware] = _split(waiting, keep)
            self._give_up(old)
        old, self._queued = _split(self._queued, keep)
        old = old[old.due == 1]
        self.counts.never_handed_over += len(old)
        self._untimed.append(old.having(submitted=old.time))

    def _take_untimed(self) -> Events:
        untimed, self._untimed = self._untimed, []
        return concatenate([Events.empty("time", "pid", "submitted"), *untimed])


def _newest_by_lane(rows: Events) -> Events:
    if not len(rows):
        return rows
    newest = np.full(rows.lane.max() + 1, rows.time.min())
    np.maximum.at(newest, rows.lane, rows.time)
    rows = rows[rows.time == newest[rows.lane]]
    return rows[distinct(rows.lane)[0]]


def _split(rows: Events, newest: int) -> tuple[Events, Events]:
    cut = max(len(rows) - newest, 0)
    return rows[:cut], rows[cut:]


def _dma_packets(events: Mapping[str, Events]) -> _Submissions:
    starts, ends = events["dma_starts"], events["dma_ends"]
    # A request to preempt is logged as a packet, but it is no work.
    starts, ends = starts[starts.type != _PREEMPTION_REQUEST], ends[ends.type != _PREEMPTION_REQUEST]
    starts = starts.having(type=np.where(starts.type < HARDWARE_QUEUE, starts.type, OTHER_TYPE), role=WORK)
    return _Submissions(starts, ends, on_hardware_queues=False, link="sequence")


def _hardware_packets(events: Mapping[str, Events]) -> _Submissions:
    starts = events["hardware_starts"]
    role = np.where(failed(starts.status), REFUSED, WORK)
    starts = starts.having(sequence=UNKNOWN, type=HARDWARE_QUEUE, role=role)
    ends = events["hardware_ends"].having(interrupt=_COMPLETED)
    return _Submissions(starts, ends, on_hardware_queues=True, link="id")


def _hardware_queue_packets(events: Mapping[str, Events], queues: Ints) -> _Submissions:
    """Submissions from queue packets alone, for a trace that has no others, such as PresentMon's."""
    work, waits, ends = (
        events[kind][np.isin(events[kind].handle, queues)]
        for kind in ("queue_starts", "queue_waits", "queue_ends")
    )
    work = work[np.isin(work.type, QUEUE_WORK)]
    starts = concatenate([waits.having(role=WAIT), work.having(role=WORK)]).in_time_order()
    ends = ends[np.isin(ends.type, (*QUEUE_WORK, QUEUE_WAIT))]
    return _Submissions(
        starts.having(id=starts.sequence, type=HARDWARE_QUEUE),
        ends.having(id=ends.sequence, interrupt=_COMPLETED),
        on_hardware_queues=True,
        link="sequence",
    )
