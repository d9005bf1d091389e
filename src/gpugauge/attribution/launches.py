"""Ties GPU work to the host: the call that launched it, and that call's scope, operator and step."""

import re

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, integers, label_codes, labels, nullable, same_label
from gpugauge.columns.codes import paired_rows, rows_by_key
from gpugauge.columns.labelling import named
from gpugauge.timeline.assign import assign_scopes, innermost_by_key
from gpugauge.timeline.intervals import busy_by_group
from gpugauge.timeline.nesting import enclosing, paths

_STEP = re.compile(r"ProfilerStep#\d+")


def with_column(rows: pa.Table, column: str, values: pa.Array) -> pa.Table:
    return rows.drop_columns([column] if column in rows.column_names else []).append_column(column, values)


def with_launches(work: pa.Table, calls: pa.Table) -> pa.Table:
    """Each process numbers its own calls. Work with no process needs an id that only one of them has."""
    wanted, pid = integers(work["correlation"]), integers(work["pid"])
    offered, call_start = integers(calls["correlation"]), integers(calls["start_ns"])
    launch, matches = np.full(len(work), -1), np.zeros(len(work), np.int32)
    by_process = rows_by_key(pid)
    for process, own in rows_by_key(integers(calls["pid"])).items():
        # A runtime call can share its id with a driver call inside it, and the outer one is the launch.
        own = own[np.lexsort((call_start[own], offered[own]))]
        rows = np.concatenate([by_process.get(key, own[:0]) for key in {process, -1}])
        found = own[np.searchsorted(offered[own], wanted[rows]).clip(max=len(own) - 1)]
        hit = (offered[found] == wanted[rows]) & (wanted[rows] >= 0)
        launch[rows[hit]] = found[hit]
        matches[rows[hit]] += 1
    launch[matches != 1] = -1
    for column, of_call in (("pid", "pid"), ("thread", "thread"), ("submit_ns", "start_ns")):
        values = integers(work[column], UNKNOWN)
        launched = np.append(integers(calls[of_call], UNKNOWN), UNKNOWN)[launch]
        values = np.where(values == UNKNOWN, launched, values)
        work = with_column(work, column, nullable(values))
    return work


def steps_and_scopes(annotations: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Steps are frames and not scopes, so that a scope has the same path in every step."""
    is_step = named(annotations, _STEP)
    steps, scopes = annotations.filter(is_step), annotations.filter(~is_step)
    parent = enclosing(integers(scopes["start_ns"]), integers(scopes["end_ns"]), _thread_key(scopes))
    codes, names = label_codes(scopes["name"])
    path = labels(*paths(parent, np.where(codes < 0, len(names), codes), [*names, "(unnamed)"]))
    return steps.take(np.argsort(integers(steps["start_ns"]), kind="stable")), with_column(
        scopes, "name", path
    )


def _thread_key(rows: pa.Table) -> Ints:
    return (integers(rows["pid"]) << 32) ^ integers(rows["thread"])


def with_context(work: pa.Table, scopes: pa.Table, ops: pa.Table, steps: pa.Table) -> pa.Table:
    at, pid, thread = integers(work["submit_ns"], UNKNOWN), integers(work["pid"]), integers(work["thread"])
    scope = np.full(len(work), -1)
    start, end, owner = (integers(scopes[column]) for column in ("start_ns", "end_ns", "thread"))
    for rows, own in paired_rows(pid, integers(scopes["pid"])):
        found = assign_scopes(at[rows], thread[rows], start[own], end[own], owner[own])
        scope[rows] = np.append(own, -1)[found]
    op = _innermost_of(at, _thread_key(work), ops, _thread_key(ops))
    step = _innermost_of(at, pid, steps, integers(steps["pid"]))
    work = with_column(with_column(work, "scope", _names_of(scopes, scope)), "op", _names_of(ops, op))
    return with_column(work, "frame", pa.array(step, mask=step < 0))


def _innermost_of(at: Ints, work_key: Ints, ranges: pa.Table, range_key: Ints) -> Ints:
    return innermost_by_key(at, work_key, integers(ranges["start_ns"]), integers(ranges["end_ns"]), range_key)


def _names_of(ranges: pa.Table, index: Ints) -> pa.DictionaryArray:
    codes, names = label_codes(ranges["name"])
    return labels(np.append(codes, -1)[index], names)


def frames_of(steps: pa.Table, work: pa.Table) -> pa.Table:
    frame = integers(work["frame"])
    start, end = (integers(work[column])[frame >= 0] for column in ("start_ns", "end_ns"))
    busy_ns = busy_by_group(frame[frame >= 0], start, end, len(steps))
    return pa.table(
        {
            "id": np.arange(len(steps)),
            "stream": same_label("steps", len(steps)),
            # Without launches there is no telling which step a piece of work belongs to.
            "gpu_busy_ns": pa.array(busy_ns, mask=np.full(len(steps), not len(start))),
            **{column: steps[column] for column in ("pid", "start_ns", "end_ns")},
        }
    )
