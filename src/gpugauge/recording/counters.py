"""Runs a sampler of counters for each GPU that is in use, and turns its samples into rows."""

import json
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.backends.cuda import driver, nvml
from gpugauge.backends.cuda.counters import sampler
from gpugauge.columns.arrow import column
from gpugauge.model.errors import GaugeError
from gpugauge.model.tables import SAMPLED_COUNTERS, Batch
from gpugauge.probe.channel import CudaDevice
from gpugauge.recording.overhead import helper_command
from gpugauge.recording.writer import LiveWriter

Samples = NDArray[np.void]

# Each sample costs the host 70 to 110 µs. This still resolves kernels of 100 µs that run many times.
INTERVAL_NS = 600_000
_START_S, _CATCH_UP_S = 30.0, 1.0
# Samples come ten times a second, and wait for the program's first work to be heard of.
_MOST_DELIVERIES = 256
# A GPU that has had no work this long after another's first is left to others, who may want its counters.
_UNUSED_S = 10.0


class Sampler:
    """Runs the process that samples one GPU, and keeps its samples until they are taken."""

    def __init__(self, uuid: str, interval_ns: int = INTERVAL_NS, cupti_path: str | None = None) -> None:
        self.uuid = uuid
        self.error: str | None = None  # why it gives no samples, or no more
        self._interval_ns, self._until_ns = interval_ns, 0
        self._deliveries: deque[Samples] = deque(maxlen=_MOST_DELIVERIES)
        self._started = threading.Event()
        command, environment = helper_command(sampler.__name__, str(interval_ns), cupti_path or "")
        environment["CUDA_VISIBLE_DEVICES"] = f"GPU-{uuid}"
        # In a session of its own it outlives Ctrl+C. It ends with its input, so also if we are killed.
        self._process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.pid = self._process.pid
        self._reader = threading.Thread(target=self._read, name="gpugauge sampler", daemon=True)
        self._reader.start()

    def wait_until_started(self) -> bool:
        """Gives whether it could start."""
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
        # CUPTI can also give a sample before all its parts have come, with values that cannot be.
        is_possible = np.fmax(samples["warps_active"], samples["sm_active"]) < 1.05
        whole: Samples = samples[(length_ns > 0) & (length_ns < 2 * self._interval_ns) & is_possible]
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
            if greeting.get("started"):
                rest = b""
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
    """The samplers of one collector. Each sample is stored once, so the ranks on a GPU share its sampler."""

    def __init__(self, cuda_pids: Callable[[], Iterable[int]]) -> None:
        """`cuda_pids` gives the recorded processes that have started CUDA."""
        self._of_gpu: dict[str, Sampler] = {}
        self._first_work: dict[str, float] = {}  # when each GPU was first seen to be used
        self._cuda_pids, self._own_pids = cuda_pids, set[int]()
        self._lock = threading.Lock()

    def start(self, uuids: Sequence[str]) -> None:
        """Start to sample these GPUs or, without any, those that the program may use, and wait for that."""
        for early in [Sampler(uuid) for uuid in uuids or self._likely_gpus() if uuid not in self._of_gpu]:
            if early.wait_until_started():
                self._of_gpu[early.uuid] = early
            else:  # `store` tries again, with the program's CUPTI
                early.close()

    def store(
        self, device: CudaDevice, cupti_path: str | None, writer: LiveWriter, until_ns: int | None
    ) -> set[str]:
        """Write the device's new samples, and with `until_ns` all up to then. Gives its warnings."""
        with self._lock:
            if device.uuid not in self._of_gpu:
                self._of_gpu[device.uuid] = Sampler(device.uuid, INTERVAL_NS, cupti_path)
            own = self._of_gpu[device.uuid]
            samples = own.take(until_ns)
            self._first_work.setdefault(device.uuid, time.monotonic())
            if time.monotonic() - min(self._first_work.values()) > _UNUSED_S:
                for uuid in self._of_gpu.keys() - self._first_work.keys():
                    self._of_gpu.pop(uuid).close()
            is_shared = self._has_strangers(device.uuid)
        writer.write(counter_rows(samples[samples["start_ns"] >= writer.origin_ns], device.index))
        if own.error:
            return {f"The counters of GPU {device.index} are missing. {own.error}"}
        if is_shared:
            return {f"Another process had GPU {device.index} open. Its counters include whatever that ran."}
        return set()

    def close(self) -> None:
        self._first_work.clear()
        while self._of_gpu:
            self._of_gpu.popitem()[1].close()

    def _likely_gpus(self) -> list[str]:
        """The only visible GPU. Of several, the idle ones before the program starts CUDA, then the others."""
        try:
            driver.initialise()
            uuids = list(map(driver.device_uuid, range(driver.device_count())))
        except GaugeError:
            return []
        has_started = any(self._cuda_pids())
        return [uuid for uuid in uuids if len(uuids) == 1 or bool(nvml.processes(uuid)) == has_started]

    def _has_strangers(self, uuid: str) -> bool:
        listed = nvml.processes(uuid).keys()
        self._own_pids.update(self._cuda_pids())  # NVML lists one that has ended until its memory is freed
        # In a container, NVML's ids may be the host's, and then only their number can be compared.
        return bool(listed - self._own_pids) if listed & self._own_pids else len(listed) > len(self._own_pids)


def counter_rows(samples: Samples, device: int) -> Batch:
    rows = {name: column(samples[name]) for name in ("start_ns", "end_ns")}
    rows["device"] = column(np.full(len(samples), device, np.int32))
    for name in SAMPLED_COUNTERS:
        # Digits beyond the counters' precision would take most of the room on disk.
        values = np.round(samples[name], -3 if name.endswith("_bytes") else 3).astype(np.float32)
        rows[name] = column(values, ~np.isfinite(values))
    return Batch("device_counters", pa.table(rows))
