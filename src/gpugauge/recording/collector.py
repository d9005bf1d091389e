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
from gpugauge.probe.channel import Inbox, remove_private_folder
from gpugauge.recording.counters import Samplers
from gpugauge.recording.graphics.reader import LayerReader
from gpugauge.recording.probe_reader import ProbeReader
from gpugauge.recording.process import RecordedProcess
from gpugauge.recording.settings import PAUSED, Options
from gpugauge.recording.source import Shared

# The rings hold a tenth of a second of the fastest program.
_READ_EVERY_S = 0.01
# A worker that was told to end as the program did needs a moment to save its records.
_GRACE_S = 1.0
_MOST_THREADS = 8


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
        self._samplers = Samplers(
            lambda: [p.channel.pid for p in self._probes() if p.channel.header.cupti_version]
        )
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
        for source, tracing in self._shared.without_overhead:
            source.launch_overhead_ns = tracing.known_overhead_ns() or tracing.measure_overhead_ns()
            if source.launch_overhead_ns is None:
                break
            if (
                self._shared.root / layout.SOURCES / f"{source.id}.json"
            ).exists():  # unless --keep dropped it
                with suppress(OSError):
                    layout.write_source(self._shared.root, source)

    def turn(self, on: bool) -> None:
        """Switch the recording on or off, for processes that are yet to come too."""
        if on and self._options.counters:
            self._samplers.start(self._options.gpus_in_use)
        self.on, self._turned_ns = on, time.perf_counter_ns()
        # On a full disk, a new process starts with the earlier settings, and is then switched like the rest.
        settings = self._folder / "settings"
        with (
            suppress(OSError) if settings.exists() else nullcontext(),
            layout.atomically(settings) as partial,
        ):
            partial.write_bytes(bytes(probe_settings(self._options.wanted if on else PAUSED)))

    def has_followed(self) -> bool:
        """Whether every process has followed the last turn. After a stop, their sources are then closed."""
        return all(process.has_followed(self.on) for process in self.processes)

    def poll(self) -> None:
        """Store what has come. Unless more is waiting, it takes at least as long as from read to read."""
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
