"""Rows for the timeline that no table of a capture stores: steps that were found, and launches."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.analysis.frames.results import FrameSummary
from gpugauge.attribution.launches import call_kind
from gpugauge.columns.arrays import Rows
from gpugauge.columns.arrow import column, same_label, with_columns
from gpugauge.columns.codes import map_rows
from gpugauge.model.tables import SCHEMAS, STEPS, conform
from gpugauge.query.groups import Member
from gpugauge.query.scan import NEVER, rows_by_start, times
from gpugauge.query.selection import Selection


def take_steps(member: Member, found_steps: list[tuple[FrameSummary, Rows]]) -> list[pa.Table]:
    """Takes this source's steps out of the list, and gives them as rows of `frames`."""
    source, tables = member.source, []
    pids = {source.pid, *(process.pid for process in source.processes)} - {None}
    for at, (stream, rows) in reversed(list(enumerate(found_steps))):
        if member.parts["work"] and stream.rank == source.rank and (not pids or stream.pid in pids):
            count = len(found_steps.pop(at)[1]["start"])
            known = {
                "id": column(rows["id"]),
                "pid": column(np.full(count, stream.pid or 0), np.full(count, stream.pid is None)),
                "stream": same_label(STEPS, count),
                "gpu_busy_ns": column(rows["gpu"], rows["gpu"] < 0),
            }
            span = {name: column(rows[name]) for name in ("start", "end")}
            tables.append(with_columns(conform(pa.table(known), SCHEMAS["frames"]), **span))
    return tables


def launches(member: Member, window: Selection) -> Iterator[pa.Table]:
    """A row of `calls` for each time that a thread submitted work, unless launching calls were traced."""
    for calls in rows_by_start(member, "calls", ["name", "kind"], window):
        if map_rows(lambda *call: call_kind(*call) == "launch", calls["name"], calls["kind"]).any():
            return
    for work in rows_by_start(member, "work", ["pid", "thread", "stack", "submit_ns"], window):
        work = work.filter(work["thread"].is_valid()) if work["thread"].null_count else work
        # The kernels of a graph share one launch.
        at, first = np.unique(times(member, work["submit_ns"]), return_index=True)
        if (known := (at != NEVER) & (at >= window.from_ns)).any():
            launch, moment = same_label("launch", int(known.sum())), column(at[known])
            rows = with_columns(work.take(first[known]), name=launch, kind=launch)
            yield with_columns(conform(rows, SCHEMAS["calls"]), start=moment, end=moment)
