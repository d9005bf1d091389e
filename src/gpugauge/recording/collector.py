"""The collector: reads processes' probes and graphics layers from outside, and writes their capture.

`gpugauge run` is one itself. `gg.record` starts this module as a program.
"""

import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Self

from gpugauge.backends.cuda.plan import probe_settings
from gpugauge.capture import layout
from gpugauge.layers.records import RING_SUFFIX
from gpugauge.probe.channel import Channel, Inbox, remove_private_folder
from gpugauge.recording.counters import Samplers
from gpugauge.recording.graphics.reader import LayerReader
from gpugauge.recording.probe_reader import ProbeReader
from gpugauge.recording.settings import PAUSED, Options
from gpugauge.recording.source import ProcessSource, Shared
from gpugauge.recording.writer import PART_EVERY_NS, report_fault

# The rings hold a tenth of a second of the fastest program.
_READ_EVERY_S = 0.01
# A worker that was told to end as the program did needs a moment to save its records.
_GRACE_S = 1.0
_MOST_THREADS = 8
# In a round, what has been read of a process is decoded and stored.
_ROUND_EVERY_NS = 240_000_000


class RecordedProcess:
    """A process is heard through its probe, its graphics layers, or both. Either may begin at any time.

    Each window in which the recording is on becomes a source, so that a pause is not idle time.
    """

    def __init__(self, pid: int, shared: Shared) -> None:
        self.pid, self._shared = pid, shared
        self.probe: ProbeReader | None = None
        self.layer: LayerReader | None = None
        self.replaced = False  # by another program, through exec
        self._source: ProcessSource | None = None
        self._gone_ns = 0  # when it was seen to have ended
        self._round_ns = time.perf_counter_ns()

    @property
    def has_backlog(self) -> bool:
        return bool(self.probe and self.probe.has_backlog)

    def has_followed(self, on: bool) -> bool:
        """Whether it has followed the switch: if `on`, it is traced, and else its last source is closed."""
        return (self._source is not None) == on and not (on and self.probe and not self.probe.has_followed)

    def fits_probe(self, channel: Channel) -> bool:
        """Whether a new channel is this program's, and not that of one which has replaced it through exec."""
        left = self.layer and self.layer.has_ended() and not channel.has_ended()
        return channel.pid == self.pid and not self.probe and not left

    def fits_layer(self, layer: LayerReader) -> bool:
        """The same for a new layer."""
        left = self.replaced or (self.probe and 0 < self.probe.channel.header.ended_ns < layer.opened_ns)
        return layer.pid == self.pid and not self.layer and not left

    def add_probe(self, channel: Channel) -> None:
        probe = ProbeReader(channel, self._shared.options)
        if probe.is_on:
            self._open(channel.header.opened_ns)
        self.probe = probe

    def add_layer(self, layer: LayerReader, on_since_ns: int | None) -> None:
        self.layer = layer
        if on_since_ns is not None:
            self._open(on_since_ns)

    def advance(self, on: bool) -> bool:
        """Follow the switch, and store what is due. Gives whether more is waiting.

        After a fault, graphics work is tried alone, since CUDA's may be what cannot be traced.
        """
        try:
            self._follow(on)
            self._store_if_due()
        except Exception as error:
            if self._source:
                self._source.abandon(error)
            else:
                report_fault(error)
            self._source = None
            self.release(keep_layer=bool(self.probe))
        return bool(self.probe or self.layer) and (self.has_backlog or bool(self._gone_ns))

    def release(self, keep_layer: bool = False) -> None:
        """Stop hearing of the process."""
        if self.probe:
            self.probe.release()
        if self.layer and not keep_layer:
            self.layer.release()
        self.probe, self.layer = None, self.layer if keep_layer else None

    def _open(self, start_ns: int) -> None:
        self._source = self._source or ProcessSource(self.pid, self._shared, start_ns)

    def _follow(self, on: bool) -> None:
        probe, layer = self.probe, self.layer
        if self.replaced or (probe and probe.channel.has_ended()) or (layer and layer.has_ended()):
            self._gone_ns = self._gone_ns or time.perf_counter_ns()
        if on and not self._gone_ns:
            self._open(time.perf_counter_ns())
        if self._source:
            self._source.follow(probe, layer, on)

    def _store_if_due(self) -> None:
        probe, stop_ns = self.probe, self._source and self._source.stop_ns
        # A data loader's many workers have only scopes, which can wait for the next part.
        has_work = self.layer or (probe and probe.channel.header.cupti_version)
        if self.has_backlog:
            self._round(None)
        elif self._gone_ns and (not probe or probe.read_ns > self._gone_ns):
            self._round(stop_ns or (probe and probe.channel.header.ended_ns) or self._gone_ns)
            self.release()
        elif stop_ns and (not probe or probe.has_stopped(stop_ns)):
            self._round(stop_ns)
        elif time.perf_counter_ns() - self._round_ns >= (_ROUND_EVERY_NS if has_work else PART_EVERY_NS):
            self._round(None)

    def _round(self, end_ns: int | None) -> None:
        self._round_ns = time.perf_counter_ns()
        if self._source:
            self._source.store(end_ns)
            self._source = self._source if end_ns is None else None
            return
        # What comes during a pause makes no rows, but later rows refer to it.
        if self.probe:
            self.probe.take(everything=False)
        if self.layer:
            self.layer.skip()


class Collector:
    """Listens in `folder` while it is entered. Its owner calls `poll` again and again, and at last `finish`.

    Unless it `keeps_empty` ones, a process without rows leaves no source, as a program's many helpers do not.
    """

    def __init__(
        self, root: Path, options: Options, folder: Path, on: bool = True, keeps_empty: bool = False
    ) -> None:
        self.processes: list[RecordedProcess] = []
        self.has_heard = False
        self._options, self._folder = options, folder
        self._samplers = Samplers(lambda: [probe.channel.pid for probe in self._probes() if probe.uses_cuda])
        self._shared = Shared(root, options, self._samplers, [], keeps_empty)
        self._inbox = Inbox(folder)
        self._wake, self._has_read = threading.Event(), threading.Event()
        self._reading = True
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "gpugauge")
        self._reader = threading.Thread(target=self._keep_reading, name="gpugauge reader", daemon=True)
        self.turn(on)

    def __enter__(self) -> Self:
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._reading = False
        self._wake.set()
        self._reader.join()
        self._pool.shutdown()
        self._inbox.close()
        self._samplers.close()
        for process in self.processes:
            process.release()

    def finish(self) -> None:
        """Close every source. A process that outlives the program is recorded no further."""
        deadline = time.monotonic() + _GRACE_S
        self.poll()
        while self.processes and time.monotonic() < deadline:
            self.poll()
        self.turn(False)
        while not self.has_followed():
            self.poll()
        root = self._shared.root
        for source, tracing in self._shared.without_overhead:
            source.launch_overhead_ns = tracing.known_overhead_ns() or tracing.measure_overhead_ns()
            if source.launch_overhead_ns is None:
                break
            with suppress(OSError):
                if (root / layout.SOURCES / f"{source.id}.json").exists():  # `--keep` may have dropped it
                    layout.write_source(root, source)

    def turn(self, on: bool) -> None:
        """Switch the recording on or off, for processes that are yet to come too."""
        if on and self._options.counters:
            self._samplers.start(self._options.gpus_in_use)
        self.on, self._turned_ns = on, time.perf_counter_ns()
        # On a full disk, a new process starts with the earlier settings, and is then switched like the rest.
        settings = self._folder / "settings"
        tolerant = suppress(OSError) if settings.exists() else nullcontext()
        with tolerant, layout.atomically(settings) as partial:
            partial.write_bytes(bytes(probe_settings(self._options.wanted if on else PAUSED)))

    def has_followed(self) -> bool:
        return all(process.has_followed(self.on) for process in self.processes)

    def poll(self) -> None:
        """Store what has come, and wait for the next read. That comes at once if more is waiting."""
        self._has_read.clear()
        self._take_up_arrivals()
        # One thread keeps up with over a million kernels a second. Several ranks can make more than that.
        behind = len(self.processes) > 1 and any(process.has_backlog for process in self.processes)
        each = self._pool.map if behind else map
        busy = list(each(lambda process: process.advance(self.on), self.processes))
        self.processes = [process for process in self.processes if process.probe or process.layer]
        if not self.on and self.has_followed():
            self._samplers.close()
        if any(busy):
            self._wake.set()
        self._has_read.wait(1.0)

    def _take_up_arrivals(self) -> None:
        # In this order, a layer that started before its process's probe is found first.
        channels, known = self._inbox.arrivals(), {each.layer.path for each in self.processes if each.layer}
        for path in sorted(set(self._folder.glob(f"*{RING_SUFFIX}")) - known):
            layer = LayerReader(path)
            process = next((each for each in self.processes if each.fits_layer(layer)), None)
            (process or self._new_process(layer.pid)).add_layer(layer, self._turned_ns if self.on else None)
        for channel in channels:
            for earlier in self.processes:
                earlier.replaced |= earlier.pid == channel.pid and bool(earlier.probe)
            process = next((each for each in self.processes if each.fits_probe(channel)), None)
            (process or self._new_process(channel.pid)).add_probe(channel)

    def _new_process(self, pid: int) -> RecordedProcess:
        # The list is replaced and never changed, since the reader goes through it meanwhile.
        self.processes, self.has_heard = [*self.processes, RecordedProcess(pid, self._shared)], True
        return self.processes[-1]

    def _probes(self) -> list[ProbeReader]:
        return [probe for process in self.processes if (probe := process.probe)]

    def _keep_reading(self) -> None:
        while self._reading:
            for probe in self._probes():
                probe.read()
            self._has_read.set()
            self._wake.wait(_READ_EVERY_S)
            self._wake.clear()


def _serve_one_block() -> None:
    """Collect for the `gg.record` block of the parent process, until that ends or the process does."""
    parent = os.getppid()
    root, folder, options = json.loads(sys.stdin.readline() or sys.exit())
    with Collector(Path(root), Options(**options), Path(folder), keeps_empty=True) as collector:
        print("listening", flush=True)
        while collector.processes or (not collector.has_heard and os.getppid() == parent):
            collector.poll()
        collector.finish()
    remove_private_folder(Path(folder))
    os._exit(0)  # the program is waiting, and nothing is left to clean up


if __name__ == "__main__":
    _serve_one_block()
