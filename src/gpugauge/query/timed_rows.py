"""A capture's rows that have times, on the axis of --from and --to, in order of start."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import integers
from gpugauge.model.tables import TABLES
from gpugauge.query.catalogue import has_times, times
from gpugauge.query.groups import Member
from gpugauge.query.selection import FOREVER, Selection
from gpugauge.query.sweep import Bundle, bundles, read_columns
from gpugauge.query.tracks import track_columns

# Parts that overlap in time are merged in memory up to this many rows. Past it, order is given up.
_MOST_HELD_ROWS = 1 << 19


def time_columns(table: str) -> tuple[str, str]:
    """The columns with a row's first and last moment."""
    span = TABLES[table].span
    assert span, f"{table} has no times"
    return span


def is_instant(table: str) -> bool:
    """Whether the table's rows are moments, such as readings, and not stretches of time."""
    return len(set(time_columns(table))) == 1


def split_readings(table: str, rows: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The rows to show as slices or instants, and those whose `value` is a point of a curve."""
    if "value" not in rows.column_names:
        return rows, rows[:0]
    is_event = pc.equal(rows[track_columns(table)[1]], "vsync").fill_null(False)
    return rows.filter(is_event), rows.filter(pc.and_not(pc.is_finite(rows["value"]), is_event))


def in_window(start: Ints, end: Ints, window: Selection) -> Bools:
    """What reaches into the window counts as a whole, so that it keeps its true length."""
    inside: Bools = (start < window.to_ns) & ((end > window.from_ns) | (start >= window.from_ns))
    return inside


def rows_by_start(
    member: Member, table: str, columns: Sequence[str], window: Selection
) -> Iterator[pa.Table]:
    """Batches with `columns`, `start` and `end`. Of rows that start together, the longer comes first."""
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
        del rows  # before the next are read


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
