"""`gg.explain` beside Nsight Compute, on kernels with one planted fault each and on their mended twins.

Needs an NVIDIA GPU, nvcc, PyTorch, Triton, CuPy and `ncu`. Each tool runs in a process of its own.

    python -m benchmarks.explain [FOLDER]

What the tools found is kept in FOLDER, and a tool whose results are there is not run again.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import run
from benchmarks.planted.cases import cases, planted_lines

# The kernels whose time to an answer is compared. They come first, so they bear all of each tool's set-up.
TIMED = ("transpose", "tile", "state", "product", "strided", "big_tile", "ieee", "wide_activation")


def warm_cases():
    import torch

    every = sorted(cases(), key=lambda case: case.name not in TIMED)
    for case in every:
        case.slow(), case.mended()
    torch.cuda.synchronize()
    return every


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def under_gpugauge():
    import gpugauge as gg

    every = warm_cases()
    explained = [timed(lambda slow: gg.explain(slow), case.slow) for case in every]
    found = {}
    for case, (seconds, slow) in zip(every, explained, strict=True):
        mended = gg.explain(case.mended)
        first = next(iter(slow.verdicts[0].causes), None)
        found[case.name] = {
            "planted": case.kind,
            "planted_lines": sorted(planted_lines(case.name, case.source)),
            "seconds": seconds,
            "gain_ns": slow.time.value - mended.time.value,
            "kind": first and first.kind,
            "line": first and first.location and first.location.line,
            "at_stake_ns": first and first.at_stake_ns,
            "twin_kinds": [cause.kind for cause in mended.verdicts[0].causes],
            "shares": {
                f"{Path(at.file).name}:{at.line}": at.sampled_share for at in slow.dispatches[0].lines
            },
        }
    print(json.dumps(found))


def under_ncu():
    import torch

    def region(case):
        torch.cuda.profiler.start()
        case.slow()
        torch.cuda.synchronize()
        torch.cuda.profiler.stop()

    print(json.dumps({case.name: timed(region, case)[0] for case in warm_cases()}))


def run_ncu(folder):
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "planted.ncu-rep")
        options = ["--set", "full", "--clock-control", "none", "--profile-from-start", "off", "-o", report]
        printed = run("ncu", *options, sys.executable, "-m", __spec__.name, "--ncu").out
        (folder / "ncu.json").write_text(next(line for line in printed.splitlines() if line.startswith("{")))
        for name, page in (("details", ["details"]), ("source", ["source", "--print-source", "cuda,sass"])):
            (folder / f"{name}.csv").write_text(run("ncu", "--import", report, "--csv", "--page", *page).out)


def ncu_rules(folder):
    return []


def ncu_shares(folder):
    return []


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "gpugauge.json").exists():
        (folder / "gpugauge.json").write_text(run(sys.executable, "-m", __spec__.name, "--gpugauge").out)
    if not (folder / "ncu.json").exists():
        run_ncu(folder)


if __name__ == "__main__":
    argument = "".join(sys.argv[1:])
    children = {"--gpugauge": under_gpugauge, "--ncu": under_ncu}
    children[argument]() if argument in children else main(Path(argument or tempfile.mkdtemp()))
