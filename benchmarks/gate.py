"""A gate at 5% over ten workloads, in fresh processes on an NVIDIA GPU: false alarms, and what it catches.

One process saves the baseline. Each of 20 others measures the workloads unchanged, and then 10% slower: with
a spinning kernel added, whose length an interleaved comparison has set in yet another process.

Each process has the GPU to itself, as in CI. With `--crowded` all hold their memory at once, which puts each
one's data in another place.

Needs torch. `--out FOLDER` keeps the captures, and `--judge FOLDER` reads them again without a GPU.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import statistics
import tempfile
from pathlib import Path

import gpugauge as gg
from benchmarks.harness import print_table
from gpugauge.api.measurement import save_measurements
from gpugauge.capture.measurements import read_measurements
from gpugauge.capture.reader import CaptureReader

PROCESSES = 20
LIMIT_PERCENT = 5
SLOWDOWN = 0.10
QUICK = {"timeout": 0.3}


def slowed(workload, cycles, every):
    """No kernel is as short as a tenth of the smallest workloads, so they spin only in every n-th call."""
    import torch

    calls = itertools.count(1)

    def call():
        workload()
        if next(calls) % every == 0:
            torch.cuda._sleep(cycles)

    return call


def calibrate(made, out):
    def spin_ns(cycles):
        return gg.measure(slowed(lambda: None, cycles, 1), **QUICK).time.value

    least_ns = spin_ns(1)
    cycles_per_ns = 20_000 / (spin_ns(20_001) - least_ns)
    spins = {}
    for name, workload in made.items():
        wanted_ns = SLOWDOWN * gg.measure(workload, **QUICK).time.value
        every = 2 ** max(0, math.ceil(math.log2(1.2 * least_ns / wanted_ns)))
        cycles, ratio = cycles_per_ns * (wanted_ns * every - least_ns), 1 + SLOWDOWN
        for _ in range(2):
            cycles = max(1, round(cycles + cycles_per_ns * every * wanted_ns * (1 - (ratio - 1) / SLOWDOWN)))
            found = gg.compare(workload, slowed(workload, cycles, every), precision=0.004, **QUICK).ratio
            ratio = found.value
        spins[name] = {"cycles": cycles, "every": every, "ratio": ratio, "half_width": found.half_width}
    (out / "spins.json").write_text(json.dumps(spins))


def save(made, path):
    measured = [gg.measure(each, name=name, timeout=1) for name, each in made.items()]
    save_measurements(measured, path, append=False, force=False)


def child(role, out, pipe):
    from benchmarks.cuda_workloads import workloads

    made = workloads()
    pipe.send("ready")
    pipe.recv()
    if role == "calibration":
        calibrate(made, out)
    else:
        save(made, out / f"same-{role:02}.gauge")
        if role:
            spins = json.loads((out / "spins.json").read_text())
            slow = {name: slowed(made[name], s["cycles"], s["every"]) for name, s in spins.items()}
            save(slow, out / f"slow-{role:02}.gauge")
    pipe.send("done")
    pipe.recv()


def measure(out, processes, crowded):
    # Imported once for all. Nothing has started CUDA yet, so each child starts its own driver.
    import benchmarks.cuda_workloads  # noqa: F401

    roles = ["calibration", *range(processes + 1)]
    for together in [roles] if crowded else [[role] for role in roles]:
        take_turns(together, out)


def take_turns(roles, out):
    """All start CUDA at once, and then use the GPU one at a time while the others keep still."""
    context, pipes = multiprocessing.get_context("fork"), []
    for role in roles:
        ours, theirs = context.Pipe()
        context.Process(target=child, args=(role, out, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    for pipe in pipes:
        pipe.send("go")
        pipe.recv()
    for running in multiprocessing.active_children():
        running.kill()
        running.join()


def gates(pairs):
    return [gg.diff(old, new, fail_above=LIMIT_PERCENT) for old, new in pairs]


def judge(out):
    (baseline, *same), slow = (sorted(out.glob(f"{kind}-*.gauge")) for kind in ("same", "slow"))
    stored = read_measurements(CaptureReader(baseline))
    unchanged, slower = (gates((baseline, each) for each in runs) for runs in (same, slow))
    rows = []
    for name, spin in json.loads((out / "spins.json").read_text()).items():
        ratios = [
            [c.ratio.value - 1 for d in diffs for c in d.changes if c.name == name]
            for diffs in (unchanged, slower)
        ]
        alarms, caught = (
            [failure.reason for d in diffs for failure in d.gate.failures if failure.label == name]
            for diffs in (unchanged, slower)
        )
        time_us = statistics.mean(m.figures.time.value / 1e3 for m in stored if m.figures.name == name)
        rows.append(
            [
                name,
                f"{time_us:.2f}",
                spread(ratios[0]),
                f"{len(alarms)} of {len(same)}",
                f"{spin['ratio'] - 1:+.1%}",
                spread(ratios[1]),
                f"{caught.count('slower')} of {len(slow)}",
            ]
        )
    print(f"\n{stored[0].source.devices[0].name}")
    print_table(["workload", "µs", "unchanged", "false alarms", "true slowdown", "slowed", "caught"], rows)
    print(f"\nFalse alarms: {sum(not d.gate.passed for d in unchanged)} of {len(same)} processes.")
    crossed = gates(itertools.permutations([baseline, *same], 2))
    print(f"With each as the baseline in turn: {sum(not d.gate.passed for d in crossed)} of {len(crossed)}.")


def spread(shares):
    return f"{min(shares):+.1%} to {max(shares):+.1%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--judge", type=Path)
    parser.add_argument("--processes", type=int, default=PROCESSES)
    parser.add_argument("--crowded", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = options.judge or options.out or Path(scratch)
        if not options.judge:
            out.mkdir(parents=True, exist_ok=True)
            measure(out, options.processes, options.crowded)
        judge(out)


if __name__ == "__main__":
    main()
