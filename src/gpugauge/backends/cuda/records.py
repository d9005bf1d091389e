"""Decodes CUPTI's activity records in bulk."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.layouts import DOMAINS, FIELDS, LAYOUTS, STRUCT_OF, Kind
from gpugauge.backends.cuda.library import TESTED_RELEASES, check_release, release_of
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.model.errors import UnavailableError
from gpugauge.probe.channel import ROW, Delivery
from gpugauge.probe.protocol import Row

RecordArray = NDArray[np.void]

KERNEL, COPY, MEMSET, MIGRATION = range(4)
_KIND_OF = {"Kernel": KERNEL, "Memcpy": COPY, "MemcpyPtoP": COPY, "Memset": MEMSET}
# Fields that a kind of work lacks are 0.
WORK = np.dtype(
    list(({name: field[0] for s in _KIND_OF for name, field in FIELDS[s].items()} | {"kind": "u1"}).items())
)
_MOST_THREADS_IN_A_BLOCK = 1024
_CLOCK_SLACK_NS = 60 * 10**9


class Decoded(NamedTuple):
    work: RecordArray
    rows: RecordArray  # the probe's, and the like for any records of calls
    untimed: RecordArray  # work that had not ended when it was handed over, or never will


def concatenated(parts: Sequence[RecordArray], dtype: np.dtype[np.void]) -> RecordArray:
    if len(filled := [part for part in parts if len(part)]) == 1:
        return filled[0]
    # As plain bytes, since numpy would otherwise copy field by field.
    raw = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([np.empty(0, raw), *(part.view(raw) for part in parts)]).view(dtype)


def chosen(rows: RecordArray, which: Ints | Bools) -> RecordArray:
    """`rows[which]`, several times as fast."""
    taken: RecordArray = rows.view((np.void, rows.dtype.itemsize))[which].view(rows.dtype)
    return taken


def decode(delivery: Delivery, cupti_version: int) -> Decoded:
    """Records of kinds that we did not ask for, which another profiler can cause, are passed over."""
    records = delivery.records.reshape(-1)
    kinds = records.view(LAYOUTS["API"])["kind"]
    work, rows = [], [delivery.rows]
    for struct, layout in LAYOUTS.items():
        own = np.logical_or.reduce([kinds == kind for kind, name in STRUCT_OF.items() if name == struct])
        if not own.any():
            continue
        found = records.view(layout) if own.all() else chosen(records.view(layout), own)
        if struct == "API":
            rows += [_call_rows(found, Row.ENTER), _call_rows(found, Row.EXIT)]
        else:
            work.append(_work_rows(found, _KIND_OF.get(struct, MIGRATION)))
    all_work = concatenated(work, WORK)
    ended = (all_work["start"] > 0) & (all_work["end"] >= all_work["start"])
    timed = all_work if ended.all() else chosen(all_work, ended)
    if len(all_work) and release_of(cupti_version) not in TESTED_RELEASES:
        _test_itself(timed, delivery.settled_ns, cupti_version)
    return Decoded(timed, concatenated(rows, ROW), chosen(all_work, ~ended))


def _work_rows(records: RecordArray, kind: int) -> RecordArray:
    work = np.zeros(len(records), WORK)
    names = [name for name in records.dtype.names or () if name in (WORK.names or ())]
    work[names] = records[names]
    work["kind"] = kind
    if kind == MIGRATION:
        work["device"] = np.where(records["copy_kind"] == 1, records["to"], records["from"])
    return work


def _call_rows(records: RecordArray, kind: Row) -> RecordArray:
    rows = np.zeros(len(records), ROW)
    rows[["thread", "start_ns", "end_ns", "id"]] = records[["thread", "start", "end", "correlation"]]
    domain = np.where(records["kind"] == Kind.DRIVER, DOMAINS[Kind.DRIVER], DOMAINS[Kind.RUNTIME])
    rows["kind"], rows["text"] = kind, domain.astype(np.int64) << 32 | records["function"]
    return rows


def _test_itself(work: RecordArray, about_ns: int, cupti_version: int) -> None:
    """Accept the records of a release that we have not checked only while their fields make sense."""
    check_release(cupti_version)
    kernels = work[work["kind"] == KERNEL]
    threads = kernels["block"].astype(np.float64).prod(axis=1)
    tests = {
        "times": (work["start"] > about_ns / 2 - _CLOCK_SLACK_NS)
        & (work["end"] < 2 * about_ns + _CLOCK_SLACK_NS),
        "devices": work["device"] < 256,
        "grids": kernels["grid"] > 0,
        "blocks": (threads >= 1) & (threads <= _MOST_THREADS_IN_A_BLOCK),
        "names": kernels["name"] != 0,
    }
    if wrong := [name for name, passed in tests.items() if not passed.all()]:
        raise UnavailableError(
            f"CUPTI {release_of(cupti_version)} is newer than this gpugauge, and its records do not read "
            f"right (their {' and '.join(wrong)}). Upgrade gpugauge."
        )
