"""A capture's rows that have times, on the axis of --from and --to, in order of start."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import integers
from gpugauge.query.catalogue import has_times, times
from gpugauge.query.groups import Member
from gpugauge.query.selection import FOREVER, Selection
from gpugauge.query.sweep import Bundle, bundles, read_columns

# Parts that overlap in time are merged in memory up to this many rows. Past it, order is given up.
_MOST_HELD_ROWS = 1 << 19


def time_columns(table: str) -> tuple[str, str]:
    return ("time_ns", "time_ns") if table == "telemetry" else ("start_ns", "end_ns")


def in_window(start: Ints, end: Ints, window: Selection) -> Bools:
    """What reaches into the window counts as a whole, so that it keeps its true length."""
    inside: Bools = (start < window.to_ns) & ((end > window.from_ns) | (start >= window.from_ns))
    return inside


def rows_by_start(
    member: Member, table: str, columns: Sequence[str], window: Selection
) -> Iterator[pa.Table]:
    """Batches with `columns`, `start` and `end`. Of rows that start together, the longer comes first."""
    if table == "telemetry":
        waiting = [Bundle(member, parts=member.parts[table])] if member.parts[table] else []
    else:
        waiting = bundles([member], table)
        waiting = [one for one in waiting if one.first_ns < window.to_ns and one.last_ns >= window.from_ns]
    held: list[pa.Table] = []
    for bundle, following in zip_longest(waiting, waiting[1:]):
        rows = _sorted(pa.concat_tables([*held, _read(bundle, table, columns, window)]))
        horizon_ns = FOREVER if following is None else following.first_ns
        ready = int(np.searchsorted(integers(rows["start"]), horizon_ns))
        if len(rows) - ready > _MOST_HELD_ROWS:
            ready = len(rows)
        held = [rows[ready:]] if ready < len(rows) else []
        if ready:
            yield rows[:ready]


def _read(bundle: Bundle, table: str, columns: Sequence[str], window: Selection) -> pa.Table:
    first, last = time_columns(table)
    rows = read_columns(bundle.parts, table, list(dict.fromkeys([first, last, *columns])))
    start, end = times(bundle.member, rows[first]), times(bundle.member, rows[last])
    wanted = has_times({"start": start, "end": end}) & in_window(start, end, window)
    rows = pa.table({"start": start, "end": end, **{name: rows[name] for name in columns}})
    return rows if wanted.all() else rows.filter(wanted)


def _sorted(rows: pa.Table) -> pa.Table:
    start = integers(rows["start"])
    if (start[1:] > start[:-1]).all():
        return rows.combine_chunks()
    return rows.combine_chunks().take(np.lexsort((-integers(rows["end"]), start)))
