"""The ids that tie a launching call to its work."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrow import column, integers
from gpugauge.columns.distinct import distinct_rows
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.timed_rows import rows_by_start

_ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it spreads small numbers over all 64 bits


def arrows_from_calls(source_number: int, calls: pa.Table) -> pa.Array:
    """A driver call can share its id with the runtime call around it, and an arrow has one start."""
    ids = _ids(source_number, calls)
    is_first = np.zeros(len(ids), np.bool_)
    is_first[distinct_rows([ids], len(ids))[1]] = True
    return pc.if_else(is_first, ids, None)


def arrows_to_work(source_number: int, member: Member, work: pa.Table, window: Selection) -> pa.Array:
    """Null for work whose call is not in the export, as in a recording that traces only waits."""
    ids, submitted = _ids(source_number, work), pc.min_max(work["submit_ns"]).as_py()
    offered = []
    if submitted["min"] is not None:
        from_ns = max(window.from_ns, submitted["min"] + member.shift_ns)
        to_ns = min(window.to_ns, submitted["max"] + member.shift_ns + 1)
        calls = rows_by_start(
            member, "calls", ["pid", "correlation"], replace(window, from_ns=from_ns, to_ns=to_ns)
        )
        offered = [
            found.filter(pc.is_in(found, ids)) for found in (_ids(source_number, rows) for rows in calls)
        ]
    return pc.if_else(pc.is_in(ids, pa.chunked_array(offered, pa.uint64())), ids, None)


def _ids(source_number: int, rows: pa.Table) -> pa.Array:
    """Each process of each source numbers its own calls. The top bit keeps these apart from counted ids."""
    process = integers(rows["pid"]).astype(np.uint64) + np.uint64(source_number << 40)
    correlation = integers(rows["correlation"])
    return column((process * _ODD + correlation.astype(np.uint64)) | np.uint64(1 << 63), correlation < 0)
