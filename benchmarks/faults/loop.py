"""What the programs with a planted fault share: the switch that mends the fault, and a timed loop.

`python PROGRAM.py` runs with the fault, and `python PROGRAM.py mended` without it.
"""

import json
import os
import sys
import time
from pathlib import Path

FAULT = "mended" not in sys.argv
WARM_UP = 4


def steps(count, wait):
    """Yields the steps' numbers, and prints the mean time of a step after the warm-up.

    `wait` blocks until the GPU has done its work.
    """
    count = int(os.environ.get("STEPS", count))
    for step in range(count):
        if step == 1:
            wait()
            _await_turn()
        if step == WARM_UP:
            wait()
            began = time.perf_counter_ns()
        yield step
    wait()
    result = json.dumps({"step_ns": (time.perf_counter_ns() - began) / (count - WARM_UP)})
    print(result, flush=True)
    if turn := os.environ.get("TURN"):
        if os.environ.get("RANK", "0") == "0":
            Path(f"{turn}.done").write_text(result)
        _await(f"{turn}.exit")


def _await_turn():
    """The benchmark starts many programs at once, and after their first steps gives each the GPU in turn."""
    if turn := os.environ.get("TURN"):
        Path(f"{turn}.ready{os.environ.get('RANK', 0)}").touch()
        _await(f"{turn}.go")


def _await(path):
    while not Path(path).exists():
        time.sleep(0.02)
