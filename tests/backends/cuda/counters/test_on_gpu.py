import itertools
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import gpugauge as gg

pytestmark = pytest.mark.gpu

BLOCKS, INSTRUCTIONS = "sm__ctas_launched.sum", "smsp__inst_executed.sum"
READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"
SOURCE = """
extern "C" __global__ void chase(const int* next, int steps, int* out) {
    int thread = blockIdx.x * blockDim.x + threadIdx.x, at = thread / 32 * 977;
    for (int step = 0; step < steps; step++) at = next[at];
    out[thread] = at;
}
extern "C" __global__ void spin(int steps, float* out) {
    float value = threadIdx.x;
    for (int step = 0; step < steps; step++) value = value * 0.5f + 1;
    out[blockIdx.x * blockDim.x + threadIdx.x] = value;
}
"""


@pytest.fixture(scope="module")
def torch():
    yield pytest.importorskip("torch")
    gg.CUDA.release_counters()


@pytest.fixture(scope="module")
def kernels(torch):
    cupy = pytest.importorskip("cupy")
    module, out = cupy.RawModule(code=SOURCE), cupy.zeros(1 << 20, np.int32)
    chain = cupy.asarray(torch.randperm(1 << 26, device="cuda", dtype=torch.int32))

    class Kernels:
        def chase(self, blocks, threads):
            module.get_function("chase")((blocks,), (threads,), (chain, np.int32(300), out))

        def spin(self, blocks, steps=10):
            module.get_function("spin")((blocks,), (128,), (np.int32(steps), out))

    return Kernels()


def once(workload, counters, **options):
    return gg.measure(workload, counters=counters, iterations=1, **options)


def test_kernels_scopes_and_the_whole(torch, kernels):
    stream, spare = (
        pytest.importorskip("cupy").cuda.Stream(non_blocking=True),
        torch.zeros(2, 1 << 20, device="cuda"),
    )

    def workload():
        with gg.scope("outer"):
            kernels.spin(1)
            spare[0].copy_(spare[1])
            with gg.scope("inner"):
                thread = threading.Thread(target=kernels.spin, args=(2,))
                thread.start()
                thread.join()
        with stream:
            kernels.spin(4)

    m = once(
        workload, [BLOCKS, gg.Derived("each", f"{INSTRUCTIONS} / {BLOCKS}")], setup=lambda: kernels.spin(64)
    )
    assert [d.counters[BLOCKS].value for d in m.dispatches] == [1, None, 2, 4]
    assert [m.scopes[path].counters[BLOCKS].value for path in ("outer", "outer/inner")] == [3, 2]
    assert m.counters[BLOCKS].value == 7
    assert m.counters["each"].value == m.dispatches[0].counters["each"].value
    assert m.cycles.value > 1000
    assert m.passes == 1


def test_a_ratio_of_the_whole_comes_from_its_parts(torch):
    small, large = torch.ones(1 << 10, device="cuda"), torch.ones(1 << 24, device="cuda")
    parts = gg.Derived("parts", "100 * lts__t_sectors_lookup_hit.sum / lts__t_sectors.sum")
    m = once(lambda: (small + small, large + large), ["lts__t_sector_hit_rate.pct", parts])
    assert m.counters["lts__t_sector_hit_rate.pct"].value == pytest.approx(m.counters["parts"].value)


def test_cold_reads_come_from_dram_and_warm_ones_do_not(torch):
    x = torch.ones(1 << 20, device="cuda")
    cold, warm = (once(lambda: x + x, "memory", cache=cache).counters for cache in ("cold", "warm"))
    assert cold[READ].value == pytest.approx(x.nbytes, rel=0.02)
    assert warm[READ].value < x.nbytes / 50


def test_counters_and_time_describe_the_same_cache(torch):
    x = torch.randn(2048, 2048, device="cuda")
    m = once(x.relu, "overview", bytes=2 * x.nbytes)
    (verdict,) = m.verdicts
    assert (verdict.bound, m.counters["dram_bytes"].value) == ("memory", pytest.approx(2 * x.nbytes, rel=0.1))
    declared_percent = 100 * m.bytes_per_second.value / verdict.peak_bytes_per_s
    assert verdict.percent_of_peak == pytest.approx(declared_percent, rel=0.12)


def test_kernels_picks_what_counts(kernels):
    m = once(lambda: (kernels.spin(3), kernels.chase(5, 32)), BLOCKS, kernels="chase")
    assert m.counters[BLOCKS].value == 5


def test_converges_though_some_counters_are_near_zero(torch):
    x = torch.ones(1 << 22, device="cuda")
    m = gg.measure(lambda: x + x, counters=[INSTRUCTIONS, READ, WRITTEN])
    assert m.converged, m.counters[WRITTEN]
    assert m.counters[INSTRUCTIONS].half_width == 0


def test_verdicts(torch, kernels):
    x, y = torch.ones(2, 1 << 26, device="cuda")
    a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    expected = [
        ("memory", lambda: torch.mul(x, 2, out=y)),
        ("compute", lambda: a @ a),
        ("compute", lambda: kernels.spin(4096, 10_000)),
        ("too small", lambda: kernels.spin(1, 10_000)),
        ("too small", lambda: x[:1024] + 1),
        ("latency", lambda: kernels.chase(1, 1)),
        ("latency", lambda: kernels.chase(1024, 32)),
    ]
    m = once(lambda: [call() for _, call in expected], "overview")
    print(m)
    found = [verdict for verdict in m.verdicts if m.dispatches[verdict.index].kind == "kernel"]
    assert [verdict.bound for verdict in found] == [bound for bound, _ in expected]
    copy, matmul, spin = found[:3]
    assert copy.intensity == pytest.approx(1 / 8, rel=0.1)
    assert copy.bytes_per_s / copy.peak_bytes_per_s == pytest.approx(copy.percent_of_peak / 100, rel=0.1)
    assert m.dispatches[matmul.index].counters["flops"].value == pytest.approx(2 * 4096**3, rel=0.01)
    assert m.dispatches[spin.index].counters["flops"].value == pytest.approx(
        2 * 4096 * 128 * 10_000, rel=0.001
    )
    assert 0.6 < matmul.flops_per_s / matmul.peak_flops_per_s < 1.1


def test_a_copy_has_counts_and_a_verdict(torch):
    x, y = torch.ones(2, 1 << 26, device="cuda")
    m = once(lambda: y.copy_(x), ["overview", READ])
    print(m)
    assert m.counters[READ].value == pytest.approx(x.nbytes, rel=0.02)
    assert "elapsed time" in m.cycles.reason
    assert (m.verdicts[0].bound, m.verdicts[0].percent_of_peak > 60) == ("memory", True)


def test_a_graph_has_counts_for_its_scopes(torch):
    x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
    eager = once(lambda: x + x, [BLOCKS, INSTRUCTIONS]).counters
    with torch.cuda.graph(graph):
        x + x + x

    def workload():
        x + x
        with gg.scope("graph"):
            graph.replay()

    m = once(workload, [BLOCKS, INSTRUCTIONS, "flops"])
    for name in (BLOCKS, INSTRUCTIONS):
        assert m.scopes["graph"].counters[name].value == 2 * eager[name].value
        assert m.counters[name].value == 3 * eager[name].value
    assert m.counters["flops"].value is None


def test_thousands_of_kernels(kernels):
    m = once(lambda: [kernels.spin(1 + index % 5) for index in range(2000)], BLOCKS)
    assert [d.counters[BLOCKS].value for d in m.dispatches] == [1 + index % 5 for index in range(2000)]


@pytest.mark.parametrize("change", ["count", "kernel", "grid", "only under counters"])
def test_passes_that_differ_are_refused(kernels, change):
    calls, total = itertools.count(), itertools.count()
    once(lambda: (next(total), kernels.spin(1)), "memory")
    last_pass = next(total) - 2
    workload = {
        "count": lambda: [kernels.spin(1) for _ in range(1 + next(calls) % 2)],
        "kernel": lambda: kernels.spin(1) if next(calls) % 2 else kernels.chase(1, 128),
        "grid": lambda: kernels.spin(1 + next(calls)),
        "only under counters": lambda: [kernels.spin(1) for _ in range(1 + (next(calls) == last_pass))],
    }[change]
    with pytest.raises(gg.InputError, match=r"did not run the same dispatches.*setup"):
        once(workload, "memory")


def test_counters_and_timing_take_turns_even_after_an_exception(torch, kernels):
    def workload():
        kernels.spin(1024, 1000)

    before = gg.measure(workload).time.value
    instructions = once(workload, ["compute"]).counters[INSTRUCTIONS].value
    assert gg.measure(workload).time.value == pytest.approx(before, rel=0.03)
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        once(lambda: (workload(), 1 / (next(calls) - 10)), "compute")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        workload()
    assert once(workload, ["compute"]).counters[INSTRUCTIONS].value == instructions


def test_inside_a_recording(kernels, tmp_path):
    alone = once(lambda: kernels.spin(8), INSTRUCTIONS).counters[INSTRUCTIONS].value
    with gg.record(tmp_path / "outer.gauge"):
        assert once(lambda: kernels.spin(8), INSTRUCTIONS).counters[INSTRUCTIONS].value == alone
        kernels.chase(1, 1)
    assert set(gg.open(tmp_path / "outer.gauge").table("work")["name"].to_pylist()) >= {"chase"}


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_another_profiler_can_have_the_counters_afterwards(kernels):
    once(lambda: kernels.spin(1), BLOCKS)
    program = [sys.executable, "-c", "import cupy; cupy.ones(8).sum().item()"]
    done = subprocess.run(
        ["ncu", "--clock-control", "none", "-c", "1", "--metrics", BLOCKS, *program],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
    assert BLOCKS in done.stdout
