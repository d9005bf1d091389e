"""Windows event traces (.etl): the GPU scheduler's packets, presents and vsyncs.

`scan` reads the file once and spools its events. `presents`, `frames` and `packets` then join them, one slice
of time after another.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, column, labels, nullable, same_label
from gpugauge.importers.etl import description
from gpugauge.importers.etl.buffers import parse_header
from gpugauge.importers.etl.engines import Engines
from gpugauge.importers.etl.frames import Frames, FrameWork
from gpugauge.importers.etl.packets import HARDWARE_QUEUE, PACKET_TYPES, Packets
from gpugauge.importers.etl.presents import presents_and_vsyncs
from gpugauge.importers.etl.rows import Events, first_known
from gpugauge.importers.etl.scan import EventSpool, Scan, scan_file
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from gpugauge.timeline.intervals import extent_by_group

_NAMES = ("render", "client paging", "system paging", "command buffer", "other", "present")


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    header = parse_header(file.head, file.name)
    with closing(EventSpool()) as spool:
        with file.open() as stream:
            scan = scan_file(stream, header, file.name, spool)
        description.describe_file(scan, source)
        yield from _batches(scan, file.name, source)


def _batches(scan: Scan, name: str, source: Source) -> Iterator[Batch]:
    engines, frames = Engines(scan), Frames(scan.spool, description.covered_ns(scan))
    active_ns: dict[int, tuple[int, int]] = {}
    for presents, vsyncs in presents_and_vsyncs(scan, description.is_lossless(scan)):
        frames.add(presents)
        _note_activity(active_ns, presents.pid, presents.time)
        yield Batch("telemetry", _telemetry(vsyncs, engines.device_numbers(vsyncs.adapter)))

    packets, frame_work = Packets(scan, engines), FrameWork(frames.take_cuts())
    for ran, untimed in packets.slices():
        frame_work.add_untimed(untimed)
        if len(ran):
            ran = ran[np.argsort(ran.start, kind="stable")]
            _note_activity(active_ns, ran.pid, first_known(ran.submitted, ran.time))
            yield Batch("work", _work(ran, frame_work.add(ran), engines))
    frame_work.add_untimed(packets.unfinished())
    yield from (Batch("frames", table) for table in frames.tables(frame_work))

    source.frames = frames.count or None
    source.processes = scan.names.processes(active_ns)
    description.describe_packets(scan, engines, packets.counts, name, source)


def _note_activity(active_ns: dict[int, tuple[int, int]], pid: Ints, time: Ints) -> None:
    pids, group = np.unique(pid, return_inverse=True)
    firsts, lasts = extent_by_group(group, time, time, len(pids))
    for each, first, last in zip(pids.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
        if each != UNKNOWN:
            earlier = active_ns.get(each, (first, last))
            active_ns[each] = min(first, earlier[0]), max(last, earlier[1])


def _work(ran: Events, frame: Ints, engines: Engines) -> pa.Table:
    device, queue = engines.devices_and_queues(ran.lane)
    return pa.table(
        {
            "device": device,
            "queue": queue,
            "pid": nullable(ran.pid),
            "thread": nullable(ran.thread),
            "name": labels(np.where(ran.presents != 0, _NAMES.index("present"), ran.type), _NAMES),
            "kind": same_label("packet", len(ran)),
            "frame": column(frame, frame < 0),
            "submit_ns": nullable(ran.submitted),
            "queued_ns": ran.time,
            "start_ns": ran.start,
            "end_ns": ran.end,
            "context": ran.context.view(np.uint64),
            "packet_type": labels(ran.type, PACKET_TYPES),
            "submission_id": ran.id,
            "queue_sequence": nullable(ran.sequence),
            # Hardware queues are switched by the GPU, which logs nothing.
            "preempted": column(ran.preempted == 1, ran.type == HARDWARE_QUEUE),
        }
    )


def _telemetry(vsyncs: Events, device: Ints) -> pa.Table:
    return pa.table(
        {
            "device": device,
            "time_ns": vsyncs.time,
            "name": same_label("vsync", len(vsyncs)),
            "value": vsyncs.display.astype(np.float64),
        }
    )
