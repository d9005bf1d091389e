"""Runs a sampler of counters for each GPU that is in use, and turns its samples into rows."""

import json
import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.backends.cuda import driver, nvml
from gpugauge.backends.cuda.counters import sampler
from gpugauge.columns.arrow import column
from gpugauge.model.errors import UnavailableError
from gpugauge.model.tables import SAMPLED_COUNTERS, Batch
from gpugauge.probe.keys import CudaDevice
from gpugauge.recording.overhead import helper_command
from gpugauge.recording.writer import LiveWriter

Samples = NDArray[np.void]

# Each sample costs the host some 80 µs. This still resolves kernels of 100 µs, where they run many times.
INTERVAL_NS = 400_000
_START_S, _CATCH_UP_S = 30.0, 1.0
# Many seconds' worth, for a process whose first work has not been heard of yet.
_MOST_DELIVERIES = 256


class Sampler:
    """The process that samples one GPU. Without a `uuid`, that is the only GPU that CUDA shows."""

    def __init__(
        self, uuid: str | None, interval_ns: int = INTERVAL_NS, cupti_path: str | None = None
    ) -> None:
        self.uuid = uuid
        self.error: str | None = None  # why it gives no samples, or no more
        self._interval_ns, self._until_ns = interval_ns, 0
        self._deliveries: deque[Samples] = deque(maxlen=_MOST_DELIVERIES)
        self._started = threading.Event()
        command, environment = helper_command(sampler.__name__, str(interval_ns), cupti_path or "")
        environment |= {"CUDA_VISIBLE_DEVICES": f"GPU-{uuid}"} if uuid else {}
        # In a session of its own it outlives Ctrl+C. It ends with its input, so also if we are killed.
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._read, name="gpugauge sampler", daemon=True)
        self._reader.start()

    def wait_until_started(self) -> bool:
        """Gives whether it samples."""
        return self._started.wait(_START_S) and not self.error

    def take(self, until_ns: int | None = None) -> Samples:
        """The samples that have come since the last call. It waits a little for those until `until_ns`."""
        if until_ns is not None and self.wait_until_started():
            deadline = time.monotonic() + _CATCH_UP_S
            while self._until_ns < until_ns and not self.error and time.monotonic() < deadline:
                time.sleep(0.005)
        deliveries = [self._deliveries.popleft() for _ in range(len(self._deliveries))]
        samples = np.concatenate([np.empty(0, sampler.SAMPLE), *deliveries])
        # The first sample begins at some time long before, and so does the one after a full buffer.
        length_ns = samples["end_ns"] - samples["start_ns"]
        whole: Samples = samples[(length_ns > 0) & (length_ns < 2 * self._interval_ns)]
        return whole

    def close(self) -> None:
        """Once this returns, the counters are free for others."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_START_S)
        self._process.kill()
        self._process.wait()
        self._reader.join()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            greeting: dict[str, str] = next(
                (json.loads(line) for line in output if line.startswith(b"{")), {}
            )
            if "uuid" in greeting:
                self.uuid, rest = greeting["uuid"], b""
                self._started.set()
                while more := output.read1(1 << 20):  # type: ignore[attr-defined]
                    rest += more
                    samples = np.frombuffer(rest, sampler.SAMPLE, len(rest) // sampler.SAMPLE.itemsize)
                    rest = rest[samples.nbytes :]
                    self._deliveries.append(samples)
                    self._until_ns = int(samples["end_ns"].max(initial=self._until_ns))
        self.error = greeting.get("error") or f"The sampler ended with status {self._process.wait()}."
        self._started.set()


class Samplers:
    """Those of one collector. Each sample is taken once, so the ranks on a GPU share its sampler."""

    def __init__(self, count_own: Callable[[], int]) -> None:
        """`count_own` gives the number of recorded processes that have started CUDA."""
        self._of_gpu: dict[str, Sampler] = {}
        self._count_own, self._most_own = count_own, 0
        self._lock = threading.Lock()

    def start_early(self, uuids: Sequence[str]) -> None:
        """Sample these GPUs from before the program's first work or, without any, the only GPU that there is.

        Among several, those that the program leaves alone must keep their counters for other users.
        """
        for early in [Sampler(None)] if not uuids and _has_one_gpu() else list(map(Sampler, uuids)):
            if early.wait_until_started() and early.uuid:
                self._of_gpu[early.uuid] = early
            else:  # it is tried again with the program's CUPTI
                early.close()

    def store(
        self, device: CudaDevice, cupti_path: str | None, sink: LiveWriter, until_ns: int | None
    ) -> set[str]:
        """Write the device's new samples, and with `until_ns` all up to then. Gives its warnings."""
        with self._lock:
            if device.uuid not in self._of_gpu:
                self._of_gpu[device.uuid] = Sampler(device.uuid, INTERVAL_NS, cupti_path)
            own = self._of_gpu[device.uuid]
            samples = own.take(until_ns)
        sink.write(counter_rows(samples[samples["start_ns"] >= sink.origin_ns], device.index))
        if own.error:
            return {f"The counters of GPU {device.index} are missing. {own.error}"}
        # NVML's ids may be those of another namespace, and it lists a process until its memory is freed.
        listed, self._most_own = len(nvml.processes(device.uuid)), max(self._most_own, self._count_own())
        if listed > self._most_own:
            return {f"Another process had GPU {device.index} open. Its counters include whatever that ran."}
        return set()

    def close(self) -> None:
        while self._of_gpu:
            self._of_gpu.popitem()[1].close()


def _has_one_gpu() -> bool:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    with suppress(UnavailableError):
        return len(nvml.uuids() if chosen is None else chosen.split(",")) == 1 and driver.is_installed()
    return False


def counter_rows(samples: Samples, device: int) -> Batch:
    rows = {name: column(samples[name]) for name in ("start_ns", "end_ns")}
    rows["device"] = column(np.full(len(samples), device, np.int32))
    for name in SAMPLED_COUNTERS:
        # Digits beyond the counters' precision would take most of the room on disk.
        values = np.round(samples[name], -3 if name.endswith("_bytes") else 3).astype(np.float32)
        rows[name] = column(values, ~np.isfinite(values))
    return Batch("device_counters", pa.table(rows))
