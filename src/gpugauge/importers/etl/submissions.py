"""The three ways in which a trace shows packets going to the hardware and coming back, in one shape."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.rows import Events, concatenate

# The first three are in the order of Windows' numbers for DMA packets.
PACKET_TYPES = ("render", "client paging", "system paging", "hardware queue", "other")
HARDWARE_QUEUE, OTHER_TYPE = 3, 4
# What a packet does on its queue. A wait holds up those behind it; a refused one never gets there.
WORK, WAIT, REFUSED = 0, 1, 2
START_COLUMNS = ("time", "handle", "id", "sequence", "type", "role")

# Types of queue packet.
QUEUE_WORK, QUEUE_FLIP, _QUEUE_WAIT = (0, 8), 3, 4
_PREEMPTION_REQUEST = 3
_COMPLETED = 1


class Submissions(NamedTuple):
    starts: Events  # START_COLUMNS; `handle` and `id` are the key
    ends: Events  # time, handle, id, interrupt
    on_hardware_queues: bool
    # Which column, with `handle`, finds the queue packet that a start came from.
    link: str


def dma_packets(events: Mapping[str, Events]) -> Submissions:
    starts, ends = events["dma_starts"], events["dma_ends"]
    # A request to preempt is logged as a packet, but it is no work.
    starts, ends = starts[starts.type != _PREEMPTION_REQUEST], ends[ends.type != _PREEMPTION_REQUEST]
    starts = starts.having(type=np.where(starts.type < HARDWARE_QUEUE, starts.type, OTHER_TYPE), role=WORK)
    return Submissions(starts, ends, on_hardware_queues=False, link="sequence")


def hardware_packets(events: Mapping[str, Events]) -> Submissions:
    starts = events["hardware_starts"]
    role = np.where(failed(starts.status), REFUSED, WORK)
    starts = starts.having(sequence=UNKNOWN, type=HARDWARE_QUEUE, role=role)
    ends = events["hardware_ends"].having(interrupt=_COMPLETED)
    return Submissions(starts, ends, on_hardware_queues=True, link="id")


def hardware_queue_packets(events: Mapping[str, Events], queues: Ints) -> Submissions:
    """For a trace that was filtered down to queue packets, as PresentMon's are."""
    work, waits, ends = (
        events[kind][np.isin(events[kind].handle, queues)]
        for kind in ("queue_starts", "queue_waits", "queue_ends")
    )
    work = work[np.isin(work.type, QUEUE_WORK)]
    starts = concatenate([waits.having(role=WAIT), work.having(role=WORK)]).in_time_order()
    ends = ends[np.isin(ends.type, (*QUEUE_WORK, _QUEUE_WAIT))]
    return Submissions(
        starts.having(id=starts.sequence, type=HARDWARE_QUEUE),
        ends.having(id=ends.sequence, interrupt=_COMPLETED),
        on_hardware_queues=True,
        link="sequence",
    )


def failed(status: Ints) -> Bools:
    """Whether each NTSTATUS or HRESULT is an error."""
    return status >= 1 << 31
