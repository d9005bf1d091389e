"""The collector's side of one recorded process. Each stretch for which it records becomes a source."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda import driver, nvml
from gpugauge.backends.cuda.control import Detail, cannot_trace
from gpugauge.backends.cuda.library import NOT_FOUND, check_release, release_of
from gpugauge.backends.cuda.records import Decoded, concatenated, decode
from gpugauge.capture.host import local_source, program_name, rank_and_world_size
from gpugauge.columns.arrow import column, labels_from
from gpugauge.model.errors import GaugeError, UnavailableError
from gpugauge.model.source import Process, Source
from gpugauge.model.tables import Batch
from gpugauge.probe.channel import Channel, Delivery
from gpugauge.probe.guest import PATIENCE_MS
from gpugauge.probe.keys import CudaDevice, Keys
from gpugauge.probe.protocol import RECORD_BYTES, ROW, Ring, Want
from gpugauge.recording.counters import Samplers
from gpugauge.recording.graphs import GraphNodes
from gpugauge.recording.memory import take_snapshots
from gpugauge.recording.overhead import Tracing, launch_overhead_ns
from gpugauge.recording.recorder import tell
from gpugauge.recording.settings import Options
from gpugauge.recording.sink import Sink
from gpugauge.recording.stacks import program_folders
from gpugauge.recording.stream import Stream

OTHER_RECORDERS = (
    "For an AMD GPU under ROCm, record with `rocprofv3 --kernel-trace` or torch.profiler, and `gpugauge "
    "summary` reads their traces. Graphics work is seen by `gpugauge run` on Linux, for Vulkan and OpenGL. "
    "gg.record sees it only with on=gg.OpenGL(), on=gg.Vulkan(...) or on=gg.WebGPU(...)."
)
# While a recording is off, graphs are still followed. CUPTI would else miss the turns of their loops.
PAUSED = Want.NODES
# Larger rounds take no less time for each row, and need more memory.
_ROUND_BYTES = 24 << 20
# Past this, the process's own rings and buffers must hold what comes.
_MOST_WAITING_BYTES = 192 << 20
# With less work than this, what tracing adds is not worth measuring.
_FEWEST_FOR_OVERHEAD = 500
_ROUND_EVERY_NS, _PART_EVERY_NS = 240_000_000, 900_000_000


def wanted_for(options: Options) -> Want:
    work = Want.KERNELS | Want.TRANSFERS | Want.MIGRATIONS
    detail = Detail.EVERYTHING if options.api else Detail.LAUNCHES
    return work if options.light else work | detail.wanted | Want.STACKS | Want.RANGES | Want.NODES


def no_work_reason() -> str:
    if driver.is_installed():
        return f"The program launched no CUDA work while it was recorded. {OTHER_RECORDERS}"
    return f"This machine has no NVIDIA driver, so there was no CUDA work to trace. {OTHER_RECORDERS}"


class Collection(NamedTuple):
    """What the processes of one collector share."""

    root: Path  # of the capture
    options: Options
    folder: Path  # the collector's own
    samplers: Samplers
    # A stretch without rows leaves no source, so that a program's many helper processes do not.
    lazy: bool


class RecordedProcess:
    """One thread calls `read`, often, and another `advance`. A fault ends this process's recording only."""

    def __init__(self, channel: Channel, collection: Collection) -> None:
        self.channel = channel
        self.keys = Keys()
        self.sink: Sink | None = None  # while it records
        self.done = False
        self.replaced = False  # by another program, through exec
        # Closed sources whose `launch_overhead_ns` is yet to be measured.
        self.unmeasured: list[tuple[Source, Tracing]] = []
        self._root, self._options, self._folder, self._samplers, self._lazy = collection
        self._nodes = GraphNodes()
        self._writer = ThreadPoolExecutor(1, "gpugauge writer")
        self._writing: Future[None] = Future()
        self._writing.set_result(None)
        self._stream: Stream | None = None
        self._waiting: deque[Delivery] = deque()
        self._read_bytes = self._used_bytes = 0
        self._reads = 0
        self._reads_at_end: int | None = None
        self._settled_ns = self._round_ns = self._part_ns = self._gone_ns = 0
        self._losses_before = (0, 0)
        self._cupti_path: str | None = None
        if channel.header.wanted & Want.KERNELS:
            self._begin(channel.header.opened_ns)

    @property
    def is_recording(self) -> bool:
        return self._stream is not None

    @property
    def has_followed(self) -> bool:
        """Whether CUPTI traces what was last asked of it."""
        header = self.channel.header
        return not header.cupti_version or header.applied == header.wanted

    @property
    def has_backlog(self) -> bool:
        return self._read_bytes - self._used_bytes > _ROUND_BYTES

    def read(self) -> None:
        """Empty the channel's rings. This does no more, so that it always keeps up."""
        self.channel.header.read_ns = began_ns = time.perf_counter_ns()
        if self._read_bytes - self._used_bytes < _MOST_WAITING_BYTES:
            has_cupti = self.channel.header.cupti_version
            delivery = self.channel.take()
            self._read_bytes += _size(delivery)
            self._waiting.append(delivery if has_cupti else delivery._replace(settled_ns=began_ns))
            self._reads += 1

    def advance(self, on: bool) -> bool:
        """Follow the switch, and store what has been read. Gives whether more is waiting."""
        try:
            self._advance(on)
        except Exception as error:
            self._give_up(error)
        if self.done:
            self._writer.shutdown()
            self._waiting.clear()
            self.channel.free_rings()
        return not self.done and (self.has_backlog or bool(self._gone_ns))

    def _advance(self, on: bool) -> None:
        header, now_ns, stream = self.channel.header, time.perf_counter_ns(), self._stream
        if not self._gone_ns and (self.replaced or self.channel.has_ended()):
            # The read that is going on now may have begun before the process ended.
            self._gone_ns, self._reads_at_end = now_ns, self._reads + 2
        if on and stream is None and not self._gone_ns:
            self._round(None)
            header.wanted = wanted_for(self._options)
            self._begin(time.perf_counter_ns())
        elif not on and stream is not None and stream.stop_ns is None:
            header.wanted, stream.stop_ns = PAUSED, now_ns

        backlog = self.has_backlog
        if self._reads_at_end is not None and self._reads >= self._reads_at_end and not backlog:
            self._round(self._gone_ns if not header.ended_ns else header.ended_ns)
            self.done = True
        elif (
            stream is not None
            and stream.stop_ns is not None
            and not backlog
            and self._has_stopped(stream.stop_ns)
        ):
            self._round(stream.stop_ns)
        elif backlog or now_ns - self._round_ns >= (
            _ROUND_EVERY_NS if header.cupti_version else _PART_EVERY_NS
        ):
            self._round(None)

    def _has_stopped(self, stop_ns: int) -> bool:
        """Whether the work that was launched before the switch has come, or is taking too long."""
        settled_ns = self._waiting[-1].settled_ns if self._waiting else self._settled_ns
        in_time = self.has_followed and settled_ns > max(stop_ns, self.channel.header.applied_ns)
        return in_time or time.perf_counter_ns() > stop_ns + PATIENCE_MS * 1_000_000

    def _begin(self, start_ns: int) -> None:
        source = local_source("recording", start_ns)
        source.pid, source.window_start_ns, source.lost = self.channel.pid, 0, 0
        source.keep_ns = self._options.keep_ns
        if self._options.frame_on:
            source.details = {"frame_on": self._options.frame_on}
        self._stream = Stream(self.keys, self._nodes, self._options, start_ns)
        self._losses_before = self._losses()
        self.sink = Sink(self._root, source, self._lazy)

    def _round(self, end_ns: int | None) -> None:
        """Store what waits, up to a round's worth. With `end_ns`, store it all and close the source."""
        header, self._round_ns = self.channel.header, time.perf_counter_ns()
        heard = self._take(everything=end_ns is not None)
        self._nodes.add(heard.rows)
        stream, sink = self._stream, self.sink
        snapshots = take_snapshots(self._folder, self.channel.pid)
        if stream is None or sink is None:
            deque(snapshots, maxlen=0)
            return
        if header.cupti_version:
            check_release(header.cupti_version)
            self._cupti_path = self._cupti_path or self.channel.mapped_cupti()
        stream.stacks.folders = program_folders(self.keys.facts.get("script"))
        if end_ns is not None:
            end_ns = max(min(end_ns, stream.stop_ns or end_ns), int(heard.rows["start_ns"].max(initial=0)))
        batches = list(stream.rows(heard, snapshots, self._settled_ns, header, end_ns))
        used = [self.keys.devices[index] for index in sorted(stream.devices & self.keys.devices.keys())]
        batches.append(self._telemetry(used))
        warnings = set(stream.memory.warnings)
        for device in used if self._options.counters else ():
            warnings |= self._samplers.store(device, self._cupti_path, sink, end_ns)
        self.keys.forget_old_texts()
        # While much is waiting, one round is written as the next is decoded.
        self._writing.result()
        self._describe(sink, stream)
        sink.source.warnings += sorted(warnings.difference(sink.source.warnings))
        is_due = end_ns is None and self._round_ns - self._part_ns >= _PART_EVERY_NS
        self._part_ns = self._round_ns if is_due else self._part_ns
        self._writing = self._writer.submit(_store, sink, batches, stream.covered_ns if is_due else None)
        if end_ns is not None or not self.has_backlog:
            self._writing.result()
        if error := self.keys.facts.get("cupti_error"):
            raise (
                UnavailableError(NOT_FOUND)
                if error == "absent"
                else cannot_trace(int(error), release_of(header.cupti_version))
            )
        if end_ns is not None:
            self._close(sink, stream, end_ns)

    def _take(self, everything: bool) -> Decoded:
        taken, size = [], 0
        for _ in range(len(self._waiting)):
            if everything or size < _ROUND_BYTES:
                taken.append(self._waiting.popleft())
                size += _size(taken[-1])
        self._used_bytes += size
        self._settled_ns = taken[-1].settled_ns if taken else self._settled_ns
        self.keys.add(b"".join(each.blobs for each in taken))
        records = np.concatenate([np.empty((0, RECORD_BYTES), np.uint8), *(each.records for each in taken)])
        rows = concatenated([each.rows for each in taken], ROW)
        return decode(Delivery(self._round_ns, records, rows, b""), self.channel.header.cupti_version)

    def _telemetry(self, used: list[CudaDevice]) -> Batch:
        readings = [(each.index, *pair) for each in used for pair in nvml.read_all(each.uuid).items()]
        devices, names, values = zip(*readings, strict=True) if readings else ((), (), ())
        rows = {
            "device": column(np.array(devices, np.int32)),
            "time_ns": column(np.full(len(names), self._gone_ns or time.perf_counter_ns())),
            "name": labels_from(np.arange(len(names)), names),
            "value": column(np.array(values, np.float64)),
        }
        return Batch("telemetry", pa.table(rows))

    def _describe(self, sink: Sink, stream: Stream) -> None:
        source, facts = sink.source, self.keys.facts
        source.program = program_name(facts["script"]) if "script" in facts else facts.get("program")
        source.processes = [Process(self.channel.pid, source.program)]
        source.rank, source.world_size = rank_and_world_size(facts)
        if "driver" in facts:
            source.api, source.api_version = "CUDA", facts["driver"]
            source.devices = [
                nvml.device(*self.keys.devices[index])
                for index in sorted(stream.devices & self.keys.devices.keys())
            ]
        dropped_records, dropped_rows = np.subtract(self._losses(), self._losses_before).tolist()
        source.lost = stream.lost(dropped_records) + dropped_rows
        source.no_work_reason = None if stream.last_work_ns or source.lost else no_work_reason()

    def _losses(self) -> tuple[int, int]:
        return self.channel.header.lost, self.channel.header.rings[Ring.ROWS].dropped

    def _close(self, sink: Sink, stream: Stream, end_ns: int) -> None:
        header, source = self.channel.header, sink.source
        orderly = bool(header.ended_ns or stream.stop_ns)
        if unrecorded := stream.unrecorded_launches():
            cause = (
                "The GPU faulted or had not finished them, or another profiler took CUPTI." if orderly else ""
            )
            source.warnings.append(f"{unrecorded} {cause or 'The process was killed, or crashed.'}")
        source.warnings += filter(None, [stream.unexplained_gaps.warning()])
        if source.lost:
            sink.begin()
        if sink.rows["work"] >= _FEWEST_FOR_OVERHEAD and source.devices:
            cupti = self._cupti_path or "", header.cupti_version, source.api_version
            tracing = Tracing(wanted_for(self._options), *cupti, source.devices[0].uuid or "")
            source.launch_overhead_ns = launch_overhead_ns(tracing, may_measure=False)
            self.unmeasured += [(source, tracing)] * (source.launch_overhead_ns is None)
        # After a kill, the GPU's time since its last records is unknown, and not idle.
        known_until_ns = end_ns if orderly or not source.lost else min(end_ns, self._settled_ns)
        self._stream = self.sink = None
        sink.close(max(known_until_ns, stream.last_work_ns), complete=orderly and not unrecorded)

    def _give_up(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, GaugeError | OSError) else repr(error)
        self.channel.header.wanted, self.done = 0, True
        self._writer.shutdown()
        tell(f"the recording has stopped, and the program goes on. {cause}")
        if self.sink is not None and self._stream is not None:
            source = self.sink.source
            source.warnings.append(f"The recording ended early: {cause}")
            source.no_work_reason = None if self.sink.rows["work"] else cause
            with suppress(Exception):
                self.sink.begin()
                self.sink.close(self._stream.covered_ns, complete=False)
        self._stream = self.sink = None


def _store(sink: Sink, batches: list[Batch], flush_until_ns: int | None) -> None:
    for batch in batches:
        sink.write(batch)
    if flush_until_ns is not None:
        sink.flush(flush_until_ns)


def _size(delivery: Delivery) -> int:
    return delivery.records.nbytes + delivery.rows.nbytes + len(delivery.blobs)
