import json
from types import SimpleNamespace

import pynvml
import pytest

from gpugauge.backends.cuda import nvml
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import Source
from gpugauge.recording import counters
from tests.analysis import programs
from tests.recording.test_counters import started  # noqa: F401

ANSWERS = {
    "nvmlInit": None,
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetHandleByIndex": 1,
    "nvmlDeviceGetHandleByUUID": 1,
    "nvmlDeviceGetUUID": "GPU-top",
    "nvmlDeviceGetName": "NVIDIA H100",
    "nvmlDeviceGetUtilizationRates": SimpleNamespace(gpu=100),
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(used=1 << 30, total=80 << 30),
    "nvmlDeviceGetClockInfo": 1400,
    "nvmlDeviceGetCurrentClocksEventReasons": 4,
    "nvmlDeviceGetComputeRunningProcesses": [SimpleNamespace(pid=7, usedGpuMemory=1 << 29)],
    "nvmlSystemGetProcessName": "/home/kim/env/bin/python --key=secret/x",
}


@pytest.fixture
def gpu(monkeypatch):
    """NVML as it answers for one GPU. What is not listed, such as the power, it does not give."""
    for name, answer in ANSWERS.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    yield
    nvml._handle.cache_clear()


def test_a_reading_has_counters_beside_what_nvml_gives(cli, gpu, started, monkeypatch):  # noqa: F811
    take = counters.Sampler.take
    monkeypatch.setattr(counters.Sampler, "take", lambda sampler: take(sampler, 10**9 + 1))
    (state,) = cli("top", "--json", "--count", 1).json()["devices"]
    assert (state["busy_share"], state["power_w"], state["throttle"]) == (1, None, ["power cap"])
    assert state["processes"] == [{"pid": 7, "name": "python", "memory_bytes": 1 << 29}]
    shown = [state["counters"][name] for name in ("sm_active", "dram_bytes_per_s", "nvlink_bytes_per_s")]
    assert shown == [0.5, pytest.approx(2e9), None]
    assert "2.000 GB/s" in cli("top", "--count", 1).out


def test_without_counters_it_shows_the_rest_and_why(cli, gpu):
    out = cli("top", "--count", 1).out
    assert all(text in out for text in ("1.000 GiB of 80.00 GiB", "python (7)", "No counters. "))
    lines = cli("top", "--json", "--no-counters", "--count", 2, "--interval", "200ms").out.splitlines()
    assert [json.loads(line)["devices"][0]["counters_error"] for line in lines] == [None, None]


def test_a_capture_gives_the_figures_of_its_last_seconds(cli, gpu, tmp_path):
    early, late = (
        [("gemm", 50_000), ("add", 10_000)],
        [("gemm", 50_000), (programs.IDLE, 50_000), ("add", 10)],
    )
    programs.write(tmp_path, [early] * 200 + [late] * 100, marked=True)
    SourceWriter(tmp_path, Source())
    recent = cli("top", tmp_path, "--json", "--count", 1, "--no-counters").json()["capture"]
    assert (recent["recording"], recent["step_ns"]) == (True, pytest.approx(100e6, rel=0.01))
    assert (recent["work"][0]["name"], recent["findings"][0]["kind"]) == ("gemm", "idle_gaps")
    assert "a step takes 100.0 ms" in cli("top", tmp_path, "--count", 1, "--no-counters").out


def test_bad_input_is_refused(cli, tmp_path):
    assert "is not a capture" in cli("top", tmp_path).err
    assert "too short" in cli("top", "--interval", "1ms").err
