"""Reads the rings of a run's graphics processes, and writes a source for each."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns

from gpugauge.capture import layout
from gpugauge.capture.host import local_source
from gpugauge.layers.records import RING_SUFFIX, Ring
from gpugauge.model.errors import GaugeError
from gpugauge.recording.graphics.environment import layer_environment
from gpugauge.recording.sink import Sink

# A ring holds about a second of the fastest program, and larger batches are quicker to decode.
_READ_EVERY_S = 0.2
_PART_EVERY_S = 0.9
_NOT_STARTED = "Vulkan and OpenGL calls were not recorded, because gpugauge's layer could not start: {}."
_NO_LIBPYTHON = (
    " It needs Python as a shared library, which on Debian and Ubuntu is the package libpython3.X."
)
_NO_WORK = "The program used {}, but gave the GPU no work through it while it was recorded."
_NO_TIMES = "The program gave the GPU work through {}, but the driver delivered no usable timestamps."


class GraphicsCollector:
    """`folder` is private to the run. Call `poll` often while the program runs, and then `close`."""

    def __init__(self, root: Path, folder: Path, on: bool, keep_ns: int | None) -> None:
        self._root, self._folder, self._keep_ns = root, folder / "layers", keep_ns
        self._processes: dict[Path, _Process] = {}
        self._on, self._since_ns, self._read_at = on, perf_counter_ns(), 0.0

    def environment(self, counters: Sequence[str]) -> dict[str, str]:
        """The variables to add to the program's. `counters` are presets and names."""
        self._folder.mkdir()
        return layer_environment(self._folder, os.environ, counters)

    def poll(self, on: bool) -> None:
        """Each stretch for which the recording is `on` becomes a source, so that a pause is not idle time."""
        if on == self._on and time.monotonic() - self._read_at < _READ_EVERY_S:
            return
        self._read(closing=self._on and not on)
        if on and not self._on:
            self._since_ns = perf_counter_ns()
        self._on = on

    def close(self) -> None:
        self._read(closing=True)
        self._on = False
        for process in self._processes.values():
            process.ring.close()
        for failed in self._folder.glob("*.failed"):
            source = local_source("recording")
            source.id, source.pid, source.program = layout.new_id(), int(failed.stem), None
            cause = failed.read_text(errors="replace")
            source.warnings = [_NOT_STARTED.format(cause) + _NO_LIBPYTHON * ("libpython" in cause)]
            source.processes, source.complete = [], True
            with suppress(OSError):
                layout.write_source(self._root, source)

    def _read(self, closing: bool) -> None:
        self._read_at = time.monotonic()
        for path in self._folder.glob(f"*{RING_SUFFIX}"):
            process = self._processes.get(path) or _Process(Ring(path), self._root, self._keep_ns)
            self._processes[path] = process
            ended = not process.ring.has_writer()
            if self._on:
                process.store(self._since_ns, final=closing or ended)
            else:
                process.rows.take_in(process.ring.read())
            if ended:
                self._processes.pop(path).ring.close()
                path.unlink()


class _Process:
    def __init__(self, ring: Ring, root: Path, keep_ns: int | None) -> None:
        from gpugauge.recording.graphics.process import ProcessRows  # most runs have no graphics

        self.ring, self._root, self._keep_ns = ring, root, keep_ns
        self.rows = ProcessRows()
        self._sink: Sink | None = None
        self._flushed_at = time.monotonic()
        self._failed = False

    def store(self, since_ns: int, final: bool) -> None:
        """A fault, such as a full disk, ends this process's recording, and nothing else."""
        records = self.ring.read()
        if self._failed:
            return
        if self._sink is None:
            source = local_source("recording")
            assert source.clock is not None and source.clock.origin_unix_ns is not None
            source.clock.origin_unix_ns -= source.clock.origin_ns - since_ns
            source.clock.origin_ns, source.keep_ns = since_ns, self._keep_ns
            self._sink = Sink(self._root, source, lazy=True)
            self.rows.begin(since_ns)
        sink = self._sink
        try:
            batches = list(self.rows.rows(records, final))
            self._describe(sink)
            for batch in batches:
                sink.write(batch)
            if final:
                self._finish(sink)
            elif time.monotonic() - self._flushed_at >= _PART_EVERY_S:
                self._flushed_at = time.monotonic()
                sink.flush(self.rows.last_ns)
        except Exception as error:
            self._failed = True
            cause = str(error) if isinstance(error, GaugeError | OSError) else repr(error)
            with suppress(Exception):
                self._describe(sink)
                sink.source.warnings.append(f"The recording ended early: {cause}")
                sink.begin()
                sink.close(self.rows.last_ns, complete=False)

    def _describe(self, sink: Sink) -> None:
        self.rows.describe(sink.source)
        sink.source.window_start_ns = max((self.rows.first_ns or 0) - sink.origin_ns, 0)

    def _finish(self, sink: Sink) -> None:
        source, self._sink = sink.source, None
        if sink.rows["frame_counters"]:
            sink.write(self.rows.counters())
        if not sink.rows["work"]:
            source.no_work_reason = (
                None if source.warnings else (_NO_TIMES if source.lost else _NO_WORK).format(source.api)
            )
        if source.warnings or source.lost:
            sink.begin()
        sink.close(self.rows.last_ns, complete=True)
