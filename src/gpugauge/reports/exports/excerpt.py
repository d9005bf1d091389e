"""What a Chrome export needs to open again: its sources, and the rows that are no events."""

from collections.abc import Iterator
from copy import deepcopy

import numpy as np
import pyarrow as pa

from gpugauge.capture import layout
from gpugauge.capture.chrome_keys import HOST_ALIAS
from gpugauge.capture.parts import read_parts
from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import column
from gpugauge.columns.codes import Numbering
from gpugauge.model.source import Source
from gpugauge.model.tables import TABLES, Batch
from gpugauge.query.groups import Member
from gpugauge.query.scan import NEVER, has_times, in_window, time_columns, times
from gpugauge.query.selection import Selection

# No figure depends on these.
_OF_THE_MACHINE = ("locale", "bios_version", "bios_date", "secure_boot", "developer_mode")


def shareable_sources(members: list[Member], window: Selection) -> list[Source]:
    """Copies of the sources for this window, which do not name their machines."""
    sources = [deepcopy(member.source) for member in members]
    hosts, domains = Numbering[str](), Numbering[str]()
    several_hosts = len({source.host for source in sources}) > 1
    for member, source in zip(members, sources, strict=True):
        source.host = (
            f"{HOST_ALIAS}{hosts.number(source.host) + 1}" if source.host and several_hosts else None
        )
        if source.clock and source.clock.domain:
            # The id keeps it apart from the clocks of other exports.
            source.clock.domain = f"{members[0].source.id} {domains.number(source.clock.domain)}"
        for name in (*_OF_THE_MACHINE, "tables", "keep_ns"):
            setattr(source, name, None)
        if window.has_window:
            _narrow(source, window.from_ns - member.shift_ns, window.to_ns - member.shift_ns)
    return sources


def other_rows(member: Member, window: Selection) -> Iterator[Batch]:
    """The rows in the window that no timeline shows, such as stacks, counters and frames without a start."""
    for name, table in TABLES.items():
        # A driver's opaque reports are left out.
        schema = pa.schema(field for field in table.schema if field.name not in ("source", "report"))
        for part in member.parts[name]:
            if table.span is None:
                yield Batch(name, read_parts([part], schema))
                continue
            edges = read_parts([part], pa.schema(dict.fromkeys(table.span, pa.int64())))
            if (wanted := _are_no_events(member, name, edges, window)).any():
                yield Batch(name, read_parts([part], schema).filter(column(wanted)))


def _are_no_events(member: Member, table: str, rows: pa.Table, window: Selection) -> Bools:
    start, end = (times(member, rows[edge]) for edge in time_columns(table))
    wanted = in_window(np.where(start == NEVER, end, start), end, window) | (not window.has_window)
    return wanted & ~has_times({"start": start, "end": end}) if TABLES[table].track else wanted


def _narrow(source: Source, from_ns: int, to_ns: int) -> None:
    # With other rows it is another source. The start of the id keeps the order of sources.
    source.id = f"{source.id[:9]}{layout.new_id()}"
    if source.window_start_ns is not None and source.window_end_ns is not None:
        source.window_start_ns = min(max(source.window_start_ns, from_ns), source.window_end_ns)
        source.window_end_ns = max(min(source.window_end_ns, to_ns), source.window_start_ns)
