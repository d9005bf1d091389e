"""The host's calls into a GPU's API: what kind each is, and which one launched a piece of work."""

import functools
import re

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, integers, integers_of, labels, nullable, with_columns
from gpugauge.columns.codes import map_rows

CALL_KINDS = ("launch", "wait", "allocation", "other")
# Matched against a function's name without its version, as in cuMemcpyDtoH_v2 or cudaMemcpy_ptds_v7000.
# The first that fits decides. A copy that is not asynchronous waits, unless it stays on the device.
_KIND_OF_NAME = {
    "wait": re.compile(
        r".*Synchronize|(cu|cuda|hip|hipDrv)Memcpy(?!.*(Async|DtoD|Peer|AtoA|AtoD|DtoA|ArrayToArray))\w*"
    ),
    "launch": re.compile(
        r"(cu|cuda|hip)(Ext|Hcc|Drv)?(Module)?(Launch(?!HostFunc)|GraphLaunch|Memcpy|Memset)\w*"
    ),
    "allocation": re.compile(
        r"(cuda|hip)(Ext|Host)?(Malloc|Free|Alloc)\w*"
        r"|(cu|hip)Mem(Alloc|Free|HostAlloc|Create|Release|Map|Unmap)\w*"
        r"|(cuda|cuMem|hip)Host(Register|Unregister)"
    ),
}
# A column of work, and that of its launch which fills it.
_OF_LAUNCH = {"pid": "pid", "thread": "thread", "submit_ns": "start_ns", "stack": "stack"}
_VERSION = re.compile(r"(_v\d+|_pt[sd][zs]|_spt)+$")


@functools.lru_cache(maxsize=4096)
def call_kind(name: str | None, stored: str | None = None) -> str:
    """One of CALL_KINDS. `stored` is the call's `kind` column, which older captures lack."""
    if stored in CALL_KINDS:
        return stored
    function = _VERSION.sub("", name or "")
    return next((kind for kind, pattern in _KIND_OF_NAME.items() if pattern.fullmatch(function)), "other")


def with_kinds(calls: pa.Table) -> pa.Table:
    """The calls with `kind` filled in from their names, wherever it is absent or null."""
    columns = [calls[name] for name in ("name", "kind") if name in calls.column_names]
    codes = map_rows(lambda *call: CALL_KINDS.index(call_kind(*call)), *columns)
    return with_columns(calls, kind=labels(codes, CALL_KINDS))


def find_launches(work: pa.Table, calls: pa.Table) -> Ints:
    """For each piece of work, the row of `calls` with its `correlation` and `pid`, or -1.

    Each process numbers its own calls, so work without a pid needs an id that only one process has.
    """
    wanted, offered = integers_of(work, "correlation"), integers_of(calls, "correlation")
    if not len(offered) or not (wanted >= 0).any():
        return np.full(len(work), -1)
    pid, call_pid = integers_of(work, "pid"), integers_of(calls, "pid")
    # A runtime call can share its id with a driver call inside it, and the outer one is the launch.
    order = np.lexsort((integers(calls["start_ns"]), call_pid, offered))
    offered, call_pid = offered[order], call_pid[order]
    first = np.searchsorted(offered, wanted).clip(max=len(order) - 1)
    hit = (offered[first] == wanted) & (wanted >= 0)
    if (call_pid != call_pid[0]).any():
        pids, process = np.unique(call_pid, return_inverse=True)
        keys = np.searchsorted(offered, offered) * len(pids) + process
        last = np.searchsorted(offered, wanted, side="right") - 1
        hit &= (pid >= 0) | (call_pid[first] == call_pid[last])
        own = np.searchsorted(keys, first * len(pids) + np.searchsorted(pids, pid))
        first = np.where(pid >= 0, own.clip(max=len(order) - 1), first)
        hit &= offered[first] == wanted
    return np.where(hit & ((pid < 0) | (call_pid[first] == pid)), order[first], -1)


def with_launches(work: pa.Table, calls: pa.Table) -> pa.Table:
    """The work with the `pid`, `thread`, `submit_ns` and `stack` of its launch, where it has none itself."""
    launch = find_launches(work, calls)
    filled = {}
    for name, of_call in _OF_LAUNCH.items():
        if of_call in calls.column_names:
            own = integers_of(work, name, UNKNOWN)
            launched = np.append(integers(calls[of_call], UNKNOWN), UNKNOWN)[launch]
            filled[name] = nullable(np.where(own == UNKNOWN, launched, own))
    return with_columns(work, **filled)


def latest_launches_ns(work: pa.Table) -> Ints:
    """`submit_ns` of one process's work, and where that is null the latest time that it can have been.

    That is when the work began to run, or when work with a later correlation id was launched.
    """
    submit = integers_of(work, "submit_ns", UNKNOWN)
    known = submit != UNKNOWN
    if known.all():
        return submit
    order = np.argsort(integers_of(work, "correlation"), kind="stable")[::-1]
    latest = np.where(known, submit, integers(work["start_ns"]))
    latest[order] = np.minimum.accumulate(latest[order])
    return np.where(known, submit, latest)
