"""A long training run for the benchmarks of reports and exports: python -m benchmarks.report_inputs OUT ROWS

Names come in random order and every time is noisy, so it compresses worse than a real trace. With a third
argument, `host`, each kernel also has its stack and its launch, and the host's stacks are sampled.
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import labels, same_label, triples
from gpugauge.model.source import Device, Source
from gpugauge.model.stacks import Frame, StackTree
from gpugauge.model.tables import Batch

STEP_ROWS, SCOPE_ROWS, BATCH_ROWS = 1_000, 50, 250_000
LINES, SAMPLE_ROWS = 50, 50
NAMES = [f"void library::kernel_{n}<float, {n % 7}>(float const*, float*, int)" for n in range(500)]
PATHS = [f"{phase}/layer {n}" for phase in ("forward", "backward") for n in range(10)]


def stack_tree():
    """Fifty lines for each scope, 30 frames deep. Gives the tree and the node of each."""
    tree = StackTree()

    def library(name):
        return [Frame("torch/nn/module.py", 1700 + depth, f"{name}_{depth}", False) for depth in range(9)]

    nodes = [
        tree.add(
            [
                *(Frame("train.py", 40 + layer // 10, "step", True), *library("model")),
                *(Frame("model.py", 100 + layer, "forward", True), *library("layer")),
                *(Frame("model.py", 200 + line, "block", True), *library("operator")),
            ]
        )
        for layer in range(len(PATHS))
        for line in range(LINES)
    ]
    return tree, np.array(nodes, np.int32)


def host_batches(work):
    submit = work["submit_ns"]
    own = {name: work[name] for name in ("pid", "thread", "stack", "correlation")}
    end = submit + np.minimum(np.diff(submit, append=submit[-1] + 4_000), 4_000) * 3 // 4
    launch = {"name": same_label("cudaLaunchKernel", len(end)), "kind": same_label("launch", len(end))}
    yield Batch("calls", pa.table({**own, **launch, "start_ns": submit, "end_ns": end}))
    sampled = {name: own[name][::SAMPLE_ROWS][:-1] for name in ("pid", "thread", "stack")}
    edges = submit[::SAMPLE_ROWS]
    yield Batch("stack_samples", pa.table({**sampled, "start_ns": edges[:-1], "end_ns": edges[1:]}))


def batches(ids, began_ns, random, stacks):
    rows = len(ids)
    name = random.integers(len(NAMES), size=rows)
    length = (random.lognormal(0, 0.3, rows) * (2_000 + 60 * name)).astype(np.int64)
    # One kernel in twenty starts before the one ahead of it has ended.
    gap = np.where(random.random(rows) < 0.05, -500, random.integers(800, 4_000, rows))
    end = began_ns + np.cumsum(length + gap)
    start = end - length
    submit = np.sort(start - random.integers(5_000, 60_000, rows))
    same = np.ones(rows, np.int64)
    work = {
        "device": np.zeros(rows, np.int32),
        "queue": labels(np.maximum(name % 16 - 12, 0), [f"stream {n}" for n in (7, 20, 21, 24)]),
        "pid": same * 100,
        "thread": same * 100,
        "name": labels(name, NAMES),
        "kind": same_label("kernel", rows),
        "scope": labels(ids % STEP_ROWS // SCOPE_ROWS, PATHS),
        "frame": ids // STEP_ROWS,
        "submit_ns": submit,
        "start_ns": start,
        "end_ns": end,
        "grid": triples(np.column_stack([name * 8 + 1, same, same])),
        "block": triples(np.column_stack([128 << name % 3, same, same])),
        "registers": (16 + name % 200).astype(np.int32),
    }
    if stacks is not None:
        work |= {"stack": stacks[ids % STEP_ROWS // SCOPE_ROWS * LINES + name % LINES], "correlation": ids}
        yield from host_batches(work)
    yield Batch("work", pa.table(work))
    for table, every in (("scopes", SCOPE_ROWS), ("frames", STEP_ROWS)):
        ranges = {
            "pid": work["pid"][::every],
            "start_ns": submit[::every],
            "end_ns": submit[every - 1 :: every],
        }
        if table == "scopes":
            ranges |= {"thread": ranges["pid"], "path": work["scope"][::every]}
        else:
            ranges["stream"] = same_label("steps", rows // every)
        yield Batch(table, pa.table(ranges))


def make(root, rows, with_host=False):
    random, began_ns = np.random.default_rng(0), 100_000
    with SourceWriter(root, Source(pid=100, program="train.py", devices=[Device(name="GPU")])) as writer:
        tree, stacks = stack_tree()
        if with_host:
            writer.write(Batch("stacks", tree.new_rows()))
        for first in range(0, rows, BATCH_ROWS):
            for batch in batches(
                np.arange(first, min(first + BATCH_ROWS, rows)),
                began_ns,
                random,
                stacks if with_host else None,
            ):
                writer.write(batch)
                if batch.table == "work":
                    began_ns = batch.rows["end_ns"][-1].as_py() + 100_000


if __name__ == "__main__":
    make(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] == ["host"])
