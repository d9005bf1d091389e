from dataclasses import replace

import pytest

from gpugauge.analysis.kernels.verdicts import verdicts
from gpugauge.model.measurement import Conditions, Dispatch, Estimate, Figures, Missing
from gpugauge.reports.terminal import render
from gpugauge.reports.views.counters import counter_blocks
from gpugauge.reports.views.kernels import kernel_blocks

OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
COMPUTE, MEMORY, DRAM = (
    name + OF_PEAK for name in ("sm__throughput", "gpu__compute_memory_throughput", "gpu__dram_throughput")
)
WAITING = "smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct"

# Read on an H100: microseconds, blocks, threads in a block, and then the four percentages above.
KERNELS = {
    "large copy": ("memory", 173.8, 65536, 128, 7.81, 89.3, 89.3, 75.2),
    "bf16 matmul": ("compute", 173.0, 132, 384, 89.4, 69.2, 25.9, 19.2),
    "fp32 matmul on fewer blocks than SMs": ("compute", 337.2, 128, 256, 84.6, 46.1, 1.66, 0.76),
    "small fp16 matmul": ("compute", 24.8, 128, 384, 69.5, 54.2, 11.6, 18.6),
    "one busy block": ("too small", 93.2, 1, 256, 0.68, 0.36, 0.013, 0.004),
    "one short block": ("too small", 1.8, 1, 128, 0.012, 9.89, 0.095, 51.3),
    "add of 4 MB": ("too small", 3.6, 1024, 128, 5.73, 26.5, 24.3, 75.1),
    "pointer chase by one thread": ("latency", 182.0, 1, 1, 0.001, 0.19, 0.008, 98.2),
    "pointer chase on every SM": ("latency", 184.3, 132, 32, 0.135, 0.76, 0.76, 98.2),
    "pointer chase at full occupancy": ("latency", 85.3, 1056, 256, 7.35, 36.6, 36.6, 97.9),
}


def exactly(value):
    return Estimate(value, value, value, 8, True)


def kernel(name, **more):
    _, microseconds, blocks, threads, *shares = KERNELS[name]
    values = dict(zip((COMPUTE, MEMORY, DRAM, WAITING), shares, strict=True)) | {"sm_count": 132} | more
    counters = {key: Missing("denied") if value is None else exactly(value) for key, value in values.items()}
    time = exactly(1000 * microseconds)
    return Dispatch(0, name, "kernel", time, grid=(blocks, 1, 1), block=(threads, 1, 1), counters=counters)


def figures(*dispatches, **more):
    first, conditions = dispatches[0], Conditions("cuda", "busy", "cold", "burst")
    times = [first.time] * 3
    return Figures("", {}, conditions, *times, dispatches=dispatches, counters=first.counters, **more)


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_from_an_h100(name):
    (verdict,) = verdicts(figures(kernel(name)))
    assert verdict.bound == KERNELS[name][0]
    assert verdict.percent_of_peak == max(KERNELS[name][4:6])
    assert f"{verdict.percent_of_peak:.0f}%" in verdict.evidence


def test_a_few_idle_sms_do_not_make_a_kernel_too_small():
    slow = kernel("fp32 matmul on fewer blocks than SMs", **{COMPUTE: 50})
    assert verdicts(figures(slow))[0].bound == "latency"
    assert verdicts(figures(replace(slow, grid=(8, 8, 1))))[0].bound == "too small"


def test_the_evidence_tells_a_cache_from_dram():
    assert "DRAM" in verdicts(figures(kernel("large copy")))[0].evidence
    assert "cache" in verdicts(figures(kernel("large copy", **{DRAM: 5})))[0].evidence


def test_the_point_on_a_roofline():
    (counted,) = verdicts(figures(kernel("bf16 matmul", flops=1.73e11, dram_bytes=1.73e8), flops=1))
    assert (counted.intensity, counted.flops_per_s, counted.bytes_per_s) == pytest.approx((1e3, 1e15, 1e12))
    uncounted = kernel("bf16 matmul", dram_bytes=100)
    assert verdicts(figures(uncounted, flops=500))[0].intensity == 5
    assert verdicts(figures(uncounted, uncounted, flops=500))[0].intensity is None
    assert verdicts(figures(kernel("bf16 matmul", flops=1, dram_bytes=0)))[0].intensity is None


def test_a_copy_is_judged_by_its_bytes():
    counted = kernel(
        "large copy", dram_bytes=173.8e6, peak_dram_bytes_per_s=2e12, **{MEMORY: None, DRAM: None}
    )
    (verdict,) = verdicts(figures(replace(counted, kind="copy")))
    assert (verdict.bound, verdict.percent_of_peak) == ("memory", pytest.approx(50))


def test_no_verdict_without_evidence():
    assert verdicts(figures(kernel("large copy", **{COMPUTE: None}))) == ()
    assert verdicts(figures(kernel("pointer chase on every SM", sm_count=None))) == ()
    assert verdicts(figures(replace(kernel("large copy"), kind="copy", counters={}))) == ()


def test_the_terminal_shows_counters_reasons_and_the_longest_verdicts():
    hostile = replace(kernel("bf16 matmul", blocks=1234567, lost=None), name="[bold]mm\x1b[2J")
    small = [replace(kernel("add of 4 MB"), index=index, name=f"add_{index}") for index in range(1, 12)]
    measured = figures(hostile, *small, passes=8)
    shown = render(*kernel_blocks(measured), *counter_blocks(measured, {}))
    for expected in ("8 passes", "1,234,567", "denied", "[bold]mm\\x1b[2J", "compute", "89.4%", "2 shorter"):
        assert expected in shown
