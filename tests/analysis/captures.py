"""Small captures for the analysis tests, written from rows in microseconds."""

import pyarrow as pa

from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.reader import CaptureReader
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, Batch, plain
from gpugauge.query.selection import select

US, MS = 1_000, 1_000_000
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def between(start_us, end_us, **columns):
    return {"start_ns": round(start_us * US), "end_ns": round(end_us * US), "pid": 1, **columns}


def kernel(start_us, end_us, submit_us=None, **columns):
    submit_ns = None if submit_us is None else round(submit_us * US)
    usual = {"name": "gemm", "kind": "kernel", "device": 0, "queue": "stream 7", "submit_ns": submit_ns}
    return between(start_us, end_us, **usual | columns)


def add_source(root, source=None, part_rows=None, **tables):
    with SourceWriter(root, source or Source()) as writer:
        for table, rows in tables.items():
            for first in range(0, len(rows), part_rows or len(rows) or 1):
                part = pa.Table.from_pylist(rows[first:][:part_rows], plain(SCHEMAS[table]))
                writer.write(Batch(table, part.drop_columns("id") if "id" in part.column_names else part))
                writer.flush()
    return root


def summary(root, map=map, **options):
    return summarise(CaptureReader(root), select(**options), map)


def findings(root, **options):
    return {finding.kind: finding for finding in summary(root, **options).findings}
