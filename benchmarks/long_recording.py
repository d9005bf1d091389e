"""A day's recording, with a part of work and of scopes for each second. It needs no GPU.

    python -m benchmarks.long_recording [SECONDS]

It is written twice: merged, as a recording is, and with every part left as it is, as 0.2.0 did. The peer is
DuckDB on the same files. Writing a whole day takes about ten minutes.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.harness import gpugauge, print_table, run
from gpugauge.capture import layout
from gpugauge.capture import writer as writing
from gpugauge.capture.host import local_source
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import labels, same_label
from gpugauge.model.tables import Batch

ROWS, SECOND = 50, 10**9
KERNELS = [f"void ns::kernel_{number}<float, 128>(float*, int)" for number in range(20)]
QUERY = "select name, count(*), sum(end_ns - start_ns) from {} group by name"
DUCKDB = "import duckdb, sys; duckdb.connect(config={'memory_limit': '8GB'}).sql(sys.argv[1]).fetchall()"


def write(root, seconds, merged):
    root = Path(root)
    if not merged:
        writing._MERGED_AT_ONCE = writing._FEWEST_WORTH_MERGING = sys.maxsize
    with SourceWriter(root, local_source("recording")) as writer:
        for second in range(seconds):
            row = np.arange(second * ROWS, (second + 1) * ROWS)
            at_ns, scope = row * (SECOND // ROWS), same_label("serve", ROWS)
            work = {"name": labels(row % len(KERNELS), KERNELS), "kind": same_label("kernel", ROWS)}
            times = {"submit_ns": at_ns, "start_ns": at_ns + 1000, "end_ns": at_ns + 5000 + row * 7919 % 3000}
            writer.write(Batch("work", pa.table({**work, **times, "scope": scope})))
            writer.write(Batch("scopes", pa.table({"path": scope, "start_ns": at_ns, "end_ns": at_ns + 900})))
            writer.flush()
    if not merged:
        writer.source.tables = None
        layout.write_source(root, writer.source)


def measured(root, seconds):
    window = ("--from", f"{seconds // 2}s", "--to", f"{seconds // 2 + 10}s")
    runs = [
        gpugauge("summary", root, *window, repeats=2),
        gpugauge("summary", root),
        gpugauge("sql", root, QUERY.format("work")),
        run(sys.executable, "-c", DUCKDB, QUERY.format(f"'{root}/work/*.parquet'"), statuses=(0, 1, -9)),
    ]
    cells = [f"{each.seconds:.1f} s ({each.cpu_seconds:.1f} CPU), {each.peak_mb:,.0f} MB" for each in runs]
    return [f"{len(list(root.glob('*/*.parquet'))):,}", *cells]


if __name__ == "__main__":
    seconds, rows = int(sys.argv[1]) if len(sys.argv) > 1 else 86_400, []
    for merged in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder) / "day.gauge"
            writing = f"write({str(root)!r}, {seconds}, {merged})"
            run(sys.executable, "-c", f"from benchmarks.long_recording import write; {writing}")
            rows.append(["merged" if merged else "unmerged", *measured(root, seconds)])
    print_table(["Parts", "Files", "Summary of 10 s", "Summary", "SQL", "DuckDB"], rows)
