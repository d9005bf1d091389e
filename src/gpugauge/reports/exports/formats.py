"""Chooses an export's format by its extension, and refuses exports that would hold nothing."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from gpugauge.analysis.summary.flames import time_by_stack
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.model.tables import TIMED
from gpugauge.parallel.local import local_map
from gpugauge.query.groups import plan_groups
from gpugauge.query.selection import Selection
from gpugauge.reports.exports.chrome import write_chrome
from gpugauge.reports.exports.csv import csv_rows, write_csv
from gpugauge.reports.exports.events import EventStream
from gpugauge.reports.exports.flames import write_folded, write_speedscope
from gpugauge.reports.exports.perfetto import write_perfetto

T = TypeVar("T")
Writer = Callable[[BinaryIO], None]

_TIMELINES = (".pftrace", ".perfetto-trace", ".json")
_FLAME_WRITERS = {".speedscope.json": write_speedscope, ".folded": write_folded}
_DEFAULT_TABLES = ("work", "measurements", "frames")


def check_format(path: Path, table: str | None) -> str:
    """The ending of the name that gives the format."""
    endings = (*_FLAME_WRITERS, *_TIMELINES, ".csv")
    ending = next((ending for ending in endings if path.name.lower().endswith(ending)), None)
    if ending is None:
        raise InputError(
            f"The name {path} gives no format. End it in .pftrace (Perfetto), .json (Chrome), "
            ".speedscope.json or .folded (flame graphs), or .csv."
        )
    if table is not None and ending != ".csv":
        raise InputError(f"A table can be chosen only for .csv; {path} takes the whole trace.")
    return ending


def writer_for(capture: CaptureReader, path: Path, window: Selection, table: str | None) -> Writer:
    ending = check_format(path, table)
    limited = window.has_window
    if ending == ".csv":
        table = table or next((name for name in _DEFAULT_TABLES if capture.parts(name)), "work")
        if capture.parts(table) and limited and table not in TIMED:
            raise InputError(f"The table {table} has no times to choose by. Leave out --from and --to.")
        rows = csv_rows(capture, table, window if limited else None)
        return partial(write_csv, _not_empty(rows, capture, f"rows in the table {table}", limited))
    members = [member for group in plan_groups(capture, window) for member in group]
    if not members and capture.parts("measurements"):
        raise NoWorkError(f"{capture.name} holds measurements and no timeline. Export them to a .csv file.")
    if ending in _FLAME_WRITERS:
        stacks = _not_empty(iter(time_by_stack(capture, window, local_map)), capture, "GPU work", limited)
        return partial(_FLAME_WRITERS[ending], stacks)
    stream = EventStream(members, window)
    events = _not_empty(iter(stream), capture, "GPU work or frames", limited)
    if ending == ".json":
        return partial(write_chrome, stream, events)
    return partial(write_perfetto, events)


def _not_empty(items: Iterator[T], capture: CaptureReader, what: str, limited: bool) -> Iterator[T]:
    for first in items:
        return itertools.chain([first], items)
    if limited:
        raise NoWorkError(f"{capture.name} holds no {what} in that window. Widen --from and --to.")
    reasons = dict.fromkeys(source.no_work_reason for source in capture.sources if source.no_work_reason)
    raise NoWorkError("\n".join([f"{capture.name} holds no {what}.", *reasons]))
