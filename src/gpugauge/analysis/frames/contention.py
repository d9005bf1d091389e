"""Who else had the GPU during each stutter."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpugauge.analysis.frames.streams import Stream
from gpugauge.analysis.frames.stutters import Stutters
from gpugauge.columns.arrays import Floats, Ints, Rows
from gpugauge.columns.codes import rows_of_each
from gpugauge.query.sweep import Chunk
from gpugauge.timeline.intervals import IntervalSet


def contenders_from_work(
    found: Sequence[Stutters], chunks: Iterable[Chunk], devices: Mapping[int, set[int]], span_ns: int
) -> None:
    """Add each other process's busy time during each stutter, on the devices that the stream uses.

    `devices` has those of each process. For a process without any, work on all devices counts.
    """
    by_devices = defaultdict(list)
    for stutters in found:
        by_devices[tuple(sorted(devices.get(stutters.stream.process, ())))].append(stutters)
    for whole in chunks:
        for used, alike in by_devices.items():
            chunk = whole.where(np.isin(whole.rows["device"], used)) if used else whole
            start, end = chunk.times()
            for contender, own in rows_of_each(chunk.rows["process"]):
                busy = IntervalSet(start[own], end[own])
                for stutters in alike:
                    during_ns = busy.within(stutters.rows["start"], stutters.rows["end"])
                    stutters.add_contender(contender, during_ns, busy.length / span_ns)


def contenders_from_frames(found: Sequence[Stutters], streams: Sequence[Stream], span_ns: int) -> None:
    """The same where only frames are known. Each one's GPU time is taken as spread evenly over it."""
    for contender in streams:
        if len(contender.rows["end"]):
            spent_ns = np.cumsum(np.maximum(contender.rows["gpu"], 0))
            for stutters in found:
                before, after = (
                    _spent(contender.rows, spent_ns, stutters.rows[edge]) for edge in ("start", "end")
                )
                stutters.add_contender(
                    contender.process, np.rint(after - before).astype(np.int64), spent_ns[-1] / span_ns
                )


def _spent(frames: Rows, by_the_end_ns: Ints, at: Ints) -> Floats:
    """The frames' GPU time before each moment."""
    frame = np.searchsorted(frames["start"][1:], at, side="right")
    start, end = frames["start"][frame], frames["end"][frame]
    to_come = np.clip((end - at) / np.maximum(end - start, 1), 0, 1)
    spent: Floats = by_the_end_ns[frame] - to_come * np.maximum(frames["gpu"][frame], 0)
    return spent
