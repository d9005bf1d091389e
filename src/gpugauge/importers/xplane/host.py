"""The host's plane: calls into the GPU's API, the program's own annotations, and steps."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import joined, only
from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import column, integers, same_label, with_columns
from gpugauge.columns.labelling import named, relabelled
from gpugauge.importers.xplane.planes import Plane
from gpugauge.model.tables import Batch
from gpugauge.timeline.intervals import extent_by_group, merge

_STATS = ("correlation_id", "step_num", "group_id", "_pt", "_ct", "is_eager")
_API_CALL = re.compile(r"(cu|cuda|hip)[A-Z]\w*")
_PYTHON_CALL = re.compile(r"\$.*", re.DOTALL)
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
    steps, groups = [], []
    for line in plane.lines():
        others = []
        for events in plane.events(line, _STATS, ()):
            rows = with_columns(
                events.rename_columns({"event": "name"}), thread=column(np.full(len(events), line.id))
            )
            is_call = _has(rows, "correlation_id")
            yield Batch("calls", _calls(only(rows, is_call)))
            steps.append(_ranges(only(rows, _has(rows, "step_num"))))
            groups.append(
                only(rows.select(["group_id", "start_ns", "end_ns"]), _has(rows, "group_id", "start_ns"))
            )
            if not _RUNTIME_THREAD.match(line.name):
                others.append(only(rows, ~(is_call | _has(rows, "step_num") | named(rows, _PYTHON_CALL))))
        if others:
            yield Batch("annotations", _annotations(joined(others)))
    if steps:
        found = joined(steps) if any(map(len, steps)) else _group_spans(joined(groups))
        yield Batch("annotations", with_columns(found, name=same_label("ProfilerStep#0", len(found))))


def _has(rows: pa.Table, *names: str) -> Bools:
    present: Bools = np.all([integers(rows[name].is_valid()) for name in names], axis=0)
    return present


def _ranges(rows: pa.Table) -> pa.Table:
    return rows.select(["thread", "name", "start_ns", "end_ns"])


def _calls(rows: pa.Table) -> pa.Table:
    """On NVIDIA's GPUs a launch is named for its kernel, and a copy for its direction."""
    name = relabelled(rows["name"], _call_name)
    kind = relabelled(name, lambda own: None if _API_CALL.fullmatch(own) else "launch")
    return with_columns(_ranges(rows), name=name, kind=kind, correlation=rows["correlation_id"])


def _call_name(event: str) -> str:
    word = event.partition(" ")[0]
    return word if _API_CALL.fullmatch(word) or word.startswith(("Memcpy", "Memset")) else "kernel launch"


def _annotations(rows: pa.Table) -> pa.Table:
    runtime = named(rows, _RUNTIME_EVENT) | _has(rows, "_pt") | _has(rows, "_ct") | _has(rows, "is_eager")
    start, end = integers(rows["start_ns"]), integers(rows["end_ns"])
    first, last = merge(start[runtime], end[runtime])
    within = np.append(last, -1)[np.searchsorted(first, start, side="right") - 1] >= end
    return _ranges(only(rows, ~runtime & ~within & (end > start)))


def _group_spans(events: pa.Table) -> pa.Table:
    """Where no step is annotated, TensorFlow gives the events of each run of a function one group."""
    groups, group = np.unique(integers(events["group_id"]), return_inverse=True)
    start, end = extent_by_group(group, integers(events["start_ns"]), integers(events["end_ns"]), len(groups))
    return pa.table({"start_ns": column(start), "end_ns": column(end)})
