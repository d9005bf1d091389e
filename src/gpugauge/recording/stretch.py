"""One stretch for which one process is recorded: its source, from the first row to its closing."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.backends.cuda import driver, nvml
from gpugauge.backends.cuda.records import Decoded
from gpugauge.capture.host import local_source, program_name, rank_and_world_size
from gpugauge.columns.arrow import column, labels_from
from gpugauge.model.source import Process
from gpugauge.model.tables import Batch
from gpugauge.probe.channel import Channel
from gpugauge.probe.keys import CudaDevice, Keys
from gpugauge.probe.protocol import Ring
from gpugauge.recording.counters import Samplers
from gpugauge.recording.graphs import GraphNodes
from gpugauge.recording.overhead import Overheads, Tracing
from gpugauge.recording.settings import Options
from gpugauge.recording.sink import Sink
from gpugauge.recording.stacks import program_folders
from gpugauge.recording.stream import Stream

_OTHER_RECORDERS = (
    "For an AMD GPU under ROCm, record with `rocprofv3 --kernel-trace` or torch.profiler, and `gpugauge "
    "summary` reads their traces. Graphics work is seen by `gpugauge run` on Linux, for Vulkan and OpenGL. "
    "gg.record sees it only with on=gg.OpenGL(), on=gg.Vulkan(...) or on=gg.WebGPU(...)."
)
PART_EVERY_NS = 900_000_000
# With less work than this, what tracing adds is not worth measuring.
_FEWEST_FOR_OVERHEAD = 500


class Collection(NamedTuple):
    """What the processes of one collector share."""

    root: Path  # of the capture
    options: Options
    folder: Path  # the collector's own
    samplers: Samplers
    overheads: Overheads
    # A stretch without rows leaves no source, so that a program's many helper processes do not.
    lazy: bool


def no_work_reason() -> str:
    if driver.is_installed():
        return f"The program launched no CUDA work while it was recorded. {_OTHER_RECORDERS}"
    return f"This machine has no NVIDIA driver, so there was no CUDA work to trace. {_OTHER_RECORDERS}"


class Stretch:
    """All times are on the clock of `time.perf_counter_ns`."""

    def __init__(
        self, channel: Channel, keys: Keys, nodes: GraphNodes, shared: Collection, start_ns: int
    ) -> None:
        source, options = local_source("recording", start_ns), shared.options
        source.pid, source.window_start_ns, source.lost, source.keep_ns = channel.pid, 0, 0, options.keep_ns
        source.details = {"frame_on": options.frame_on} if options.frame_on else {}
        self.stream = Stream(keys, nodes, options, start_ns)
        self._sink = Sink(shared.root, source, shared.lazy)
        self._channel, self._keys, self._shared = channel, keys, shared
        self._losses_before = self._losses()
        self._cupti_path: str | None = None
        self._writer = ThreadPoolExecutor(1, "gpugauge writer")
        self._writing: Future[None] | None = None
        self._part_ns = self._settled_ns = 0

    def add(self, heard: Decoded, settled_ns: int, end_ns: int | None) -> None:
        """Take a round's rows, as `Stream.rows` does. They are written while the next round is decoded."""
        stream, header, now_ns = self.stream, self._channel.header, time.perf_counter_ns()
        if header.cupti_version:
            self._cupti_path = self._cupti_path or self._channel.mapped_cupti()
        stream.stacks.folders = program_folders(self._keys.facts.get("script"))
        batches = list(stream.rows(heard, settled_ns, header, end_ns))
        used = [self._keys.devices[index] for index in sorted(stream.devices & self._keys.devices.keys())]
        batches.append(_telemetry(used, end_ns or now_ns))
        warnings = set[str]()
        for device in used if self._shared.options.counters else ():
            warnings |= self._shared.samplers.store(device, self._cupti_path, self._sink, end_ns)

        self.finish_writing()
        self._describe(used, warnings)
        is_due = end_ns is None and now_ns - self._part_ns >= PART_EVERY_NS
        self._part_ns, self._settled_ns = now_ns if is_due else self._part_ns, settled_ns
        self._writing = self._writer.submit(self._write, batches, stream.covered_ns if is_due else None)

    def finish_writing(self) -> None:
        """Raises whatever went wrong in that."""
        if self._writing is not None:
            self._writing.result()

    def close(self, end_ns: int) -> None:
        """For after the last `add`."""
        self.finish_writing()
        self._writer.shutdown()
        stream, sink, source, header = self.stream, self._sink, self._sink.source, self._channel.header
        orderly, unrecorded = bool(header.ended_ns or stream.stop_ns), stream.unrecorded_launches()
        if unrecorded and orderly:
            unrecorded += " The GPU faulted or had not finished them, or another profiler took CUPTI."
        elif unrecorded:
            unrecorded += " The process was killed, or crashed."
        source.warnings += filter(
            None, [unrecorded, stream.unexplained_gaps.warning(), self._why_no_stacks()]
        )
        if source.lost:
            sink.begin()
        if sink.rows["work"] >= _FEWEST_FOR_OVERHEAD and source.devices:
            cupti = self._cupti_path or "", header.cupti_version, source.api_version
            wanted = self._shared.options.wanted
            self._shared.overheads.fill_in(source, Tracing(wanted, *cupti, source.devices[0].uuid or ""))
        # After a kill, the GPU's time since its last records is unknown, and not idle.
        known_until_ns = end_ns if orderly or not source.lost else min(end_ns, self._settled_ns)
        sink.close(max(known_until_ns, stream.last_work_ns), complete=orderly and not unrecorded)

    def abandon(self, cause: str) -> None:
        """Close the source as incomplete, as far as that still works."""
        self._writer.shutdown()
        self._sink.source.warnings.append(f"The recording ended early: {cause}")
        self._sink.source.no_work_reason = None if self._sink.rows["work"] else cause
        with suppress(Exception):
            self._sink.begin()
            self._sink.close(self.stream.covered_ns, complete=False)

    def _write(self, batches: list[Batch], flush_until_ns: int | None) -> None:
        for batch in batches:
            self._sink.write(batch)
        if flush_until_ns is not None:
            self._sink.flush(flush_until_ns)

    def _describe(self, used: list[CudaDevice], warnings: set[str]) -> None:
        source, facts = self._sink.source, self._keys.facts
        source.program = program_name(facts["script"]) if "script" in facts else facts.get("program")
        source.processes = [Process(self._channel.pid, source.program)]
        source.rank, source.world_size = rank_and_world_size(facts)
        if "driver" in facts:
            source.api, source.api_version = "CUDA", facts["driver"]
            source.devices = [nvml.device(*device) for device in used]
        dropped_records, dropped_rows = np.subtract(self._losses(), self._losses_before).tolist()
        source.lost = self.stream.lost(dropped_records) + dropped_rows
        source.no_work_reason = None if self.stream.last_work_ns or source.lost else no_work_reason()
        source.warnings += sorted(warnings.difference(source.warnings))

    def _losses(self) -> tuple[int, int]:
        header = self._channel.header
        return header.lost, header.rings[Ring.ROWS].dropped

    def _why_no_stacks(self) -> str | None:
        if self._shared.options.light or not self._sink.rows["work"] or self._sink.rows["stacks"]:
            return None
        if not self._channel.header.subscribed:
            return (
                "There are no stacks, since another profiler has CUPTI's callbacks, as torch.profiler does "
                "once it has run. Record in a process in which it has not."
            )
        is_python = "script" in self._keys.facts
        return (
            "There are no stacks: gpugauge reads those of CPython 3.10 to 3.14, with the GIL."
            if is_python
            else None
        )


def _telemetry(used: list[CudaDevice], time_ns: int) -> Batch:
    readings = [(each.index, *pair) for each in used for pair in nvml.read_all(each.uuid).items()]
    devices, names, values = zip(*readings, strict=True) if readings else ((), (), ())
    rows = {
        "device": column(np.array(devices, np.int32)),
        "time_ns": column(np.full(len(names), time_ns)),
        "name": labels_from(np.arange(len(names)), names),
        "value": column(np.array(values, np.float64)),
    }
    return Batch("telemetry", pa.table(rows))
