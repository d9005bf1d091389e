"""The gate at 5%, on random programs, lengths, cuts and planted slowdowns.

For the rates in the manual: python -m tests.analysis.diff.test_random_programs 2000
"""

import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from gpugauge.api.diff import diff
from tests.analysis.programs import IDLE, write

FAULTS = ["all kernels", "one kernel", "more layers", "new kernel", "host", "stalls", "late", "evaluation"]


class Program:
    """Training with accumulation, evaluation and a slow start, drawn from a seed."""

    def __init__(self, seed):
        draw = self.draw = random.Random(seed)

        def kernels(prefix, most):
            return [
                (f"{prefix}{draw.randrange(6)}", draw.uniform(5, 300)) for _ in range(draw.randint(2, most))
            ]

        self.layer, self.back, self.head = kernels("forward", 5), kernels("backward", 5), kernels("loss", 3)
        self.layers, self.batches = draw.randint(1, 4), draw.choice([1, 1, 2])
        self.optimiser = [("fused_adam", draw.uniform(10, 100))] * draw.randint(1, 3)
        self.every = draw.choice([None, None, draw.randint(5, 12)])
        self.evaluation = (self.layer * self.layers + [("accuracy", 10)]) * draw.randint(3, 8)
        self.marked, self.noise = draw.random() < 0.5, draw.choice([0.002, 0.01, 0.03])
        self.tuning = [row for row in self.layer for _ in range(draw.randint(0, 20))]
        self.compile_us = draw.choice([0, 1e6])

    def step(self, layers):
        batch = [("Memcpy HtoD", 5), *self.layer * layers, *self.head, *self.back * layers]
        return batch * self.batches + self.optimiser

    def run(self, root, fault=None):
        """A fault adds 12% to 50% to the steady steps."""
        draw, step = self.draw, self.step(self.layers)
        count, more = draw.randint(30, 100), draw.uniform(0.12, 0.5)
        steps = [list(step) for _ in range(count)]
        for after in range(self.every or count, count, self.every or count):
            steps[after][:0] = self.evaluation
        step_us = sum(us + 2 for rows in steps for _, us in rows) / count
        if fault == "more layers":
            added = more * step_us / self.batches / sum(us for _, us in self.layer + self.back)
            steps = [rows[: -len(step)] + self.step(self.layers + int(added) + 1) for rows in steps]
        elif fault in ("all kernels", "one kernel", "late"):
            names = {self.back[0][0]} if fault == "one kernel" else {name for name, _ in step}
            first = count // 2 if fault == "late" else 0
            share = sum(us for rows in steps[first:] for name, us in rows if name in names) / count / step_us
            steps[first:] = [
                [(n, us * (1 + more / share * (n in names))) for n, us in r] for r in steps[first:]
            ]
        elif fault in ("new kernel", "host"):
            steps = [[(IDLE if fault == "host" else "extra", more * step_us), *rows] for rows in steps]
        elif fault in ("stalls", "evaluation"):
            places = draw.sample(range(3, count - 1), draw.randint(1, 3))
            for at in places:
                steps[at].insert(
                    1, (IDLE if fault == "stalls" else "accuracy", more * step_us * count / len(places))
                )
        steps[0][1:1] = [*self.tuning, (IDLE, self.compile_us)]
        cut_off = step[: draw.randrange(len(step))]
        before, seed = [("init", 20)] * draw.randint(0, 50), draw.randrange(1 << 30)
        return write(
            root, steps, marked=self.marked, before=before, after=cut_off, noise=self.noise, seed=seed
        )


def wrong_verdicts(folder, seeds):
    """For each seed, one unchanged run and one with a fault. Gives the seeds and what went wrong."""
    for seed in seeds:
        program, fault = Program(seed), FAULTS[seed % len(FAULTS)]
        old, same, slower = (
            program.run(folder / f"{seed}-{n}", f) for n, f in enumerate([None, None, fault])
        )
        if failures := diff(old, same, fail_above=5).gate.failures:
            yield seed, "false alarm", failures[0].message
        if diff(old, slower, fail_above=5).gate.passed:
            yield seed, "miss", fault


def test_no_regression_passes_and_no_unchanged_program_fails(tmp_path):
    assert list(wrong_verdicts(tmp_path, range(48))) == []


if __name__ == "__main__":
    count, wrong = int(sys.argv[1]), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for found in wrong_verdicts(Path(scratch), range(1000, 1000 + count)):
            print(*found)
            wrong[found[1]] += 1
    print(f"Of {count:,} each: {wrong['miss']} misses, {wrong['false alarm']} false alarms")
