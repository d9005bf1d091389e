"""The time and memory of `gpugauge diff` on traces in which every kernel name, or every scope path, differs.

python -m benchmarks.diff [ROWS]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import harness


def write(root, varying, rows):
    import numpy as np
    import pyarrow as pa

    from gpugauge.capture.writer import PART_ROWS, SourceWriter
    from gpugauge.model.source import Source
    from gpugauge.model.tables import Batch

    with SourceWriter(root, Source(kind="import")) as writer:
        for first in range(0, rows, PART_ROWS):
            row = np.arange(first, min(rows, first + PART_ROWS))
            numbers = row if varying == "names" else row % 20
            times = {"start_ns": row * 10_000, "end_ns": row * 10_000 + 4000 + row * 7919 % 3000}
            work = times | {"name": [f"void ns::kernel_{n}<float, 128>(float*, int)" for n in numbers]}
            if varying == "scopes":
                work["scope"] = [f"request {n}" for n in row]
                writer.write(Batch("scopes", pa.table(times | {"path": work["scope"]})))
            writer.write(Batch("work", pa.table(work)))


def main(rows):
    table = []
    with tempfile.TemporaryDirectory() as folder:
        for varying in ("names", "scopes"):
            root = Path(folder, varying)
            harness.run(sys.executable, "-m", "benchmarks.diff", rows, varying, root)
            for options in ((), ("--json",)):
                done = harness.gpugauge("diff", root, root, *options, read=False)
                label = " ".join([f"{rows:,} {varying}", *options])
                table.append((label, f"{done.cpu_seconds:.1f}", f"{done.peak_mb:.0f}"))
    harness.print_table(["Diff of", "CPU s", "Peak MB"], table)


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    if len(sys.argv) > 2:
        write(Path(sys.argv[3]), sys.argv[2], count)
    else:
        main(count)
