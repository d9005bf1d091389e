"""Captures for the tests of reports and exports."""

import numpy as np
import pyarrow as pa

from gpugauge.capture.measurements import to_batches
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import labels, same_label
from gpugauge.model.locations import checksum
from gpugauge.model.measurement import Conditions, Dispatch, Estimate, Figures, Missing, ScopeFigures
from gpugauge.model.source import Device, Source
from gpugauge.model.stacks import Frame, StackTree
from gpugauge.model.tables import SCHEMAS, Batch, plain
from tests.analysis.captures import between, kernel

HOSTILE = "</script><img src=x onerror=alert(1)><!-- \"'&amp; {{ 7*7 }} \\ \x1b[31m\u2028😀"
PEAK = ".avg.pct_of_peak_sustained_elapsed"


def many_kernels(root, rows, shuffled=False, part_rows=1 << 18):
    """Kernels of random lengths on two queues. Returns the sum of their lengths."""
    random = np.random.default_rng(0)
    length = random.integers(1, 20_000, rows)
    start = np.cumsum(length + random.integers(0, 3_000, rows)) - length
    work = {
        "queue": labels(np.arange(rows) % 2, ["stream 7", "stream 9"]),
        "name": labels(random.integers(0, 5, rows), [f"kernel_{n}" for n in range(5)]),
        "kind": same_label("kernel", rows),
        "submit_ns": start - random.integers(0, 3_000, rows),
        "start_ns": start,
        "end_ns": start + length,
    }
    table = pa.table(work).take(random.permutation(rows)) if shuffled else pa.table(work)
    with SourceWriter(root, Source()) as writer:
        for first in range(0, rows, part_rows):
            writer.write(Batch("work", table[first : first + part_rows]))
            writer.flush()
    return int(length.sum())


TRAIN_PY = """def main():
    step(load())
def load():
    return next(loader)  # SECRET
def step(batch):
    with scope("fwd/bwd"):
        # <b>bold</b>
        y = batch @ weights
        return y.relu().item()
"""


def training(root, steps=20):
    """Steps of 10 ms with stacks: a loader, a product and a blocking read. Also writes train.py."""
    (script := root.parent / "train.py").write_text(TRAIN_PY)
    tree = StackTree()

    def stack(function, line, *library):
        own = [
            Frame("train.py", at, name, True, None, checksum(script))
            for name, at in (("main", 2), (function, line))
        ]
        return tree.add([*own, *(Frame("torch/lib.py", 70, name, False) for name in library)])

    load, product, read = stack("load", 4, "__next__"), stack("step", 8), stack("step", 9, "item")
    scope = {"scope_levels": '["fwd/bwd"]', "thread": 9}
    tables = {name: [] for name in ("work", "calls", "scopes", "stack_samples", "frames", "telemetry")}
    for n in range(steps):
        t = 10_000 * n
        for at, (name, start, end, own) in enumerate(
            [("gemm", 6100, 9000, product), ("relu", 9000, 9900, read)]
        ):
            launch = {"correlation": 2 * n + at, "stack": own}
            submit = t + 6000 + 50 * at
            tables["work"].append(
                kernel(t + start, t + end, submit, name=name, scope="fwd/bwd", frame=n, **scope, **launch)
            )
            tables["calls"].append(
                between(submit, submit + 20, thread=9, name="cudaLaunchKernel", kind="launch", **launch)
            )
        tables["calls"].append(
            between(t + 6100, t + 9950, thread=9, name="cudaStreamSynchronize", kind="wait", stack=read)
        )
        tables["scopes"].append(between(t + 6000, t + 9990, path="fwd/bwd", **scope))
        for start, end, own in ((0, 6000, load), (6000, 6050, product), (6050, 10_000, read)):
            tables["stack_samples"].append(between(t + start, t + end, thread=9, stack=own))
        tables["frames"].append(between(t, t + 10_000, stream="steps"))
        tables["telemetry"].append(
            {"device": 0, "time_ns": 1000 * t, "name": "memory_bytes", "value": 2.0**30 * (1 + n % 3)}
        )
    source = Source(pid=1, program="train.py", devices=[Device(name="Test GPU")])
    with SourceWriter(root, source) as writer:
        writer.write(Batch("stacks", tree.new_rows()))
        for table, rows in tables.items():
            part = pa.Table.from_pylist(rows, plain(SCHEMAS[table]))
            writer.write(Batch(table, part.drop_columns("id") if "id" in part.column_names else part))
    return root


def estimate(value, converged=True):
    return Estimate(value, value * 0.995, value * 1.005, 300, converged, value * 0.97, value, value * 1.02)


def dispatch(index, name, time_ns, flops, dram_bytes):
    counters = {
        "sm__throughput" + PEAK: 100 * flops / time_ns / 6e5,
        "gpu__compute_memory_throughput" + PEAK: 100 * dram_bytes / time_ns / 3e3,
        "flops": flops,
        "dram_bytes": dram_bytes,
        "peak_flops_per_s": 6e14,
        "peak_dram_bytes_per_s": 3e12,
    }
    estimates = {name: estimate(value) for name, value in counters.items()}
    return Dispatch(index, name, "kernel", estimate(time_ns), "block", (256, 1, 1), counters=estimates)


def figures(name="attention", kernel="gemm", converged=True, **params):
    return Figures(
        name,
        params,
        Conditions("cuda", "busy", "cold", "burst", clock_mhz=1980.0),
        estimate(300e3, converged),
        estimate(310e3),
        estimate(20e3),
        scopes={"block": ScopeFigures("block", estimate(300e3), estimate(310e3), 1.0)},
        dispatches=(dispatch(0, kernel, 240e3, 1.2e11, 1e8), dispatch(1, "softmax", 60e3, 2e8, 1.5e8)),
        counters={
            "sm__throughput" + PEAK: estimate(67.0),
            "gpu__compute_memory_throughput" + PEAK: estimate(30.0),
            "l2_hits": Missing("this chip lacks it"),
        },
        passes=3,
    )


def samples(number=0):
    time = np.random.default_rng(0).normal(300e3, 3e3, 300) + 40e3 * (np.arange(300) < 10)
    clock = np.where(np.arange(300) < 200, 1980.0, 1965.0)
    return pa.table(
        {
            "measurement": np.full(600, number, np.int32),
            "iteration": np.tile(np.arange(300, dtype=np.int32), 2),
            "level": same_label("workload", 600),
            "counter": labels(np.arange(600) // 300, ["time", "clock_mhz"]),
            "value": np.r_[time, clock],
            "scored": np.tile(np.arange(300) >= 10, 2),
        }
    )


def measurements(root, *measured):
    with SourceWriter(root, Source(kind="measurement", devices=[Device(name="Test GPU")])) as writer:
        for number, one in enumerate(measured):
            for batch in to_batches(one, number):
                writer.write(batch)
            writer.write(Batch("samples", samples(number)))
    return root
