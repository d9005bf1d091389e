"""`gg.measure` and `gg.compare` beside Triton's do_bench, nvbench and torch.profiler, on an NVIDIA GPU.

Needs torch and triton; nvbench's column needs cuda-bench. All are on a cold cache.
Arguments choose among the sections: compare, regimes, peers, nvbench.
"""

import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import gpugauge as gg
from benchmarks.cuda_workloads import workloads
from benchmarks.harness import print_table, run

CALLS = 6
TRIES = 25
# So that no tool inherits a throttled clock from the one before.
REST_S = 0.1


def repeated(call):
    """The mean in µs, the standard deviation as a share of it, and the mean wall time in ms."""
    time.sleep(REST_S)
    began = time.perf_counter()
    values = [call() for _ in range(CALLS)]
    wall_ms = 1e3 * (time.perf_counter() - began) / CALLS
    return statistics.mean(values), statistics.stdev(values) / statistics.mean(values), wall_ms


def cells(us, sd, wall_ms):
    return f"{us:.2f}", f"{sd:.2%}", f"{wall_ms:.0f}"


def converged_us(workload):
    m = gg.measure(workload)
    assert m.converged, m
    return m.time.value / 1e3


def profiler_reference(made):
    """Kernel time by torch.profiler, with the cache cleared before each call."""
    clearing = torch.empty(
        2 * torch.cuda.get_device_properties(0).L2_cache_size, dtype=torch.int8, device="cuda"
    )
    found = {}
    for name, workload in made.items():
        calls = 50  # about as long as a burst
        time.sleep(REST_S)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                clearing.zero_()
                workload()
            torch.cuda.synchronize()
        counted = (event for event in profile.events() if "FillFunctor<signed char>" not in event.name)
        found[name] = sum(event.device_time for event in counted) / calls
    return found


def nvbench(out):
    import cuda.bench

    def register(name, workload):
        def launch(launched):
            with torch.cuda.stream(torch.cuda.ExternalStream(launched.get_stream().addressof())):
                workload()

        def benchmark(state):
            state.exec(launch, batched=False)

        # nvbench hangs on a first call that allocates or loads a module, and a new stream causes both.
        def warmed(state):
            launch(state)
            torch.cuda.synchronize()
            benchmark(state)

        warmed.__name__ = name
        cuda.bench.register(warmed)

    for name, workload in workloads().items():
        register(name, workload)
    cuda.bench.run_all_benchmarks(["nvbench", "--timeout", "1", "--json", out, "--quiet"])


def nvbench_cells():
    if importlib.util.find_spec("cuda.bench") is None:
        return {}
    with tempfile.TemporaryDirectory() as folder:
        run(sys.executable, "-m", __spec__.name, "--nvbench-child", f"{folder}/out.json")
        benchmarks = json.loads(Path(folder, "out.json").read_text())["benchmarks"]
    cells = {}
    for benchmark in benchmarks:
        facts = {each["tag"]: each["data"] for each in benchmark["states"][0]["summaries"]}
        seconds, wall_s = (
            float(facts[f"nv/cold/{tag}"][0]["value"]) for tag in ("time/gpu/mean", "walltime")
        )
        cells[benchmark["name"]] = f"{1e6 * seconds:.2f} in {1e3 * wall_s:.0f} ms{'*' * (wall_s >= 1)}"
    return cells


def beside_peers(made):
    from triton.testing import do_bench

    for tool in (gg.measure, do_bench):  # for their imports
        tool(next(iter(made.values())))
    rows, speeds, spreads = [], [], []
    for name, workload in made.items():
        ours, our_sd, our_ms = repeated(lambda workload=workload: converged_us(workload))
        theirs, their_sd, their_ms = repeated(lambda workload=workload: 1e3 * do_bench(workload))
        speeds.append(our_ms / their_ms)
        spreads.append(our_sd / their_sd)
        rows.append([name, *cells(ours, our_sd, our_ms), *cells(theirs, their_sd, their_ms)])
    print(f"\nAs geometric means, do_bench takes {1 / statistics.geometric_mean(speeds):.1f}× as long,")
    print(f"and gpugauge has {statistics.geometric_mean(spreads):.2f} of its spread.")
    reference = profiler_reference(made)  # last, since it leaves launches slower
    rows = [[name, f"{reference[name]:.2f}", *rest] for name, *rest in rows]
    headings = ["workload", "torch.profiler µs", "gpugauge µs", "sd", "ms", "do_bench µs", "sd", "ms"]
    print_table(headings, rows)


def comparisons(made):
    data = torch.randn(10_300_000, device="cuda")
    less = data[:10_000_000]
    small = made["three small kernels"]
    cases = {
        "bf16 matmul, twice": (made["bf16 matmul, 4096"],) * 2,
        "3% more floats to add": (lambda: less + less, lambda: data + data),
        "three small kernels, twice": (small, small),
    }

    def row(name, pair):
        began = time.perf_counter()
        found = [gg.compare(*pair) for _ in range(TRIES)]
        each_ms = 1e3 * (time.perf_counter() - began) / TRIES
        counts = [sum(c.verdict == word for c in found) for word in ("faster", "slower", "same", "undecided")]
        return [name, f"{statistics.mean(c.ratio.value for c in found):.4f}", *counts, f"{each_ms:.0f}"]

    headings = ["comparison", "mean ratio", "faster", "slower", "same", "undecided", "ms each"]
    print_table(headings, (row(*case) for case in cases.items()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        small()
    print("\n", gg.compare({"eager": small, "graph": graph.replay}), sep="")


def regimes(made):
    rows = []
    for regime in ("burst", "sustained"):
        time.sleep(4 * REST_S)
        began = time.perf_counter()
        m = gg.measure(made["bf16 matmul, 4096"], regime=regime)
        wall_s, held = time.perf_counter() - began, m.conditions
        rows.append(
            [
                regime,
                f"{m.time.value / 1e3:.1f}",
                f"{held.clock_mhz:.0f}",
                held.throttle,
                m.converged,
                f"{wall_s:.2f}",
            ]
        )
    print_table(["regime", "matmul µs", "MHz", "throttled by", "converged", "wall s"], rows)


def nvbench_table(_made):
    print_table(["workload", "nvbench µs (* timed out)"], nvbench_cells().items())


SECTIONS = {"compare": comparisons, "regimes": regimes, "peers": beside_peers, "nvbench": nvbench_table}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--nvbench-child"]:
        nvbench(sys.argv[2])
    else:
        made = workloads()
        print(torch.cuda.get_device_name())
        for section in sys.argv[1:] or SECTIONS:
            SECTIONS[section](made)
