"""How `gpugauge summary` grows with rows, with parts and with ranks."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import gpugauge, print_table, run

# Rows of each source, rows in a part, and sources. Each is compared with one a tenth of its size.
CASES = {
    "large parts": [(1_000_000, 1 << 18, 1), (10_000_000, 1 << 18, 1)],
    "small parts": [(1_000_000, 2_800, 1), (10_000_000, 2_800, 1)],
    "shuffled rows": [(1_000_000, 1 << 18, 1), (10_000_000, 1 << 18, 1)],
    "ranks": [(2_000, 2_000, 100), (2_000, 2_000, 1_000)],
}
KERNELS_IN_A_STEP = 1_000


def make(root, case, size):
    """A training run: three queues, 300 kernel names, nested scopes, steps, and a wait after each step."""
    import numpy as np

    from gpugauge.capture.writer import SourceWriter
    from gpugauge.model.source import Device, Source

    rows, part_rows, sources = CASES[case][size]
    for rank in range(sources):
        random = np.random.default_rng(rank)
        source = Source(pid=100 + rank, rank=rank if sources > 1 else None, devices=[Device(name="GPU")])
        order = random.permutation(rows) if case == "shuffled rows" else np.arange(rows)
        with SourceWriter(Path(root), source) as writer:
            for first in range(0, rows, part_rows):
                for batch in _batches(order[first : first + part_rows], random):
                    writer.write(batch)
                writer.flush()


def _batches(ids, random):
    import numpy as np
    import pyarrow as pa

    from gpugauge.columns.arrow import labels, same_label
    from gpugauge.model.tables import Batch

    names = [f"void library::kernel_{n}<float, {n % 7}>(float const*, float*, int)" for n in range(299)]
    paths = [f"{phase}/layer {n}" for phase in ("forward", "backward") for n in range(10)]
    step, place = np.divmod(ids, KERNELS_IN_A_STEP)
    start = step * 22_000_000 + place * 20_000
    name = np.where(place % 50 == 49, 299, place % 299)
    work = {
        "device": np.zeros(len(ids), np.int32),
        "queue": labels(np.where(name == 299, 2, place % 10 == 0), ["stream 7", "stream 8", "stream 9"]),
        "name": labels(name, [*names, "ncclDevKernel_AllReduce_Sum_f32_RING_LL"]),
        "kind": same_label("kernel", len(ids)),
        "scope": labels(place // 50, paths),
        "frame": step,
        "submit_ns": start - 5_000 - place * 8_000,
        "start_ns": start,
        "end_ns": start + (random.lognormal(0, 0.3, len(ids)) * (4_000 + 80 * name)).astype(np.int64),
    }
    yield Batch("work", pa.table(work))
    opens, begins = place % 50 == 0, place == 0
    at = work["submit_ns"][opens]
    scopes = {"path": labels(place[opens] // 50, paths), "start_ns": at, "end_ns": at + 590_000}
    yield Batch("scopes", pa.table(scopes))
    at = start[begins]
    steps = {"id": step[begins], "stream": same_label("steps", len(at)), "start_ns": at}
    yield Batch("frames", pa.table(steps | {"end_ns": at + 22_000_000}))
    waits = {"name": same_label("cudaStreamSynchronize", len(at)), "start_ns": at + 12_000_000}
    yield Batch("calls", pa.table(waits | {"end_ns": at + 20_100_000}))


def measure(case, size):
    rows, _, sources = CASES[case][size]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "run.gauge"
        run(
            sys.executable,
            "-c",
            f"from benchmarks.summary import make; make({str(root)!r}, {case!r}, {size})",
        )
        done = gpugauge("summary", root, "--json", "--jobs", 1, repeats=2)
        assert json.loads(done.out)["work_count"] == rows * sources
        return done, f"{rows * sources:,}", f"{len(list(root.glob('work/*'))):,}"


def main():
    table = []
    for case in sys.argv[1:] or CASES:
        small, large = measure(case, 0), measure(case, 1)
        for done, rows, parts in (small, large):
            figures = f"{done.seconds:.2f}", f"{done.cpu_seconds:.2f}", f"{done.peak_mb:.0f}"
            table.append([case, rows, parts, *figures, f"{done.seconds / small[0].seconds:.1f}"])
    print_table(["Capture", "Rows", "Work parts", "Seconds", "CPU seconds", "Peak MB", "Time ratio"], table)


if __name__ == "__main__":
    main()
