"""`gg.explain` beside Nsight Compute, on kernels with planted faults and on their mended twins.

Needs an NVIDIA GPU, nvcc, PyTorch, Triton, CuPy, Numba and `ncu`. Each tool runs in a process of its own.

    python -m benchmarks.explain speed
    python -m benchmarks.explain causes FOLDER    # a tool whose results are in FOLDER is not run again
    python -m benchmarks.explain everyday         # more kinds of workload, and healthy ones; without ncu
"""

import csv
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.harness import print_table, run
from benchmarks.planted import everyday
from benchmarks.planted.cases import cases, planted_lines

TIMED = ("transpose", "tile", "state", "product", "strided", "big_tile", "wide_activation", "ieee")
# Shares by line are compared where ncu has this much of a kernel in the kernel's own file. It leaves
# tl.sum and the like in Triton's files, and gpugauge moves them to the calling line.
OWN_FILE = 0.98


def warm_cases(section):
    import torch

    every = everyday.cases() if section == "everyday" else cases()
    every.sort(key=lambda case: case.name not in TIMED)
    every = every[: len(TIMED)] if section == "speed" else every
    for case in every:
        case.slow()
        if case.mended and section != "speed":
            case.mended()
    torch.cuda.synchronize()
    return every


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def explain(workload):
    import gpugauge as gg  # so that the first call's time holds the import

    return gg.explain(workload)


def ranked_causes(explained):
    every = (cause for group in explained.kernels for cause in group.causes)
    return sorted(every, key=lambda cause: -cause.at_stake_ns)


def under_gpugauge(section):
    found = {}
    for case in warm_cases(section):
        seconds, slow = timed(explain, case.slow)
        mended = explain(case.mended) if case.mended and section != "speed" else slow
        found[case.name] = {
            "planted": case.kind.split(),
            "planted_lines": sorted(planted_lines(case.name, case.source)),
            "file": case.source.name,
            "seconds": seconds,
            "causes": [(c.kind, c.location and c.location.line, c.at_stake_ns) for c in ranked_causes(slow)],
            "gain_ns": slow.time.value - mended.time.value,
            "twin_kinds": [cause.kind for cause in ranked_causes(mended)],
            "shares": {
                at.line: at.sampled_share
                for at in slow.kernels[0].lines
                if at.file.endswith(case.source.name)
            },
        }
    print(json.dumps(found))


def under_ncu(section):
    import torch

    def region(case):
        torch.cuda.profiler.start()
        case.slow()
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()

    print(json.dumps({case.name: timed(region, case)[0] for case in warm_cases(section)}))


def run_gpugauge(section):
    return run(sys.executable, "-m", __spec__.name, "gpugauge", section).out


def run_ncu(section, folder=None):
    """Gives the seconds of each profiled region, and writes the report's tables into `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "planted.ncu-rep")
        options = ["--set", "full", "--clock-control", "none", "--profile-from-start", "off", "-o", report]
        printed = run("ncu", *options, sys.executable, "-m", __spec__.name, "ncu", section).out
        pages = {"details": ["details"], "source": ["source", "--print-source", "cuda,sass"]}
        for name, page in pages.items() if folder else ():
            (folder / f"{name}.csv").write_text(run("ncu", "--import", report, "--csv", "--page", *page).out)
    return next(line for line in printed.splitlines() if line.startswith("{"))


def ncu_first_rules(folder):
    """For each kernel, the rule to which ncu gives the largest speedup, of the whole kernel if any."""
    rules = defaultdict(list)
    for row in csv.DictReader((folder / "details.csv").read_text().splitlines()):
        if row["Estimated Speedup"]:
            of_whole = row["Estimated Speedup Type"] == "global"
            rules[row["ID"]].append((of_whole, float(row["Estimated Speedup"]), row["Rule Name"]))
    return [max(found)[-1] for found in rules.values()]


def ncu_samples(folder):
    """For each kernel, each instruction's samples and lines. A kernel has a section for each of its files."""
    kernels, files, function = [], set(), None
    for row in csv.reader((folder / "source.csv").read_text().splitlines()):
        if row[0] == "File Path":
            file = Path(row[1]).name
        elif row[0] == "Function Name":
            if row[1] != function or file in files:
                kernels.append({})
                function, files = row[1], set()
            files.add(file)
        elif row[0].isdecimal():
            line = int(row[0])
        elif row[2].startswith("0x"):
            kernels[-1].setdefault(row[2], (int(row[4]), []))[1].append((file, line))
    return kernels


def largest_gap(ours, instructions):
    """In points, between our share of any line and ncu's."""
    total, theirs = sum(samples for samples, _ in instructions.values()), Counter()
    for samples, places in instructions.values():
        # ncu lists an inlined instruction on its callers' lines too. Those come later in these files.
        if lines := [line for file, line in places if file == ours["file"]]:
            theirs[min(lines)] += samples / total
    if theirs.total() < OWN_FILE:
        return None
    own = Counter({int(line): share for line, share in ours["shares"].items()})
    return 100 * max(abs(own[line] - theirs[line]) for line in own | theirs)


def speed():
    theirs, ours = json.loads(run_ncu("speed")), json.loads(run_gpugauge("speed"))
    rows = [(name, ours[name]["seconds"], theirs[name]) for name in ours]
    rows.append(("All, with set-up", *(sum(row[at] for row in rows) for at in (1, 2))))
    print_table(
        ["Kernel", "gg.explain, s", "ncu --set full, s", "ncu takes"],
        [(name, f"{our:.2f}", f"{their:.2f}", f"{their / our:.1f}×") for name, our, their in rows],
    )


def print_causes(found, rules=()):
    """`rules` are those that ncu ranks first, in the order of `found`."""
    faulty = {name: ours for name, ours in found.items() if ours["planted"]}
    rows, right, factors = [], 0, []
    for (name, ours), rule in itertools.zip_longest(faulty.items(), rules, fillvalue=""):
        kind, line, _ = next(iter(ours["causes"]), (None, None, None))
        is_right = kind in ours["planted"] and (line in ours["planted_lines"] or not ours["planted_lines"])
        # A twin mends every planted fault, and so gains what they cost together.
        ratio = sum(ns for kind, _, ns in ours["causes"] if kind in ours["planted"]) / ours["gain_ns"]
        right, factors = right + is_right, factors + ([max(ratio, 1 / ratio)] if ratio else [])
        first = f"{kind}, line {line}" + ("" if is_right else " (WRONG)")
        rows.append(
            (name, ", ".join(ours["planted"]), first, rule, f"{ratio:.2f}", ", ".join(ours["twin_kinds"]))
        )
    print_table(
        ["Kernel", "Planted", "gpugauge's first", "ncu's first", "Cost / gain", "Twin's causes"], rows
    )
    print(f"\nA planted cause first, with its line: {right} of {len(faulty)}.")
    accused = [name for name, ours in faulty.items() if {*ours["planted"]} & {*ours["twin_kinds"]}]
    print(f"Twins accused of it: {accused}.")
    print(f"Costs are off by {statistics.median(factors):.2f}× at the median, {max(factors):.2f}× at most.")
    if healthy := found.keys() - faulty.keys():
        accused = {name: found[name]["causes"] for name in healthy if found[name]["causes"]}
        print(f"Of {len(healthy)} healthy workloads, these have causes: {accused}.")


def causes(folder):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for name, tool in (("gpugauge", run_gpugauge), ("ncu", lambda section: run_ncu(section, folder))):
        if not (folder / f"{name}.json").exists():
            (folder / f"{name}.json").write_text(tool("causes"))
    found = json.loads((folder / "gpugauge.json").read_text())
    print_causes(found, ncu_first_rules(folder))
    pairs = zip(found.items(), ncu_samples(folder), strict=True)
    gaps = {name: gap for (name, ours), samples in pairs if (gap := largest_gap(ours, samples)) is not None}
    worst = ", ".join(f"{name} {gaps[name]:.1f}" for name in sorted(gaps, key=gaps.get)[-4:])
    print(f"The largest gap to ncu's share of a line: {statistics.median(gaps.values()):.1f} points", end=" ")
    print(f"at the median of {len(gaps)} kernels. The worst: {worst}.")


if __name__ == "__main__":
    {
        "speed": speed,
        "causes": causes,
        "everyday": lambda: print_causes(json.loads(run_gpugauge("everyday"))),
        "gpugauge": under_gpugauge,
        "ncu": under_ncu,
    }[sys.argv[1]](*sys.argv[2:])
