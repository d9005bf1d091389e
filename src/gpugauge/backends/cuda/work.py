"""Decoded records as rows of the `work` and `calls` tables."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.backends.cuda.layouts import DIRECTIONS
from gpugauge.backends.cuda.names import api_functions, demangled, text_at
from gpugauge.backends.cuda.records import COPY, KERNEL, Rows
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, labels, labels_by, triples

_KINDS = ("kernel", "copy", "memset")
_DIRECTION_NAMES = sorted(set(DIRECTIONS.values()))
_DIRECTION_CODES = np.full(256, -1)
_DIRECTION_CODES[list(DIRECTIONS)] = [_DIRECTION_NAMES.index(name) for name in DIRECTIONS.values()]
# Transfers have no name. They get keys below any address: a copy its kind, and a memset this.
_MEMSET_KEY = 256


def launches(work: Rows, calls: Rows) -> tuple[Ints, Ints]:
    """When, and by which thread, each piece of work was submitted; -1 where no record tells."""
    submit, thread = np.full((2, len(work)), -1)
    if len(calls):
        order = np.argsort(calls["correlation"], kind="stable")
        known = calls["correlation"][order]
        at = np.minimum(np.searchsorted(known, work["correlation"]), len(known) - 1)
        found = known[at] == work["correlation"]
        submit[found] = calls["start"][order[at[found]]]
        thread[found] = calls["thread"][order[at[found]]]
    return submit, thread


def latest_submits(work: Rows, submit: Ints) -> Ints:
    """`submit` with its gaps filled by the latest possible time: before the work ran, or a later launch."""
    if (submit >= 0).all():
        return submit
    order = np.argsort(work["correlation"], kind="stable")[::-1]
    latest = np.where(submit >= 0, submit, work["start"])
    latest[order] = np.minimum.accumulate(latest[order])
    return np.where(submit >= 0, submit, latest)


def work_columns(
    work: Rows, submit: Ints, thread: Ints, read_text: Callable[[int], str] = text_at
) -> dict[str, Any]:
    """`read_text` gives the text at the address in a kernel's record."""
    kind = work["kind"]
    transfer = kind != KERNEL
    keys = np.where(transfer, np.where(kind == COPY, work["copy_kind"], np.uint64(_MEMSET_KEY)), work["name"])

    def name(key: int) -> str:
        if key > _MEMSET_KEY:
            return demangled(read_text(key))
        return "Memset" if key == _MEMSET_KEY else f"Memcpy {DIRECTIONS.get(key, '')}".strip()

    return {
        "device": column(work["device"].astype(np.int32)),
        "queue": labels_by(work["stream"], "stream {}".format),
        "thread": column(thread, thread < 0),
        "name": labels_by(keys, name),
        "kind": labels(kind, _KINDS),
        "submit_ns": column(submit, submit < 0),
        "start_ns": column(work["start"]),
        "end_ns": column(work["end"]),
        "grid": triples(work["grid"], transfer),
        "block": triples(work["block"], transfer),
        "registers": column(work["registers"].astype(np.int32), transfer),
        "shared_bytes": column(_wide(work["static_shared"]) + work["dynamic_shared"], transfer),
        "bytes": column(work["bytes"], ~transfer),
        "direction": labels(_DIRECTION_CODES[work["copy_kind"]], _DIRECTION_NAMES),
        "correlation": column(_wide(work["correlation"])),
        "graph": column(_wide(work["graph"]), work["graph"] == 0),
    }


def call_columns(calls: Rows) -> dict[str, pa.Array]:
    def name(key: int) -> str:
        return api_functions(key >> 32).get(key & 0xFFFFFFFF, "unnamed")

    return {
        "thread": column(_wide(calls["thread"])),
        "name": labels_by(_wide(calls["kind"]) << 32 | calls["function"], name),
        "start_ns": column(calls["start"]),
        "end_ns": column(calls["end"]),
        "correlation": column(_wide(calls["correlation"])),
    }


def _wide(values: NDArray[Any]) -> Ints:
    return values.astype(np.int64)
