"""The host's plane: calls into the GPU's API, the program's own annotations, and steps."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import joined, only
from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import column, integers, same_label, with_columns
from gpugauge.columns.codes import named, relabelled
from gpugauge.importers.xplane.planes import Plane
from gpugauge.model.tables import Batch
from gpugauge.timeline.intervals import extent_by_group, merge

_STATS = ("correlation_id", "step_num", "group_id", "_pt", "_ct", "is_eager")
_API_CALL = re.compile(r"(cu|cuda|hip)[A-Z]\w*")
# Nothing marks an event as a user's annotation. One is taken as that unless it is, or lies within, an event
# of the runtime: those link threads or are operators, or have such a name, or lie on such a thread.
_RUNTIME_EVENT = re.compile(
    r".*(::|:XLA |Callback).*|[\w/.-]+:[A-Z_]\w*|(Pjit|PjRt|PJRT|Pmap|Jax|Xla|XLA|TFE_|Eager"
    r"|DevicePut|BatchedCopy|Memory(A|Dea)llocation|[HD]2[HD] |Wait for |np\.asarray|shard_args|cpp_pjit"
    r"|ParseArguments|<UNKNOWN>|RecordUsage|FunctionRun|tf_(Constant|function)|backend_compile).*",
    re.DOTALL,
)
_RUNTIME_THREAD = re.compile(r"tf_|pjrt|py_xla|xla_|Host Threads|collective_ops")


def host_rows(plane: Plane) -> Iterator[Batch]:
    """Tables for `Records`, without a pid."""
    steps: list[pa.Table] = []
    groups: list[pa.Table] = []
    for line in plane.lines():
        others: list[pa.Table] = []
        for events in plane.events(line, _STATS, ()):
            rows = events.rename_columns({"event": "name"})
            rows = with_columns(rows, thread=column(np.full(len(rows), line.id)))
            is_call, is_step = _has(rows, "correlation_id"), _has(rows, "step_num")
            yield Batch("calls", _calls(only(rows, is_call)))
            _keep(steps, _ranges(rows), is_step)
            grouped = _has(rows, "group_id") & _has(rows, "start_ns")
            _keep(groups, rows.select(["group_id", "correlation_id", "start_ns", "end_ns"]), grouped)
            if not _RUNTIME_THREAD.match(line.name):
                runtime = named(rows, _RUNTIME_EVENT) | _has(rows, "_pt", "_ct", "is_eager")
                ranges = with_columns(_ranges(rows), runtime=column(runtime))
                others.append(_outside_runtime(ranges, ~is_call & ~is_step))
        if others:
            rows = _outside_runtime(joined(others))
            yield Batch("annotations", _ranges(only(rows, integers(rows["runtime"]) == 0)))
    if steps or groups:
        found = joined(steps) if steps else _group_spans(joined(groups))
        yield Batch("annotations", with_columns(found, name=same_label("ProfilerStep#0", len(found))))


def _keep(tables: list[pa.Table], rows: pa.Table, wanted: Bools) -> None:
    if wanted.any():
        tables.append(only(rows, wanted))


def _has(rows: pa.Table, *names: str) -> Bools:
    """Which rows have a value in any of these columns."""
    present: Bools = np.any([integers(rows[name].is_valid()) for name in names], axis=0)
    return present


def _ranges(rows: pa.Table) -> pa.Table:
    return rows.select(["thread", "name", "start_ns", "end_ns"])


def _calls(rows: pa.Table) -> pa.Table:
    """Rows of `calls`. On NVIDIA's GPUs the trace names a launch for its kernel, and not for its function."""
    name = relabelled(rows["name"], _call_name)
    kind = relabelled(name, lambda own: None if _API_CALL.fullmatch(own) else "launch")
    return with_columns(_ranges(rows), name=name, kind=kind, correlation=rows["correlation_id"])


def _call_name(event: str) -> str:
    word = event.partition(" ")[0]
    return word if _API_CALL.fullmatch(word) or word.startswith(("Memcpy", "Memset")) else "kernel launch"


def _outside_runtime(rows: pa.Table, wanted: Bools | bool = True) -> pa.Table:
    """The wanted events that neither belong to the runtime nor lie within an event that does.

    The runtime's first and last events are kept too, since they may enclose events of other batches.
    """
    start, end = integers(rows["start_ns"]), integers(rows["end_ns"])
    runtime = np.flatnonzero((integers(rows["runtime"]) > 0) & wanted)
    others = np.flatnonzero((integers(rows["runtime"]) == 0) & (end > start) & wanted)
    if not len(runtime):
        return rows.take(others)
    first, last = merge(start[runtime], end[runtime])
    outside = np.append(last, -1)[np.searchsorted(first, start[others], side="right") - 1] < end[others]
    edges = runtime[[start[runtime].argmin(), end[runtime].argmax()]]
    return rows.take(np.append(others[outside], edges))


def _group_spans(events: pa.Table) -> pa.Table:
    """Steps for a trace that marks none: one for each run of a TensorFlow function that calls the GPU."""
    groups, group = np.unique(integers(events["group_id"]), return_inverse=True)
    start, end = extent_by_group(group, integers(events["start_ns"]), integers(events["end_ns"]), len(groups))
    calling = np.unique(group[_has(events, "correlation_id")])
    return pa.table({"start_ns": column(start[calling]), "end_ns": column(end[calling])})
