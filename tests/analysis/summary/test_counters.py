"""Counters by kernel, from samples that are made from known rates."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from gpugauge.backends.cuda.counters.sampler import SAMPLE
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import Source
from gpugauge.model.stacks import Frame, StackTree
from gpugauge.model.tables import SAMPLED_COUNTERS, Batch
from gpugauge.recording.counters import INTERVAL_NS, counter_rows
from gpugauge.reports.terminal import render
from gpugauge.reports.views.summary import summary_document
from tests.analysis.captures import summary

# Microseconds, and then the shares of SMs, tensor cores and DRAM. All of DRAM is 3,000 bytes a nanosecond.
KERNELS = {
    "gemm": (170, 1.0, 0.9, 0.2),
    "cold gemm": (50, 1.0, 0.9, 0.9),
    "warm gemm": (120, 1.0, 0.9, 0.05),
    "tiny": (3, 0.1, 0.0, 0.0),
    "copy": (110, 0.95, 0.0, 0.85),
    "chase": (400, 0.9, 0.0, 0.05),
    "lonely": (900, 0.01, 0.0, 0.0),
    "ampere_sgemm_32x32_nn": (900, 0.05, 0.0, 0.0),
    "pause": (3000, 0.0, 0.0, 0.0),
    "stranger": (3000, 0.8, 0.0, 0.5),
}
UNRECORDED = ("pause", "stranger", "warm gemm")
STEP = ["gemm", "tiny", "copy", "chase"]


def write(root, step=STEP, steps=200, sampled=slice(None), throughout=None):
    random, names = np.random.default_rng(0), np.array(step * steps)
    us, *shares = np.array([KERNELS[name] for name in names]).T
    time_ns = (us * 1000 * random.uniform(0.98, 1.02, len(us))).astype(np.int64)
    end_ns = np.cumsum(time_ns + 2000) + INTERVAL_NS
    edges = np.arange(0, end_ns[-1] + 2 * INTERVAL_NS, INTERVAL_NS)
    samples = np.zeros(len(edges) - 1, SAMPLE)
    samples["start_ns"], samples["end_ns"] = edges[:-1], edges[1:]
    for name, share in zip(("sm_active", "tensor_active", "dram_active"), shares, strict=True):
        done = np.cumsum(np.column_stack([0 * share, share * time_ns]).ravel())
        until = np.interp(edges, np.column_stack([end_ns - time_ns, end_ns]).ravel(), done)
        samples[name] = np.diff(until) / INTERVAL_NS * random.normal(1, 0.01, len(samples))
    samples["dram_read_bytes"] = samples["dram_active"] * INTERVAL_NS * 3000
    samples["nvlink_read_bytes"] = np.nan
    for name, share in (throughout or {}).items():
        samples[name] = share
    tree = StackTree()
    work = {
        "name": names,
        "kind": ["kernel"] * len(names),
        "device": [0] * len(names),
        "start_ns": end_ns - time_ns,
        "end_ns": np.where(names == "cold gemm", np.roll(end_ns, -1), end_ns),
        "scope": ["step/forward" if name in ("gemm", "tiny") else "step/rest" for name in names],
        "stack": [tree.add([Frame("train.py", step.index(name) + 1, "main", True)]) for name in names],
    }
    with SourceWriter(root, Source(kind="recording")) as writer:
        writer.write(Batch("stacks", tree.new_rows()))
        writer.write(Batch("work", pa.table(work).filter(~np.isin(names, UNRECORDED))))
        writer.write(counter_rows(samples[sampled], 0))
    return summary(root)


def test_kernels_that_share_samples_get_their_own_figures_and_a_bound(tmp_path):
    found = write(tmp_path)
    work = {each.name: each for each in found.work}
    assert {name: (each.bound, each.unit) for name, each in work.items() if each.counters} == {
        "gemm": ("compute", "tensor cores"),
        "copy": ("memory", "DRAM"),
        "chase": ("latency", "DRAM"),
    }
    assert work["copy"].counters["dram_bytes"] == pytest.approx(200 * 110e3 * 0.85 * 3000, rel=0.02)
    assert work["gemm"].counters["tensor_active"] == pytest.approx(0.9, abs=0.02)
    assert set(SAMPLED_COUNTERS) < work["gemm"].counters.keys()
    assert [(line.line, bool(line.counters)) for line in found.lines][-2:] == [(3, True), (2, False)]
    forward = next(scope for scope in found.scopes if scope.path == "step/forward")
    assert forward.counters["tensor_active"] == pytest.approx(0.9 * 170 / 173, abs=0.02)
    assert "compute (tensor cores)" in render(summary_document(found))
    assert (found.warnings, found.findings) == ([], [])


def test_real_samples_give_the_bytes_that_kernels_must_read(tmp_path):
    """A loop of seven kernels on an H100, sampled every 250 µs. Those that read an array do so once."""
    with np.load(Path(__file__).with_name("samples.npz")) as real, SourceWriter(tmp_path, Source()) as writer:
        work = {name: real["work"][name] for name in ("name", "start_ns", "end_ns")}
        same = {"kind": ["kernel"] * len(work["name"]), "device": [0] * len(work["name"])}
        writer.write(Batch("work", pa.table(work | same)))
        samples = np.zeros(len(real["samples"]), SAMPLE)
        samples[list(real["samples"].dtype.names)] = real["samples"]
        writer.write(counter_rows(samples, 0))
    found = {each.name: each for each in summary(tmp_path).work}
    for name, read in {"add": 1 << 28, "sin": 1 << 27, "softmax": 1 << 28, "sum": 1 << 28}.items():
        assert found[name].counters["dram_read_bytes"] / found[name].count == pytest.approx(read, rel=0.05)
        assert found[name].bound == "memory"
    assert [found[name].bound for name in ("matmul", "sleep", "tiny")] == ["compute", "too small", None]


def test_a_kernel_that_reads_most_at_its_start_keeps_its_bytes(tmp_path):
    """The two parts of the product are recorded as one kernel."""
    found = write(tmp_path, ["cold gemm", "warm gemm", "copy", "chase"], steps=400)
    gemm = next(each for each in found.work if each.name == "cold gemm")
    assert gemm.counters["dram_bytes"] == pytest.approx(400 * (50 * 0.9 + 120 * 0.05) * 3e6, rel=0.05)


def test_a_device_and_a_step_have_bytes_as_totals_and_the_rest_as_shares(tmp_path):
    found = write(tmp_path)
    a_step = (170 * 0.2 + 110 * 0.85 + 400 * 0.05) * 3e6
    counters = found.devices[0].counters
    assert counters["dram_bytes"] == pytest.approx(200 * a_step, rel=0.005)
    assert found.steady.counters["dram_bytes"] == pytest.approx(a_step, rel=0.005)
    assert counters["tensor_active"] == pytest.approx(170 * 0.9 / 691, abs=0.005)
    assert (counters["nvlink_bytes"], counters["pcie_bytes"]) == (None, 0)


@pytest.mark.parametrize(
    ("shares", "bound"),
    [
        ({"fp64_active": 0.9}, ("compute", "FP64 pipe")),
        ({"tensor_active": 0.85, "l1_active": 0.88}, ("compute", "tensor cores")),
        ({"tensor_active": 0.3, "l1_active": 0.88}, ("memory", "L1")),
        ({"l2_active": 0.33, "l2_requests_active": 0.98}, ("memory", "L2")),
        ({"special_active": np.nan}, (None, None)),
    ],
)
def test_the_bound_follows_from_all_units_and_is_null_if_one_is_unknown(tmp_path, shares, bound):
    (work,) = write(tmp_path, ["chase"], throughout=shares).work
    assert (work.bound, work.unit) == bound


def test_a_kernel_that_ran_once_among_others_is_not_guessed(tmp_path):
    assert not any(each.counters for each in write(tmp_path, ["gemm", "copy"], steps=1).work)


def test_a_busy_gpu_with_few_sms_at_work_is_found(tmp_path):
    found = write(tmp_path, ["gemm", "lonely"])
    (finding,) = found.findings
    assert (finding.kind, finding.location.line) == ("few_sms", 2)
    assert finding.step_at_stake_ns == pytest.approx(890_000, rel=0.02)
    assert found.work[0].bound == "too small"


def test_time_that_another_finding_claims_is_not_claimed_again(tmp_path):
    found = write(tmp_path, ["ampere_sgemm_32x32_nn", "lonely"]).findings
    stakes = {finding.kind: finding.step_at_stake_ns for finding in found}
    assert stakes == pytest.approx({"few_sms": 890_000, "no_tensor_cores": 900_000 * 6 / 7}, rel=0.02)


def test_another_process_is_told_from_idle_time(tmp_path):
    shared = write(tmp_path / "shared", [*STEP, "stranger"], steps=50)
    assert "Another process ran on GPU 0" in shared.warnings[0]
    assert shared.devices[0].counters
    assert not any(each.counters for each in [*shared.work, *shared.lines, *shared.scopes])
    assert write(tmp_path / "alone", [*STEP, "pause"], steps=50).warnings == []


def test_missing_samples_are_said(tmp_path):
    found = write(tmp_path, sampled=slice(116, None))
    assert found.warnings == ["The counters of GPU 0, with their totals, cover only 50.1% of its time."]
    assert found.work[0].counters["dram_bytes"] == pytest.approx(200 * 400e3 * 0.05 * 3000, rel=0.05)
