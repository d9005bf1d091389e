"""`--memory`, `--counters` and `top` on a real GPU. Tests of counters skip if others use it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress

import pytest

import gpugauge as gg

pytestmark = pytest.mark.gpu

TRAINS_AND_LEAKS = """
    import torch
    net = torch.nn.TransformerEncoderLayer(516, 4, 1548, batch_first=True).cuda()
    inputs, kept, side = torch.randn(37, 100, 516, device="cuda"), [], torch.cuda.Stream()
    for step in range(30):
        loss = net(inputs).square().mean()
        loss.backward()
        kept.append(torch.ones(300_001, device="cuda") * loss.item())
        torch.empty(700_000 + 9000 * step, device="cuda").record_stream(side)
        time.sleep(0.04)
    print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), flush=True)
    torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
"""
COUNTED = """
    import torch, gpugauge as gg
    large, small = torch.ones(1 << 26, device="cuda"), torch.ones(8, device="cuda")
    square = torch.ones(4096, 4096, device="cuda", dtype=torch.bfloat16)
    def step():
        large.neg(), small.cos(), square @ square
    step()
    with gg.record("t.gauge", counters=True):
        for _ in range(300):
            step()
"""
# It runs for so many seconds, or until its input ends. `lonely` keeps 2 SMs at work for a millisecond.
LOOP = """
    import select, sys, cupy, gpugauge as gg
    source = 'extern "C" __global__ void lonely() { for (long t = clock64(); clock64() - t < 2e6;); }'
    lonely, x, y = cupy.RawKernel(source, "lonely"), cupy.ones(1 << 26, "f"), cupy.ones(1 << 26, "f")
    def step():
        with gg.scope("slow"): lonely((2,), (32,), ())
        with gg.scope("fast"): cupy.negative(x, out=y)
        cupy.cuda.runtime.deviceSynchronize()
    step(); print("running", flush=True)
    end = time.time() + float(sys.argv[1])
    while time.time() < end and not (sys.argv[2:] and select.select([0], [], [], 0)[0]): step()
"""
GPUGAUGE = sys.executable, "-m", "gpugauge"
RUN = *GPUGAUGE, "run", "--counters", "-o", "t.gauge", "--"


def write(tmp_path, code, needs="torch"):
    pytest.importorskip(needs)
    (tmp_path / "program.py").write_text("import time" + textwrap.dedent(code))


@pytest.mark.parametrize("setting", ["", "expandable_segments:True", "roundup_power2_divisions:4"])
def test_the_peak_is_pytorchs_own(tmp_path, python, setting):
    write(tmp_path, TRAINS_AND_LEAKS)
    command = "-m", "gpugauge", "run", "--memory", "-o", "t.gauge", sys.executable, "program.py"
    done = python(*command, cwd=tmp_path, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting}, timeout=120)
    summary = gg.open(tmp_path / "t.gauge").summary()
    assert [summary.memory.peak_bytes, summary.memory.peak_reserved_bytes] == [*map(int, done.out.split())]
    assert {line.line for line in summary.memory.lines} >= {3, 4, 6, 7, 8}
    found = {finding.kind: finding for finding in summary.findings}
    assert (found["out_of_memory"].location.line, found["memory_growth"].location.line) == (12, 8)
    assert "asked for 1.000 TiB" in found["out_of_memory"].evidence


def test_pytorchs_error_is_found_without_the_option(tmp_path, python):
    write(tmp_path, '\nimport torch\ntorch.empty(1 << 40, dtype=torch.uint8, device="cuda")')
    done = python("-m", "gpugauge", "run", "-o", "t.gauge", sys.executable, "program.py", cwd=tmp_path)
    assert "program.py:3 asked for 1.000 TiB" in done.err
    assert "gpugauge run --memory" in done.err


def test_the_error_of_cupys_pool_is_found_with_the_lines_that_filled_it(tmp_path, python):
    code = """
        import cupy
        cupy.get_default_memory_pool().set_limit(1 << 28)
        kept = [cupy.ones(1 << 24, "f") for _ in range(4)]
        cupy.ones(1 << 20, "f")
    """
    write(tmp_path, code, "cupy")
    python("-m", "gpugauge", "run", "--memory", "-o", "t.gauge", sys.executable, "program.py", cwd=tmp_path)
    capture = gg.open(tmp_path / "t.gauge")
    evidence = capture.summary().findings[0].evidence
    assert evidence.startswith("program.py:5 asked for 4.000 MiB")
    assert "256.0 MiB from program.py:4" in evidence
    assert capture.sql("select distinct device from allocations").to_pylist() == [{"device": 0}]


def summary_if_alone(tmp_path):
    summary = gg.open(tmp_path / "t.gauge").summary()
    if others := [said for said in summary.warnings if "Another process" in said or "are missing" in said]:
        pytest.skip(others[0])
    return summary


def test_counters_give_bytes_and_bounds_or_say_why_not(tmp_path, python):
    write(tmp_path, COUNTED)
    done = python("program.py", cwd=tmp_path, timeout=120)
    assert done.status == 0, done.err
    summary = summary_if_alone(tmp_path)
    assert summary.work_count >= 900
    named = {each.short_name.partition("_")[0]: each for each in summary.work if each.counters}
    assert (named["vectorized"].bound, named["vectorized"].unit) == ("memory", "DRAM")
    assert named["vectorized"].counters["dram_bytes"] == pytest.approx(300 * 2**29, rel=0.1)
    assert sorted(each.bound for each in named.values()) == ["compute", "memory"]
    assert summary.devices[0].counters["dram_bytes"] > 300 * 2**29


@contextmanager
def looping(tmp_path, *launcher):
    write(tmp_path, LOOP, "cupy")
    command, pipes = [*launcher, sys.executable, "program.py", "60", "-"], subprocess.PIPE
    with subprocess.Popen(command, cwd=tmp_path, stdin=pipes, stdout=pipes) as program:
        assert program.stdout.readline() == b"running\n"
        yield program


def test_ranks_share_a_sampler_and_get_counters_by_scope_and_the_finding_of_few_sms(tmp_path):
    write(tmp_path, LOOP, "cupy")
    ranks = f"RANK=0 {sys.executable} program.py 1 & RANK=1 {sys.executable} program.py 1; wait"
    subprocess.run([*RUN, "sh", "-c", ranks], cwd=tmp_path, check=True, timeout=120)
    summary = summary_if_alone(tmp_path)
    (device,), scopes = summary.devices, {scope.path: scope.counters for scope in summary.scopes}
    negations = next(work.count for work in summary.work if "negative" in work.name)
    assert (len(summary.processes), summary.warnings) == (2, [])
    assert device.counters["dram_bytes"] == pytest.approx(negations * 2**29, rel=0.02)
    assert scopes["slow"]["sm_active"] < 0.05 < 0.9 < scopes["fast"]["sm_active"]
    assert (summary.findings[0].kind, summary.findings[0].location.line) == ("few_sms", 6)


def test_another_process_on_the_gpu_is_told_of(tmp_path):
    with looping(tmp_path):
        subprocess.run([*RUN, sys.executable, "program.py", "0.5"], cwd=tmp_path, check=True, timeout=120)
    summary = gg.open(tmp_path / "t.gauge").summary()
    if not summary.devices[0].counters:
        pytest.skip(summary.warnings[0])
    assert any(warning.startswith("Another process") for warning in summary.warnings)
    assert not any(work.counters for work in summary.work)


def on_a_terminal(*command):
    ours, theirs = os.openpty()
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "140"}):
        os.close(theirs)
        shown = b""
        with os.fdopen(ours, "rb", 0) as terminal, suppress(OSError):  # which ends its output
            while more := terminal.read(1 << 16):
                shown += more
    return shown.decode()


def test_top_shows_the_real_use_of_a_gpu_that_looks_busy(tmp_path, cli):
    with looping(tmp_path):
        done = cli("top", "--json", "--count", 3, "--interval", "400ms")
        shown = on_a_terminal(*GPUGAUGE, "top", "--count", "2", "--interval", "300ms")
    gpu = json.loads(done.out.splitlines()[-1])["devices"][0]
    assert 2**29 < gpu["processes"][0]["memory_bytes"] < gpu["memory_bytes"] < gpu["memory_total_bytes"]
    if gpu["counters_error"] or len(gpu["processes"]) > 1:
        pytest.skip(gpu["counters_error"] or "Another process uses the GPU.")
    assert 0.02 < gpu["counters"]["sm_active"] < 0.3 < gpu["busy_share"]
    assert shown.count("DRAM traffic") >= 2
    assert "\x1b[1A" in shown  # it draws in place


def test_top_beside_a_recording_leaves_it_the_counters(tmp_path, cli):
    with looping(tmp_path, *RUN):
        bare, recent = cli("top", "--json", "--count", 1).json()["devices"][0], {}
        deadline = time.monotonic() + 30
        while not recent.get("step_ns") and time.monotonic() < deadline:
            reading = cli("top", tmp_path / "t.gauge", "--json", "--count", 1).json()
            recent = reading["capture"]
    summary_if_alone(tmp_path)
    assert (bare["counters"], "one process at a time" in bare["counters_error"]) == (None, True)
    assert (recent["recording"], recent["work"][0]["bound"]) == (True, "too small")
    assert (recent["findings"][0]["kind"], reading["devices"][0]["counters_error"]) == ("few_sms", None)
