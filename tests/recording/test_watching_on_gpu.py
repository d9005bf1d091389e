"""`--memory`, `--counters` and `top` on a real GPU."""

import json
import os
import sys
import textwrap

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


def write(tmp_path, code):
    pytest.importorskip("torch")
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


def test_counters_give_bytes_and_bounds_or_say_why_not(tmp_path, python):
    write(tmp_path, COUNTED)
    done = python("program.py", cwd=tmp_path, timeout=120)
    assert done.status == 0, done.err
    summary = gg.open(tmp_path / "t.gauge").summary()
    assert summary.work_count >= 900
    if others := [said for said in summary.warnings if "Another process" in said or "are missing" in said]:
        pytest.skip(others[0])
    named = {each.short_name.partition("_")[0]: each for each in summary.work if each.counters}
    assert (named["vectorized"].bound, named["vectorized"].unit) == ("memory", "DRAM")
    assert named["vectorized"].counters["dram_bytes"] == pytest.approx(300 * 2**29, rel=0.1)
    assert sorted(each.bound for each in named.values()) == ["compute", "memory"]
    assert summary.devices[0].counters["dram_bytes"] > 300 * 2**29


def test_top_gives_a_line_for_each_reading(cli):
    done = cli("top", "--json", "--count", 2, "--interval", "300ms")
    _, last = map(json.loads, done.out.splitlines())
    gpu = last["devices"][0]
    assert 0 < gpu["memory_bytes"] < gpu["memory_total_bytes"]
    assert gpu["counters_error"] or 0 <= gpu["counters"]["sm_active"] <= 1
