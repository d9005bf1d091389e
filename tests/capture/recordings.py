"""A recording that flushes once a second, with a GPU that is 99.5% busy throughout."""

import json

import numpy as np
import pyarrow as pa

from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

SECOND, ROWS = 10**9, 10
ID = "00000000000000aa"


def writer_of(root, **fields):
    return SourceWriter(root, Source(id=ID, **{"kind": "recording", "pid": 1, "window_start_ns": 0} | fields))


def add_second(writer, second):
    start = second * SECOND + np.arange(ROWS) * (SECOND // ROWS)
    times = {"start_ns": start, "end_ns": start + SECOND // ROWS - 500_000}
    writer.write(
        Batch(
            "work",
            pa.table({**times, "name": ["gemm"] * ROWS, "kind": ["kernel"] * ROWS, "submit_ns": start - 5}),
        )
    )
    writer.write(Batch("scopes", pa.table({**times, "path": [f"second {second % 3}"] * ROWS})))
    writer.source.window_end_ns = (second + 1) * SECOND
    writer.source.records = writer.rows_written.total()
    writer.flush()


def record(root, seconds, **fields):
    with writer_of(root, **fields) as writer:
        for second in range(seconds):
            add_second(writer, second)
    return root


def part(root, table, number):
    return root / table / f"{ID}-{number:05d}.parquet"


def forget_tables(root):
    """Sources of 0.2.0 do not list their tables."""
    path = root / "sources" / f"{ID}.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_bytes()).items() if key != "tables"})
    )
    return root
