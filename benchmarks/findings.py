"""Does the first finding name the planted line, and is the saving that it promises real?

    python benchmarks/findings.py [PATTERN ...] [--keep FOLDER]

Needs an NVIDIA GPU, PyTorch, JAX and CuPy. Each program in benchmarks/faults/ runs under `gpugauge run`, and
untraced both with its fault and mended. Those named held_* were held back while the rules were written.
With --keep, captures and timings stay in the folder, and a later run judges those that it finds there.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import print_table

FAULTS = Path(__file__).parent / "faults"
# Starting takes far longer than running, so this many processes start together and then take turns.
TOGETHER = 27
PATIENCE_S = 90
WAYS = ("traced", "faulty", "mended")


class Process:
    def __init__(self, program, way, folder):
        self.turn = folder / f"{program.stem}.{way}"
        self.ranks = 2 if "RANK" in program.read_text() else 1
        command = [sys.executable, program.name, *["mended"] * (way == "mended")]
        if way == "traced":
            capture = folder / f"{program.stem}.gauge"
            command = [sys.executable, "-m", "gpugauge", "run", "-o", capture, "--", *command]
        settings = {"TURN": str(self.turn), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        with self.file("log").open("w") as log:
            self.child = subprocess.Popen(
                command, cwd=FAULTS, env=os.environ | settings, stdout=log, stderr=log
            )

    def file(self, suffix):
        return Path(f"{self.turn}.{suffix}")

    def reach(self, suffix):
        deadline = time.monotonic() + PATIENCE_S
        while not self.file(suffix).exists() and self.child.poll() is None and time.monotonic() < deadline:
            time.sleep(0.005)


def run_all(programs, folder):
    runs = [
        (program, way)
        for program in programs
        for way in WAYS[: 3 if planted_line(program) else 1]
        if not (folder / f"{program.stem}.{way}.done").exists()
    ]
    if runs:
        # The first recording on a machine measures what tracing costs, and needs the machine to itself.
        first = [sys.executable, "-m", "gpugauge", "run", "-o", folder / "first.gauge", "--force", "--"]
        subprocess.run([*first, sys.executable, "healthy_cupy.py"], cwd=FAULTS, capture_output=True)
    waves = -(-len(runs) // TOGETHER)
    for wave in range(waves):
        processes = [Process(*run, folder) for run in runs if programs.index(run[0]) % waves == wave]
        for process in processes:
            for rank in range(process.ranks):
                process.reach(f"ready{rank}")
        for process in processes:
            process.file("go").touch()
            process.reach("done")
        for process in processes:
            process.file("exit").touch()
        for process in processes:
            process.child.wait()


def planted_line(program):
    lines = program.read_text().splitlines()
    return next((number for number, line in enumerate(lines, 1) if line.endswith("# planted")), None)


def judge(program, folder):
    """The table's row, whether the first finding is right, and the error of its promise."""
    import gpugauge as gg

    summary = gg.open(folder / f"{program.stem}.gauge").summary()
    first = next(iter(summary.findings), None)
    found = f"{first.kind} at {first.location}" if first else "none"
    if not (line := planted_line(program)):
        return [program.stem, found, first is None, "", "", ""], first is None, None
    place = first and first.location
    right = bool(place) and (place.file, place.line) == (program.name, line)
    traced_ns, faulty_ns, mended_ns = (
        json.loads((folder / f"{program.stem}.{way}.done").read_text())["step_ns"] for way in WAYS
    )
    # The step that gpugauge finds need not be the program's: one that calls a layer twice repeats twice.
    turns = max(1, round(traced_ns / summary.steady.time_ns)) if summary.steady else 0
    promised_ns, gain_ns = turns * ((first and first.step_at_stake_ns) or 0), faulty_ns - mended_ns
    error = promised_ns / gain_ns - 1
    figures = [f"{promised_ns / 1e6:.3f}", f"{gain_ns / 1e6:.3f}", f"{error:+.0%}"]
    return [program.stem, found, right, *figures], right, error


def report(programs, folder):
    results = [judge(program, folder) for program in programs]
    headings = ["Program", "First finding", "Right", "Promised, ms a step", "Gained", "Error"]
    print_table(headings, [row for row, _, _ in results])
    faulty = [(right, abs(error)) for _, right, error in results if error is not None]
    healthy = [right for _, right, error in results if error is None]
    print(f"\nQuiet: {sum(healthy)} of {len(healthy)} healthy programs.")
    if faulty:
        print(f"Named the planted line first: {sum(right for right, _ in faulty)} of {len(faulty)}.")
        print(f"Median error of the promised saving: {statistics.median(error for _, error in faulty):.0%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--keep", type=Path)
    options = parser.parse_args()
    matching = {path for pattern in options.patterns for path in FAULTS.glob(f"{pattern}.py")}
    programs = sorted(path for path in matching if "in steps(" in path.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        run_all(programs, folder)
        report(programs, folder)


if __name__ == "__main__":
    main()
