"""Counters beside Nsight Compute: time to an answer, and whether the answers agree.

Needs an NVIDIA GPU, PyTorch and `ncu`. Each tool runs in a process of its own.
"""

import csv
import json
import statistics
import sys
import time

from benchmarks.harness import print_table, run

INSTRUCTIONS, BLOCKS, READ = "smsp__inst_executed.sum", "sm__ctas_launched.sum", "dram__bytes_read.sum"
CYCLES = "sm__cycles_elapsed.max"
METRICS = [
    INSTRUCTIONS,
    BLOCKS,
    READ,
    CYCLES,
    "gpu__time_duration.sum",
    "dram__bytes_write.sum",
    "lts__t_sector_hit_rate.pct",
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed",
]
KERNELS = ["add, 2^10", "add, 2^20", "add, 2^26", "bf16 matmul, 4096", "scale", "softmax", "add, 2^18"]
# ncu clears the cache before every kernel, so bytes read compare with those of a kernel measured alone.
ALONE = (1, 2, 3)


def workloads():
    """Five calls that launch the seven kernels, already warmed up."""
    import torch

    x, y, z = (torch.randn(1 << power, device="cuda") for power in (10, 20, 26))
    a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    s = torch.randn(256, 1024, device="cuda")
    calls = [lambda: x + x, lambda: y + y, lambda: z + z, lambda: a @ a, lambda: torch.softmax(s * 2, 1) + s]
    run_all(calls)
    torch.cuda.synchronize()
    return calls


def run_all(calls):
    for call in calls:
        call()


def timed(function):
    began = time.perf_counter()
    result = function()
    return time.perf_counter() - began, result


def under_ncu():
    import torch

    calls = workloads()

    def region():
        torch.cuda.profiler.start()
        run_all(calls)
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()

    print("region", timed(region)[0])


def under_gpugauge():
    import gpugauge as gg

    calls = workloads()

    def measure(**options):
        return gg.measure(lambda: run_all(calls), counters=METRICS, **options)

    first_s, first = timed(lambda: measure(iterations=1))
    later_s = statistics.median(timed(lambda: measure(iterations=1))[0] for _ in range(3))
    converged_s, converged = timed(measure)
    alone = {index: gg.measure(calls[index], counters=METRICS, iterations=1) for index in ALONE}
    found = {
        "first_s": first_s,
        "later_s": later_s,
        "converged_s": converged_s,
        "converged": converged.converged,
        "rounds": converged.cycles.count,
        "kernels": [
            {name: d.counters[name].value for name in METRICS} for d in first.dispatches if d.kind == "kernel"
        ],
        "read_alone": [alone[i].counters[READ].value if i in alone else None for i in range(len(KERNELS))],
    }
    print(json.dumps(found))


def run_ncu():
    options = ["--clock-control", "none", "--profile-from-start", "off", "--metrics", ",".join(METRICS)]
    options += ["--csv", "--page", "raw", "--print-units", "base"]
    lines = run("ncu", *options, sys.executable, "-m", __spec__.name, "ncu").out.splitlines()
    region_s = next(float(line.split()[1]) for line in lines if line.startswith("region"))
    _, *rows = csv.DictReader(line for line in lines if line.startswith('"'))  # the first holds units
    return region_s, [{name: float(row[name].replace(",", "")) for name in METRICS} for row in rows]


def beside(ours, theirs):
    return "" if ours is None else f"{ours:,.0f} ({ours / theirs - 1:+.2%})"


def main():
    region_s, theirs = run_ncu()
    ours = json.loads(run(sys.executable, "-m", __spec__.name, "gpugauge").out)
    ending = "converged" if ours["converged"] else "not converged"
    seconds = {
        "ncu, its profiled region": region_s,
        "gpugauge, first call": ours["first_s"],
        "gpugauge, later calls": ours["later_s"],
        f"gpugauge, to ±1% ({ours['rounds']} rounds, {ending})": ours["converged_s"],
    }
    print_table(
        ["11 metrics, 7 kernels", "Seconds", "ncu takes"],
        [(what, f"{s:.3f}", f"{region_s / s:.1f}×") for what, s in seconds.items()],
    )
    print_table(
        ["Kernel (difference from ncu)", "Instructions", "Blocks", "Cycles", "Cold DRAM bytes read"],
        [
            (
                name,
                *(beside(our[m], their[m]) for m in (INSTRUCTIONS, BLOCKS, CYCLES)),
                beside(read, their[READ]),
            )
            for name, our, their, read in zip(
                KERNELS, ours["kernels"], theirs, ours["read_alone"], strict=True
            )
        ],
    )


if __name__ == "__main__":
    {"ncu": under_ncu, "gpugauge": under_gpugauge, "": main}["".join(sys.argv[1:])]()
