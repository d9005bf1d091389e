"""`--memory` through the real probe and collector, on a simulated GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.probe import stand_in

MIB = 1 << 20
RUNS_OUT = """
    import torch
    weights = [torch.empty(100 << 20) for _ in range(4)]
    torch.free(torch.empty(50 << 20)); add()
    cache = torch.empty(200 << 20); add()
    torch.empty(900 << 20)
"""


def build_torch(folder, *flags):
    """Installs the fake PyTorch there, and gives the environment variables of a program that imports it."""
    packages = shutil.copytree(Path(__file__).with_name("fake_torch"), folder / "site-packages")
    command = ["cc", "-shared", "-fPIC", "-Wl,-z,relro,-z,now", *flags, "allocator.c", "-o"]
    subprocess.run([*command, "libc10.so", "-DPROFILER"], cwd=packages, check=True)
    subprocess.run([*command, "libc10_cuda.so", packages / "libc10.so"], cwd=packages, check=True)
    return {"PYTHONPATH": os.pathsep.join(map(str, [packages, stand_in.HERE / "programs"]))}


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    return build_torch(tmp_path_factory.mktemp("torch"))


def by_line(summary):
    return [(line.line, line.bytes // MIB, line.blocks) for line in summary.memory.lines]


def test_cudas_own_allocations_have_a_peak_by_line(tmp_path):
    code = """
        kept = gpu.allocate(3 << 20)
        for _ in range(5):
            scratch = [gpu.allocate(4 << 20), gpu.allocate(1 << 20)]
            add()
            for each in scratch: gpu.free(each)
        gpu.allocate(2 << 20)
    """
    run = stand_in.recorded(tmp_path, code, "--memory")
    summary = run.capture.summary()
    assert (summary.memory.allocator, summary.memory.peak_bytes) == ("cuda", 8 * MIB)
    assert by_line(summary) == [(4, 5, 2), (2, 3, 1)]
    assert "peaked at 8.000 MiB" in run.err
    assert run.sql("select count(distinct address) from allocations") == [(12,)]


def test_a_refusal_by_cuda_counts_unless_another_try_succeeds(tmp_path):
    code = """
        for size in (1 << 41, 1 << 20): gpu.allocate(size)
        add()
        if os.environ["REFUSED"]: gpu.allocate(1 << 42)
    """
    for folder in ("retried", "refused"):
        (tmp_path / folder).mkdir()
    retried = stand_in.recorded(tmp_path / "retried", code, REFUSED="")
    refused = stand_in.recorded(tmp_path / "refused", code, REFUSED="1")
    assert (retried.status, "out of memory" in retried.err) == (0, False)
    assert "program.py:4 asked for 4.000 TiB" in refused.err


def test_an_error_says_what_was_asked_for_and_who_held_the_rest(tmp_path, with_torch):
    run = stand_in.recorded(tmp_path, RUNS_OUT, "--memory", **with_torch)
    summary = run.capture.summary()
    assert "MemoryError" in run.err
    assert (summary.memory.allocator, summary.memory.reserved_bytes) == ("pytorch", 600 * MIB)
    assert by_line(summary) == [(3, 400, 4), (5, 200, 1)]
    finding = summary.findings[0]
    assert (finding.kind, str(finding.location)) == ("out_of_memory", "program.py:6")
    assert "asked for 900.0 MiB" in finding.evidence
    assert "400.0 MiB from program.py:3, 200.0 MiB from program.py:5" in finding.evidence


def test_without_the_option_an_error_says_how_to_learn_more(tmp_path, with_torch):
    summary = stand_in.recorded(tmp_path, RUNS_OUT, **with_torch).capture.summary()
    assert summary.memory is None
    assert (summary.findings[0].kind, summary.findings[0].location.line) == ("out_of_memory", 6)
    assert "--memory" in summary.findings[0].next_step


def test_a_block_counts_what_was_there_before_it_and_pytorchs_profiler_misses_nothing(tmp_path, with_torch):
    code = """
        import torch, gpugauge as gg
        before = [torch.empty(8 << 20), torch.empty(1 << 20)]
        with gg.record("t.gauge", memory=True):
            first = torch.empty(2 << 20); add()
            torch.free(first); torch.free(before[1]); torch.empty(4 << 20); add()
        assert torch.reports() == 6
    """
    run = stand_in.alone(tmp_path, code, **with_torch)
    assert run.status == 0, run.err
    assert by_line(run.capture.summary()) == [(None, 8, None), (6, 4, 1)]


def test_blocks_from_while_the_recording_was_paused_keep_their_lines(tmp_path, with_torch):
    code = """
        import subprocess, torch
        weights = torch.empty(8 << 20); torch.free(torch.empty(50 << 20)); add()
        subprocess.run([sys.executable, "-m", "gpugauge", "start", "t.gauge"], check=True)
        torch.empty(2 << 20); add()
    """
    run = stand_in.recorded(tmp_path, code, "--memory", "--paused", **with_torch)
    assert by_line(run.capture.summary()) == [(3, 8, 1), (5, 2, 1)]


@pytest.mark.parametrize(
    ("message", "options", "said"),
    [
        (
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 32.00MiB with",
            [],
            "ALLOCATOR=platform",
        ),
        ("Out of memory allocating 33,554,432 bytes (allocated", ["--memory"], "1.000 MiB from program.py:2"),
    ],
    ids=["jax", "cupy"],
)
def test_an_error_of_a_pool_that_cuda_never_hears_of_is_found(tmp_path, message, options, said):
    code = f"gpu.allocate(1 << 20); add()\ndef grow():\n    raise RuntimeError({message!r})\ngrow()"
    finding = stand_in.recorded(tmp_path, code, *options).capture.summary().findings[0]
    assert (finding.kind, finding.location.line, finding.location.function) == ("out_of_memory", 4, "grow")
    assert "asked for 32.00 MiB" in finding.evidence
    assert said in finding.evidence + finding.next_step


def test_such_an_error_is_found_as_it_leaves_a_block(tmp_path):
    code = """
        import gpugauge as gg
        with gg.record("t.gauge"):
            add(); raise MemoryError("Out of memory allocating 1,024 bytes")
    """
    assert (
        "program.py:4 asked for 1.000 KiB"
        in stand_in.alone(tmp_path, code).capture.summary().findings[0].evidence
    )


def test_a_killed_process_keeps_its_last_allocation(tmp_path, with_torch):
    code = "import torch; add()\ntorch.empty(7 << 20)\nos.kill(os.getpid(), 9)"
    run = stand_in.recorded(tmp_path, code, "--memory", **with_torch)
    assert by_line(run.capture.summary()) == [(3, 7, 1)]


def test_an_unknown_pytorch_runs_unharmed(tmp_path):
    variables = build_torch(tmp_path, "-DREPORT=_ZN3c1027reportMemoryUsageToProfilerEPvlmmiNS_6DeviceE")
    run = stand_in.recorded(tmp_path, "import torch; torch.empty(1 << 20); add()", "--memory", **variables)
    assert run.status == 0
    assert "PyTorch's allocations are not recorded" in run.err
