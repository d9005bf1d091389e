"""`gg.explain` beside Nsight Compute, on kernels with planted faults and on their mended twins.

Needs an NVIDIA GPU, nvcc, PyTorch, Triton, CuPy, Numba and `ncu`. Each tool runs in a process of its own,
and each row is printed as it comes.

    python -m benchmarks.explain speed
    python -m benchmarks.explain causes      # then what `ncu --set full` ranks first
    python -m benchmarks.explain shares      # by line, beside ncu's with its usual period and a short one
    python -m benchmarks.explain everyday    # more kinds of workload, and healthy ones; without ncu
    python -m benchmarks.explain applied     # the same, for kernels from applications
"""

import csv
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from benchmarks.harness import print_table, run
from benchmarks.planted import applied, everyday
from benchmarks.planted.cases import cases, planted_lines

TIMED = ("transpose", "tile", "state", "product", "strided", "big_tile", "wide_activation", "ieee")
# Shares by line are compared where ncu has this much of a kernel in the kernel's own file. It leaves
# tl.sum and the like in Triton's files, and gpugauge moves them to the calling line.
OWN_FILE = 0.98
# ncu's option gives the period as 2 ** (5 + value) cycles. On an H100 it chooses 2,048 by itself.
PERIODS = {"ncu": "auto", "ncu at 128 cycles": "2"}
WITHOUT_TWINS = ("speed", "shares")
SETS = {"everyday": everyday.cases, "applied": applied.cases}


def warm_cases(section):
    import torch

    every = SETS.get(section, cases)()
    every.sort(key=lambda case: case.name not in TIMED)
    every = every[: len(TIMED)] if section == "speed" else every
    for case in every:
        case.slow()
        if case.mended and section not in WITHOUT_TWINS:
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
    for case in warm_cases(section):
        seconds, slow = timed(explain, case.slow)
        mended = explain(case.mended) if case.mended and section not in WITHOUT_TWINS else slow
        found = {
            "name": case.name,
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
        print(json.dumps(found), flush=True)


def under_ncu(section):
    import torch

    def region(case):
        torch.cuda.profiler.start()
        case.slow()
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()

    for case in warm_cases(section):
        print(json.dumps({"name": case.name, "seconds": timed(region, case)[0]}), flush=True)


def results(tool, section, wrapper=()):
    """What a process of `tool` finds for each case, as it comes."""
    command = [*wrapper, sys.executable, "-m", __spec__.name, tool, section]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        yield from (json.loads(line) for line in child.stdout if line.startswith("{"))
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)


def ncu(report, *options):
    return ["ncu", *options, "--clock-control", "none", "--profile-from-start", "off", "-f", "-o", report]


def ncu_page(report, *page):
    return run("ncu", "--import", report, "--csv", "--page", *page).out.splitlines()


def ncu_first_rules(report):
    """For each kernel, the rule to which ncu gives the largest speedup, of the whole kernel if any."""
    rules = defaultdict(list)
    for row in csv.DictReader(ncu_page(report, "details")):
        if row["Estimated Speedup"]:
            of_whole = row["Estimated Speedup Type"] == "global"
            rules[row["ID"]].append((of_whole, float(row["Estimated Speedup"]), row["Rule Name"]))
    return [max(found)[-1] for found in rules.values()]


def ncu_samples(report):
    """For each kernel, each instruction's samples and lines. A kernel has a section for each of its files."""
    kernels, files, function = [], set(), None
    for row in csv.reader(ncu_page(report, "source", "--print-source", "cuda,sass")):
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


def ncu_shares(instructions, source):
    """Each line's share of a kernel's samples, for the lines of this file."""
    total, shares = sum(samples for samples, _ in instructions.values()), Counter()
    for samples, places in instructions.values():
        # ncu lists an inlined instruction on its callers' lines too. Those come later in these files.
        if lines := [line for file, line in places if file == source]:
            shares[min(lines)] += samples / total
    return shares


def print_times(found, section, report):
    """Runs `ncu --set full` on the kernels in `found`, which writes `report`."""

    def rows():
        pairs = []
        for ours, theirs in zip(found, results("ncu", section, ncu(report, "--set", "full")), strict=True):
            pairs.append((ours["seconds"], theirs["seconds"]))
            yield ours["name"], *pairs[-1]
        yield "All, with set-up", *map(sum, zip(*pairs, strict=True))

    print_table(
        ["Kernel", "gg.explain, s", "ncu --set full, s", "ncu takes"],
        ((name, f"{our:.2f}", f"{their:.2f}", f"{their / our:.1f}×") for name, our, their in rows()),
    )


def is_right(ours):
    if not ours["planted"] or not ours["causes"]:
        return not ours["planted"] and not ours["causes"]
    kind, line, _ = ours["causes"][0]
    return kind in ours["planted"] and (line in ours["planted_lines"] or not ours["planted_lines"])


def first_cause(ours):
    first = "{}, line {}".format(*ours["causes"][0]) if ours["causes"] else "none"
    return first if is_right(ours) else f"{first} (WRONG)"


def cost_over_gain(ours):
    """A twin mends every planted fault, and so gains what they cost together. 0 if none was found."""
    return sum(ns for kind, _, ns in ours["causes"] if kind in ours["planted"]) / (ours["gain_ns"] or 1)


def print_causes(coming):
    """Prints a row for each result, and then the score. Gives the results."""
    coming, kept = itertools.tee(coming)
    print_table(
        ["Kernel", "Planted", "First cause", "Cost / gain", "Twin's causes"],
        (
            (
                ours["name"],
                ", ".join(ours["planted"]) or "nothing",
                first_cause(ours),
                f"{cost_over_gain(ours):.2f}" if ours["planted"] else "",
                ", ".join(ours["twin_kinds"]),
            )
            for ours in coming
        ),
    )
    found = list(kept)
    faulty = [ours for ours in found if ours["planted"]]
    print(f"\nA planted cause first, with its line: {sum(map(is_right, faulty))} of {len(faulty)}.")
    accused = [ours["name"] for ours in faulty if {*ours["planted"]} & {*ours["twin_kinds"]}]
    print(f"Twins accused of it: {accused}.")
    factors = [max(ratio, 1 / ratio) for ratio in map(cost_over_gain, faulty) if ratio > 0]
    print(f"Costs are off by {statistics.median(factors):.2f}× at the median, {max(factors):.2f}× at most.")
    if healthy := [ours for ours in found if not ours["planted"]]:
        accused = [ours["name"] for ours in healthy if ours["causes"]]
        print(f"Of {len(healthy)} healthy workloads, these have causes: {accused}.")
    return found


def speed(report):
    print_times(list(results("gpugauge", "speed")), "speed", report)


def causes(report):
    found = print_causes(results("gpugauge", "causes"))
    print_times(found, "causes", report)
    rules = zip(found, ncu_first_rules(report), strict=True)
    print_table(
        ["Kernel", "gpugauge's first", "ncu's first"],
        ((ours["name"], first_cause(ours), rule) for ours, rule in rules),
    )


def shares(report):
    found = list(results("gpugauge", "shares"))
    by_tool = {
        "gpugauge": [Counter({int(at): share for at, share in ours["shares"].items()}) for ours in found]
    }
    for tool, period in PERIODS.items():
        metrics = "smsp__pcsamp_sample_count,group:smsp__pcsamp_warp_stall_reasons"
        list(results("ncu", "shares", ncu(report, "--metrics", metrics, "--warp-sampling-interval", period)))
        pairs = zip(ncu_samples(report), found, strict=True)
        by_tool[tool] = [ncu_shares(instructions, ours["file"]) for instructions, ours in pairs]
        compared = [at for at, lines in enumerate(by_tool["ncu"]) if lines.total() >= OWN_FILE]
        for other in itertools.takewhile(tool.__ne__, by_tool):
            gaps = {found[at]["name"]: largest_gap(by_tool[other][at], by_tool[tool][at]) for at in compared}
            over = {name: round(gap, 1) for name, gap in gaps.items() if gap > 5}
            print(
                f"{other} and {tool}: {statistics.median(gaps.values()):.1f} points apart at the median of "
                f"{len(gaps)} kernels. Over 5: {over}.",
                flush=True,
            )


def largest_gap(one, other):
    """In points, between two shares of any line."""
    return 100 * max(abs(one[line] - other[line]) for line in one | other)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        {"gpugauge": under_gpugauge, "ncu": under_ncu}[sys.argv[1]](sys.argv[2])
    elif sys.argv[1] in SETS:
        print_causes(results("gpugauge", sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sections = {"speed": speed, "causes": causes, "shares": shares}
            sections[sys.argv[1]](Path(scratch, "planted.ncu-rep"))
