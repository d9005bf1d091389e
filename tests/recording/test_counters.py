import sys

import pytest

from gpugauge.backends.cuda.counters.sampler import one_pass
from gpugauge.capture.host import local_source
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.tables import SAMPLED_COUNTERS
from gpugauge.probe.channel import CudaDevice
from gpugauge.recording import counters
from gpugauge.recording.writer import LiveWriter
from tests.probe import stand_in

# In place of the sampler: 100 samples in two writes that split one, after a first that began long before.
# One of them is torn.
SAMPLES = """
import os, sys, numpy as np
from gpugauge.backends.cuda.counters.sampler import SAMPLE
print('{"started": true}', flush=True)
samples, interval_ns = np.zeros(101, SAMPLE), int(sys.argv[1])
samples["end_ns"] = 10**9 + interval_ns * np.arange(101)
samples["start_ns"][1:] = samples["end_ns"][:-1]
samples["sm_active"], samples["dram_read_bytes"], samples["nvlink_read_bytes"] = 0.5, 2 * interval_ns, np.nan
samples["warps_active"][50] = 1.7
for piece in (samples.tobytes()[:1000], samples.tobytes()[1000:]):
    os.write(1, piece)
sys.stdin.read()
"""
LAST_NS = 10**9 + 100 * counters.INTERVAL_NS


@pytest.fixture
def started(monkeypatch):
    """The commands of the samplers that were started."""
    commands, real = [], counters.helper_command

    def command(module, *arguments):
        commands.append([sys.executable, "-c", SAMPLES, *arguments])
        return commands[-1], real(module)[1]

    monkeypatch.setattr(counters, "helper_command", command)
    return commands


def test_ranks_on_one_gpu_share_a_sampler_and_no_sample_is_stored_twice(tmp_path, started):
    samplers = counters.Samplers(lambda: [7, 8])
    for index in (0, 3):
        sink = LiveWriter(tmp_path, local_source("recording", 1))
        assert samplers.store(CudaDevice(index, "H100", "same", 0), None, sink, LAST_NS) == set()
        sink.close(LAST_NS, complete=True)
    samplers.close()
    rows = CaptureReader(tmp_path).table("device_counters").to_pydict()
    assert (len(started), rows["sm_active"], set(rows["nvlink_read_bytes"])) == (1, [0.5] * 99, {None})


def test_a_stranger_on_the_gpu_is_told_by_its_id_or_in_a_container_by_the_count(
    tmp_path, started, monkeypatch
):
    samplers, sink = counters.Samplers(lambda: [7, 9]), LiveWriter(tmp_path, local_source("recording", 1))
    for processes, expected in (({7}, 0), ({7, 8}, 1), ({101, 102}, 0), ({101, 102, 103}, 1)):
        monkeypatch.setattr(counters.nvml, "processes", lambda _, found=processes: dict.fromkeys(found))
        assert len(samplers.store(CudaDevice(0, "H100", "a", 0), None, sink, None)) == expected
    samplers.close()


def test_of_several_gpus_the_idle_ones_are_sampled_from_the_start_until_they_prove_unused(
    tmp_path, started, monkeypatch
):
    for name, answer in {"initialise": lambda: None, "device_count": lambda: 3, "device_uuid": str}.items():
        monkeypatch.setattr(counters.driver, name, answer)
    monkeypatch.setattr(counters.nvml, "processes", lambda uuid: {5: 0} if uuid == "0" else {})
    monkeypatch.setattr(counters, "_UNUSED_S", -1)
    closed, close = [], counters.Sampler.close
    monkeypatch.setattr(counters.Sampler, "close", lambda own: (closed.append(own.uuid), close(own)))
    samplers, writer = counters.Samplers(list), LiveWriter(tmp_path, local_source("recording", 1))
    samplers.start([])
    samplers.store(CudaDevice(0, "H100", "2", 0), None, writer, LAST_NS)
    assert (len(started), closed) == (2, ["1"])
    samplers.close()


def test_a_chip_gets_the_counters_that_it_can_sample_at_little_cost():
    assert set(SAMPLED_COUNTERS) - set(one_pass("GH100")[1]) == {"fp32_active"}
    assert set(SAMPLED_COUNTERS) - set(one_pass("GA100")[1]) == {"l1_active"}


def test_without_counters_the_recording_goes_on_and_says_why(tmp_path):
    run = stand_in.recorded(tmp_path, "for _ in range(10): add()", "--counters")
    summary = run.capture.summary()
    assert (run.status, summary.work_count, summary.devices[0].counters) == (0, 10, None)
    assert "The counters of GPU 0 are missing. Counters need CUPTI 12.6 or later" in summary.warnings[0]
