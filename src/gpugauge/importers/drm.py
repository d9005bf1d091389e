"""Turns the Linux GPU scheduler's events into rows of work. Both readers of ftrace feed it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import column, labels_by, same_label
from gpugauge.importers.drm_events import (
    END,
    EVENT,
    RUN,
    SUBMIT,
    UNNAMED_RING,
    VBLANK,
    Events,
    Trace,
    describe,
    joined,
    where,
    why_no_work,
)
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from gpugauge.timeline.intervals import running_starts

# Open jobs are sorted again with each batch, so a batch should outnumber them.
EVENTS_AT_ONCE = 1 << 17

# Real queues hold tens of jobs. Beyond this many events, the oldest are of jobs whose end was lost.
_MAX_OPEN_EVENTS = 1 << 16
# A job can have two end events, microseconds apart, and CPUs' clocks differ by as much.
_SETTLE_NS = 1_000_000


def read_timeline(stretches: Iterable[Events], trace: Trace, source: Source) -> Iterator[Batch]:
    """Rows of work and telemetry from batches of events in time order.

    `trace` is filled in by the reader that yields the events, and is used for `source` once they end.
    """
    timeline = _Timeline(trace)
    gathered: list[Events] = []
    for events in stretches:
        gathered.append(events)
        if sum(map(len, gathered)) >= EVENTS_AT_ONCE:
            yield from timeline.feed(joined(gathered))
            gathered.clear()
    yield from timeline.feed(joined(gathered), last=True)
    describe(trace, timeline.pids, source)
    timeline.account(source)


@dataclass(frozen=True)
class _Ended:
    """Jobs that ended. Where `submitted` or `ran` is false, the event in `submit` or `run` is a stand-in."""

    submit: Events
    run: Events
    end_ns: Ints
    submitted: Bools
    ran: Bools
    device: Ints


class _Timeline:
    def __init__(self, trace: Trace) -> None:
        self.pids: set[int] = set()
        self._trace = trace
        self._pairers = {by_address: _Pairer(by_address) for by_address in (False, True)}
        # Before Linux 6.17, amdgpu and the scheduler each log every job, under keys that cannot be matched.
        # So each ring is read from whichever first completes a job on it.
        self._by_address_of_ring: dict[int, bool] = {}
        self._last_end_ns: dict[int, int] = {}  # by queue
        self._without_start: dict[bool, Counter[int]] = {False: Counter(), True: Counter()}  # by ring
        self._jobs = self._overtaken = 0

    def feed(self, events: Events, last: bool = False) -> Iterator[Batch]:
        is_vblank = events["stage"] == VBLANK
        if is_vblank.any():
            yield self._vsync(where(events, is_vblank))
        for by_address, pairer in self._pairers.items():
            ended = pairer.feed(where(events, ~is_vblank & (events["by_address"] == by_address)), last)
            ring = ended.run["ring"]
            self._without_start[by_address].update(ring[~ended.ran].tolist())
            usable = np.isin(ring, self._claim(np.unique(ring[ended.ran]).tolist(), by_address))
            if usable.any():
                yield self._work(ended, usable, by_address)

    def account(self, source: Source) -> None:
        without_start = self._total(self._without_start)
        without_end = self._total({kind: pairer.without_end for kind, pairer in self._pairers.items()})
        source.details |= {"jobs_without_start": without_start, "jobs_without_end": without_end}
        if not self._jobs:
            source.no_work_reason = why_no_work(self._trace)
        elif without_start or without_end:
            source.warnings.append(
                f"{without_end:,} jobs have no end event and {without_start:,} no start, so they are left "
                "out. That is usual at a trace's edges, and outside the window that all CPUs cover."
            )
        if self._overtaken:
            source.warnings.append(
                f"{self._overtaken:,} jobs ended before one that their ring was given earlier. Two GPUs may "
                "share a ring's name (Linux tells them apart from 6.17), so times for each job are rough."
            )

    def _claim(self, rings: list[int], by_address: bool) -> list[int]:
        """Give these rings to this family of events unless the other has them, and list all that it has."""
        owners, names = self._by_address_of_ring, self._trace.rings.keys
        for ring in rings:
            # A ring known only by an address may be any of the named ones.
            doubled = names[ring].startswith(UNNAMED_RING) and False in owners.values()
            owners.setdefault(ring, by_address and not doubled)
        return [ring for ring, owner in owners.items() if owner == by_address]

    def _total(self, counts: dict[bool, Counter[int]]) -> int:
        """The sum of counts by family of events and ring, with each ring counted in its own family only."""
        owners = self._by_address_of_ring
        by_number, by_address = (
            sum(n for ring, n in counts[kind].items() if owners.get(ring, kind) == kind)
            for kind in (False, True)
        )
        in_use = set(owners.values())
        if len(in_use) == 1:
            return by_address if True in in_use else by_number
        return by_number + by_address if in_use else max(by_number, by_address)

    def _work(self, ended: _Ended, usable: Bools, by_address: bool) -> Batch:
        ring = ended.run["ring"].astype(np.int64)
        queued_ns = np.where(ended.ran, ended.run["time_ns"], ended.end_ns)
        # A job whose start was lost is no row, but its end still tells when the next one began.
        start_ns = queued_ns.copy()
        start_ns[usable] = self._starts(
            (ended.device << 32 | ring)[usable], queued_ns[usable], ended.end_ns[usable]
        )
        rows = np.flatnonzero(usable & ended.ran)
        rows = rows[np.argsort(start_ns[rows], kind="stable")]
        self._jobs += len(rows)
        origin_ns = self._trace.origin_ns or 0
        unsubmitted, thread = ~ended.submitted[rows], ended.submit["thread"][rows].astype(np.int64)
        names = self._trace.rings.keys
        columns = {
            "device": ended.device[rows],
            "queue": labels_by(ring[rows], names.__getitem__),
            "name": labels_by(ring[rows], lambda code: f"{names[code]} job"),
            "kind": same_label("job", len(rows)),
            "pid": column(self._processes(thread, unsubmitted), unsubmitted),
            "thread": column(thread, unsubmitted),
            "submit_ns": column(ended.submit["time_ns"][rows] - origin_ns, unsubmitted),
            "queued_ns": queued_ns[rows] - origin_ns,
            "start_ns": start_ns[rows] - origin_ns,
            "end_ns": ended.end_ns[rows] - origin_ns,
        }
        if not by_address:
            key = ended.run["key"][rows]
            columns |= {"context": key >> np.uint64(32), "queue_sequence": key.astype(np.uint32)}
        return Batch("work", pa.table(columns))

    def _starts(self, queue: Ints, queued_ns: Ints, end_ns: Ints) -> Ints:
        """When each job began to run: when it was handed over, or when the one before on its queue ended."""
        queues, index = np.unique(queue, return_inverse=True)
        floor = np.iinfo(np.int64).min
        before_ns = np.array([self._last_end_ns.get(q, floor) for q in queues.tolist()])
        start_ns: Ints = np.minimum(
            np.maximum(running_starts(index, queued_ns, end_ns), before_ns[index]), end_ns
        )
        np.maximum.at(before_ns, index, end_ns)
        self._last_end_ns.update(zip(queues.tolist(), before_ns.tolist(), strict=True))
        ran = queued_ns < end_ns
        self._overtaken += _overtaken(index[ran], queued_ns[ran], end_ns[ran])
        return start_ns

    def _processes(self, thread: Ints, unknown: Bools) -> Ints:
        """The pid of each thread. Where the trace does not tell it, the thread's own id is used."""
        threads, index = np.unique(thread, return_inverse=True)
        known = self._trace.process_of_thread
        pid: Ints = np.array([known.get(t, t) for t in threads.tolist()], np.int64)[index]
        self.pids.update(np.unique(pid[~unknown]).tolist())
        return pid

    def _vsync(self, events: Events) -> Batch:
        columns = {
            # The event does not name its device.
            "device": column(
                np.zeros(len(events), np.int32), np.full(len(events), len(self._trace.devices) > 1)
            ),
            "time_ns": events["time_ns"] - (self._trace.origin_ns or 0),
            "name": same_label("vsync", len(events)),
            "value": events["key"].astype(np.float64),
        }
        return Batch("telemetry", pa.table(columns).sort_by("time_ns"))


def _overtaken(queue: Ints, queued_ns: Ints, end_ns: Ints) -> int:
    """How many jobs ended before the one that was handed to their queue just ahead of them."""
    order = np.lexsort((end_ns, queued_ns, queue))
    return int(((np.diff(queue[order]) == 0) & (np.diff(end_ns[order]) < 0)).sum())


class _Pairer:
    """Joins the submit, run and end events that share a key into jobs. Feed it events in order of time."""

    def __init__(self, by_address: bool) -> None:
        self.without_end: Counter[int] = Counter()  # by ring
        self._by_address = by_address
        self._open: Events = np.empty(0, EVENT)
        self._contexts = np.empty(0, np.uint64)

    def feed(self, fresh: Events, last: bool = False) -> _Ended:
        """The jobs that have ended by now. The events of the others are kept for the next call."""
        events = joined([self._open, self._of_jobs(fresh)])
        events = events.take(np.lexsort((events["stage"], events["time_ns"], events["key"])))
        begins = self._begins_a_job(events)
        job = np.cumsum(begins) - 1
        submit, run, end = (_first_at(stage, events, job, int(begins.sum())) for stage in (SUBMIT, RUN, END))
        end_ns = events["time_ns"][end]
        ended = end >= 0
        if len(fresh) and not last:
            ended &= end_ns < fresh["time_ns"].max() - _SETTLE_NS
        self._hold(where(events, ~ended[job]), last)
        first = np.flatnonzero(begins)
        device = np.maximum.reduceat(events["device"], first) if len(first) else first
        return _Ended(
            submit=events.take(np.where(submit >= 0, submit, first)[ended]),
            run=events.take(np.where(run >= 0, run, first)[ended]),
            end_ns=end_ns[ended],
            submitted=submit[ended] >= 0,
            ran=run[ended] >= 0,
            device=np.maximum(device[ended], 0).astype(np.int64),
        )

    def _of_jobs(self, events: Events) -> Events:
        """Drop the signals of fences that are no job's end: the hardware's own, and "scheduled" ones."""
        if self._by_address:
            return events
        context = events["key"] >> np.uint64(32)
        self._contexts = np.union1d(self._contexts, context[events["stage"] != END])
        return where(events, np.isin(context, self._contexts))

    def _begins_a_job(self, events: Events) -> Bools:
        key, stage = events["key"], events["stage"]
        # An address is used again as soon as its job is freed. A numbered fence may be logged twice at
        # each stage, by the driver and by the scheduler.
        again = stage[1:] <= stage[:-1] if self._by_address else (stage[:-1] == END) & (stage[1:] != END)
        begins = np.ones(len(events), np.bool_)
        begins[1:] = again | (key[1:] != key[:-1])
        return begins

    def _hold(self, unfinished: Events, last: bool) -> None:
        """Keep the events of unfinished jobs, but count the oldest as lost if there are too many."""
        given_up = np.full(len(unfinished), last)
        if not last and len(unfinished) > _MAX_OPEN_EVENTS:
            given_up[np.argsort(unfinished["time_ns"])[: -_MAX_OPEN_EVENTS // 2]] = True
        self._open = where(unfinished, ~given_up)
        lost = where(unfinished, given_up)
        self.without_end.update(lost["ring"][self._begins_a_job(lost)].tolist())


def _first_at(stage: int, events: Events, job: Ints, jobs: int) -> Ints:
    """For each job, the index of its first event at this stage, or -1."""
    at = np.flatnonzero(events["stage"] == stage)
    at = at[np.diff(job[at], prepend=-1) != 0]
    first = np.full(jobs, -1)
    first[job[at]] = at
    return first
