"""The source of one process for one window of recording: its CUDA and graphics work on one timeline."""

import time
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.backends.cuda import nvml
from gpugauge.capture.host import local_source
from gpugauge.columns.arrow import column, integers, with_columns
from gpugauge.model.names import name_pattern
from gpugauge.model.source import Device, Process, Source
from gpugauge.model.tables import Batch
from gpugauge.recording.counters import Samplers
from gpugauge.recording.graphics.reader import LayerReader
from gpugauge.recording.overhead import Tracing
from gpugauge.recording.probe_reader import ProbeReader
from gpugauge.recording.settings import Options
from gpugauge.recording.writer import LiveWriter, no_work_reason

# With less work than this, what tracing adds is not worth measuring.
_FEWEST_FOR_OVERHEAD = 500


class Shared(NamedTuple):
    """What the processes of one collector have in common."""

    root: Path  # of the capture
    options: Options
    samplers: Samplers
    without_overhead: list[tuple[Source, Tracing]]  # closed sources for which that is yet to be measured
    keeps_empty: bool  # whether a process without any rows gets a source


class ProcessSource:
    """Joins the rows of the readers that have been added, and writes them, a round at a time.

    Times are on the clock of `time.perf_counter_ns`.
    """

    def __init__(self, pid: int, shared: Shared, start_ns: int) -> None:
        source, options = local_source("recording", start_ns), shared.options
        source.pid, source.window_start_ns, source.lost, source.keep_ns = pid, 0, 0, options.keep_ns
        source.program, source.processes = None, []  # until a reader tells
        source.details = {"frame_on": options.frame_on} if options.frame_on else {}
        self.stop_ns: int | None = None  # when the recording was switched off
        self._pid, self._shared = pid, shared
        self._probe: ProbeReader | None = None
        self._layer: LayerReader | None = None
        self._attributor = Attributor(start_ns, name_pattern(options.frame_on) if options.frame_on else None)
        self._devices: dict[Hashable, Device] = {}
        self._warnings: set[str] = set()  # of the counters
        self._first_ns = self._covered_ns = start_ns  # the rows so far are complete between these
        self._writer = LiveWriter(shared.root, source, lazy=not shared.keeps_empty)
        self._thread = ThreadPoolExecutor(1, "gpugauge writer")
        self._writing: Future[None] | None = None

    def follow(self, probe: ProbeReader | None, layer: LayerReader | None, on: bool) -> None:
        """Take up the readers that are new. Unless the recording is `on`, tell them all to stop."""
        if probe and not self._probe:
            probe.begin(self._attributor, self._writer.origin_ns)
        if layer and not self._layer:
            layer.begin(self._attributor, self._writer.origin_ns)
        self._probe, self._layer = probe, layer
        if not on or self.stop_ns:
            self.stop_ns = self.stop_ns or time.perf_counter_ns()
            for reader in self._readers():
                reader.stop(self.stop_ns)

    def store(self, end_ns: int | None = None) -> None:
        """Store a round's worth of what has come. With `end_ns`, store it all and close the source."""
        probe, layer, final = self._probe, self._layer, end_ns is not None
        heard = probe and probe.take(final)
        # Work can be attributed only once the scopes, marks and presents around its launch are known.
        if layer:
            layer.take(STILL_OPEN if final else probe.taken_ns if probe else time.perf_counter_ns())
        batches: list[Batch] = []
        if probe and heard:
            end_ns = end_ns and int(heard.rows["start_ns"].max(initial=end_ns))
            hold_from_ns = layer.covered_ns if layer and not final else STILL_OPEN
            rows = list(probe.rows(heard, hold_from_ns, end_ns))
            batches += self._renumbered(rows, [nvml.device(*device) for device in probe.devices])
            for device in probe.devices if self._shared.options.counters else ():
                device = device._replace(index=self._devices[device.uuid].index)
                self._warnings |= self._shared.samplers.store(device, probe.cupti_path, self._writer, end_ns)
        if layer:
            batches += self._renumbered(layer.rows(has_scopes=bool(probe), final=final), layer.devices)
        self._covered_ns = min(reader.covered_ns for reader in self._readers())
        batches += self._attributor.retire(STILL_OPEN if final else self._covered_ns)

        self._finish_writing()
        self._describe()
        self._writing = self._thread.submit(self._write, batches, None if final else self._known_until_ns())
        if not (probe and probe.has_backlog) or final:  # else the next round is decoded meanwhile
            self._finish_writing()
        if probe:
            probe.check()
        if end_ns is not None:
            self._close(end_ns)

    def abandon(self, error: Exception) -> None:
        self._thread.shutdown()
        self._writer.abandon(error, self._known_until_ns())

    def _close(self, end_ns: int) -> None:
        self._thread.shutdown()
        probe, layer, writer, source = self._probe, self._layer, self._writer, self._writer.source
        has_stacks = bool(writer.rows["stacks"])
        self._covered_ns, complete = probe.close(end_ns, has_stacks) if probe else (end_ns, True)
        if layer and probe and probe.uses_cuda:  # the window goes on, so work that was never read is a loss
            layer.last_ns = self._covered_ns
        self._describe()
        if layer and writer.rows["frame_counters"]:
            writer.write(layer.counters())
        if source.lost or source.warnings:
            writer.begin()
        options = self._shared.options
        # What --torch adds depends on the operators, so the figure is unknown then.
        if probe and probe.devices and writer.rows["work"] >= _FEWEST_FOR_OVERHEAD and not options.torch:
            cupti = probe.channel.header.cupti_version, probe.cupti_path or ""
            tracing = Tracing(int(options.wanted), *cupti, probe.devices[0].uuid)
            source.launch_overhead_ns = tracing.known_overhead_ns()
            if source.launch_overhead_ns is None:
                self._shared.without_overhead.append((source, tracing))
        writer.close(self._known_until_ns(), complete)

    def _readers(self) -> list[LayerReader | ProbeReader]:
        return [reader for reader in (self._layer, self._probe) if reader is not None]

    def _only_graphics(self) -> LayerReader | None:
        """The layer, if only it has had work. Idle time is then known from its first work to its last."""
        has_work = self._layer and self._layer.first_ns
        return self._layer if has_work and not (self._probe and self._probe.uses_cuda) else None

    def _known_until_ns(self) -> int:
        return layer.last_ns if (layer := self._only_graphics()) else self._covered_ns

    def _renumbered(self, batches: Iterable[Batch], devices: list[Device]) -> Iterator[Batch]:
        """A reader's rows, with the source's number for each of the reader's `devices`."""
        moved = {device.index: index for device in devices if (index := self._index(device)) != device.index}
        for table, rows in batches:
            if moved and "device" in rows.column_names:
                own = integers(rows["device"])
                new = np.select([own == each for each in moved], list(moved.values()), own)
                rows = with_columns(rows, device=column(new, new < 0))
            yield Batch(table, rows)

    def _index(self, device: Device) -> int:
        """CUDA and each graphics API number the GPUs in their own way. A GPU keeps its number if it can."""
        if (key := device.uuid or device) not in self._devices:
            taken = [each.index for each in self._devices.values()]
            self._devices[key] = replace(device, index=max(taken) + 1) if device.index in taken else device
        return self._devices[key].index

    def _write(self, batches: list[Batch], known_until_ns: int | None) -> None:
        for batch in batches:
            self._writer.write(batch)
        if known_until_ns is not None:
            self._writer.flush_if_due(known_until_ns)

    def _finish_writing(self) -> None:
        """Wait for the last round's rows to be written, and raise if that failed."""
        if self._writing is not None:
            self._writing.result()

    def _describe(self) -> None:
        probe, layer, source = self._probe, self._layer, self._writer.source
        source.api, source.api_version, source.lost, source.warnings = None, None, 0, []
        for reader in self._readers():
            reader.describe(source)
        source.warnings += sorted(self._warnings)
        source.processes = [Process(self._pid, source.program)]
        source.devices = sorted(self._devices.values(), key=lambda device: device.index)
        if self._writer.rows["work"] or (probe and probe.stream.last_work_ns):
            source.no_work_reason = None
        elif layer:
            source.no_work_reason = layer.no_work_reason()
        else:
            source.no_work_reason = None if source.lost else no_work_reason()
        first_ns = layer.first_ns if layer else 0
        if probe and not self._only_graphics():
            first_ns = min(first_ns or STILL_OPEN, probe.stream.start_ns)
        if first_ns != self._first_ns:  # at other times, only `--keep` moves the window's start
            self._first_ns, source.window_start_ns = first_ns, max(first_ns - self._writer.origin_ns, 0)
