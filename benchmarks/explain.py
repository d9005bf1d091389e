"""`gg.explain` beside Nsight Compute, on kernels with one planted fault each and on their mended twins.

Needs an NVIDIA GPU, nvcc, PyTorch, Triton, CuPy and `ncu`. Each tool runs in a process of its own.

    python -m benchmarks.explain speed
    python -m benchmarks.explain causes FOLDER

A tool whose results are in FOLDER is not run again.
"""

import csv
import json
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.harness import print_table, run
from benchmarks.planted.cases import HELD_BACK, cases, planted_lines

TIMED = ("transpose", "tile", "state", "product", "strided", "big_tile", "wide_activation", "ieee")
# Shares by line are compared where ncu has this much of a kernel in the kernel's own file. It leaves
# tl.sum and the like in Triton's files, and gpugauge moves them to the calling line.
OWN_FILE = 0.98


def warm_cases(section):
    import torch

    every = sorted(cases(), key=lambda case: case.name not in TIMED)[
        : len(TIMED) if section == "speed" else None
    ]
    for case in every:
        case.slow()
    torch.cuda.synchronize()
    return every


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def explain(workload):
    import gpugauge as gg  # so that the first call's time holds the import

    return gg.explain(workload)


def under_gpugauge(section):
    every = warm_cases(section)
    explained = [timed(explain, case.slow) for case in every]
    found = {}
    for case, (seconds, slow) in zip(every, explained, strict=True):
        first = next(iter(slow.verdicts[0].causes), None)
        found[case.name] = {
            "planted": case.kind,
            "planted_lines": sorted(planted_lines(case.name, case.source)),
            "file": case.source.name,
            "seconds": seconds,
            "kind": first and first.kind,
            "line": first and first.location and first.location.line,
            "at_stake_ns": first and first.at_stake_ns,
            "shares": {
                at.line: at.sampled_share
                for at in slow.dispatches[0].lines
                if at.file.endswith(case.source.name)
            },
        }
        if section == "causes":
            mended = explain(case.mended)
            found[case.name]["gain_ns"] = slow.time.value - mended.time.value
            found[case.name]["twin_kinds"] = [cause.kind for cause in mended.verdicts[0].causes]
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


def causes(folder):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    for name, tool in (("gpugauge", run_gpugauge), ("ncu", lambda section: run_ncu(section, folder))):
        if not (folder / f"{name}.json").exists():
            (folder / f"{name}.json").write_text(tool("causes"))
    found = json.loads((folder / "gpugauge.json").read_text())
    rows, right, factors, gaps = [], set(), [], []
    for (name, ours), rule, samples in zip(
        found.items(), ncu_first_rules(folder), ncu_samples(folder), strict=True
    ):
        ratio, gap = None, largest_gap(ours, samples)
        if ours["kind"] == ours["planted"]:
            ratio = ours["at_stake_ns"] / ours["gain_ns"]
            factors.append(max(ratio, 1 / ratio))
            right |= {name} if not ours["planted_lines"] or ours["line"] in ours["planted_lines"] else set()
        gaps += [] if gap is None else [gap]
        first = f"{ours['kind']}, line {ours['line']}" + ("" if name in right else " (WRONG)")
        figures = ("" if ratio is None else f"{ratio:.2f}", "" if gap is None else f"{gap:.1f}")
        rows.append((name, ours["planted"], first, rule, *figures, ", ".join(ours["twin_kinds"])))
    headings = [
        "Kernel",
        "Planted",
        "gpugauge's first",
        "ncu's first",
        "Cost / gain",
        "Lines, points",
        "Twin's causes",
    ]
    print_table(headings, rows)
    print(f"\nThe planted cause first, with its line: {len(right)} of {len(found)};", end=" ")
    print(f"of those held back, {len(right & HELD_BACK)} of {len(HELD_BACK)}.")
    print(f"Twins accused of it: {sum(ours['planted'] in ours['twin_kinds'] for ours in found.values())}.")
    print(f"Costs are off by {statistics.median(factors):.2f}× at the median, {max(factors):.2f}× at most.")
    print(
        f"The largest gap to ncu's share of a line: {statistics.median(gaps):.1f} points at the median",
        end=" ",
    )
    print(f"of {len(gaps)} kernels, {max(gaps):.1f} at most.")


if __name__ == "__main__":
    {"speed": speed, "causes": causes, "gpugauge": under_gpugauge, "ncu": under_ncu}[sys.argv[1]](
        *sys.argv[2:]
    )
