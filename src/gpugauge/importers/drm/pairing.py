"""Joins the submit, run and end events of each job, a stretch of time at once."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.importers.drm.events import END, EVENT, RUN, SUBMIT, Events, joined, where

# Real queues hold tens of jobs. Beyond this many events, the oldest are of jobs whose end was lost.
_MAX_OPEN_EVENTS = 1 << 16
# A job can have two end events, microseconds apart, and CPUs' clocks differ by as much.
_SETTLE_NS = 1_000_000


@dataclass(frozen=True)
class Ended:
    """Jobs that ended. Where `ran` or `submitted` is false, that event is another of the job's."""

    submit: Events
    run: Events
    end_ns: Ints
    submitted: Bools
    ran: Bools
    device: Ints


class Pairer:
    """Joins events by their key. It takes them in runs that follow one another in time."""

    def __init__(self, by_address: bool) -> None:
        self.without_end: Counter[int] = Counter()  # by ring
        self._by_address = by_address
        self._open: Events = np.empty(0, EVENT)
        self._contexts = np.empty(0, np.uint64)

    def feed(self, fresh: Events, last: bool = False) -> Ended:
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
        return Ended(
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
        given_up = np.full(len(unfinished), last)
        if not last and len(unfinished) > _MAX_OPEN_EVENTS:
            given_up[np.argsort(unfinished["time_ns"])[: -_MAX_OPEN_EVENTS // 2]] = True
        self._open = where(unfinished, ~given_up)
        lost = where(unfinished, given_up)
        rings, counts = np.unique(lost["ring"][self._begins_a_job(lost)], return_counts=True)
        self.without_end.update(dict(zip(rings.tolist(), counts.tolist(), strict=True)))


def _first_at(stage: int, events: Events, job: Ints, jobs: int) -> Ints:
    """For each job, the index of its first event at this stage, or -1."""
    at = np.flatnonzero(events["stage"] == stage)
    at = at[np.diff(job[at], prepend=-1) != 0]
    first = np.full(jobs, -1)
    first[job[at]] = at
    return first
