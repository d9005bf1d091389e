"""The part of a capture that a timeline export shows, as a capture of its own."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path

import numpy as np

from gpugauge.capture import layout
from gpugauge.capture.parts import read_parts
from gpugauge.capture.reader import CaptureReader
from gpugauge.capture.writer import SourceWriter, copy_source
from gpugauge.columns.arrow import column
from gpugauge.model.tables import TABLES, Batch
from gpugauge.query.catalogue import NEVER, times
from gpugauge.query.groups import Member
from gpugauge.query.selection import Selection
from gpugauge.query.timed_rows import in_window


@contextmanager
def excerpt(capture: CaptureReader, members: list[Member], window: Selection) -> Iterator[Path]:
    """The folder of a temporary capture, without measurements and without rows outside the window."""
    with tempfile.TemporaryDirectory(prefix="gpugauge-") as folder:
        layout.create_or_join(root := Path(folder))
        if window.has_window:
            for member in members:
                _copy_window(member, window, root)
        else:
            for source in capture.sources:
                if source.kind != "measurement":
                    copy_source(capture, source, root)
        yield root


def _copy_window(member: Member, window: Selection, root: Path) -> None:
    source = deepcopy(member.source)
    # With other rows it is another source. The start of the id keeps the order of sources.
    source.id, source.keep_ns = f"{source.id[:9]}{layout.new_id()}", None
    from_ns, to_ns = window.from_ns - member.shift_ns, window.to_ns - member.shift_ns
    if source.window_start_ns is not None and source.window_end_ns is not None:
        source.window_start_ns = min(max(source.window_start_ns, from_ns), source.window_end_ns)
        source.window_end_ns = max(min(source.window_end_ns, to_ns), source.window_start_ns)
    writer = SourceWriter(root, source)
    for name, table in TABLES.items():
        for part in member.parts[name]:
            rows = read_parts([part], table.schema)
            if table.span:
                start, end = (times(member, rows[edge]) for edge in table.span)
                rows = rows.filter(column(in_window(np.where(start == NEVER, end, start), end, window)))
            writer.write(Batch(name, rows))
    writer.close(member.source.complete)
