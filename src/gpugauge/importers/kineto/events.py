"""Sorts Kineto's events by rank and category into tables."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from operator import or_
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import joined, only
from gpugauge.columns.arrow import column, integers, label_codes, same_label, with_columns
from gpugauge.columns.codes import label_rows, map_rows, named, relabelled, rows_by_key, stream_names
from gpugauge.importers import amd
from gpugauge.importers.kineto import fields
from gpugauge.importers.kineto.fields import CallArgs, Event, Fields, WorkArgs
from gpugauge.importers.plumbing.text import scaled, scaled_floats
from gpugauge.model.errors import InputError

# By the name of a table: "work", "calls", "ops", "annotations" or "python".
Tables = defaultdict[str, list[pa.Table]]


class _Category(NamedTuple):
    table: str
    fields: Callable[[list[Event]], Fields]
    args: type | None = None
    kind: str | None = None


_CALLS = _Category("calls", fields.call_fields, CallArgs)
_PYTHON = _Category("python", fields.python_fields, fields.PythonArgs)
_MTIA = _Category("work", fields.mtia_fields, fields.MtiaArgs)
# The names with capitals are those of 2021.
_CATEGORIES: dict[str | None, _Category] = {
    **dict.fromkeys(("kernel", "Kernel"), _Category("work", fields.kernel_fields, WorkArgs, "kernel")),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), _Category("work", fields.transfer_fields, WorkArgs, "copy")),
    **dict.fromkeys(("gpu_memset", "Memset"), _Category("work", fields.transfer_fields, WorkArgs, "memset")),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "Runtime"), _CALLS),
    **dict.fromkeys(("mtia_runtime", "privateuse1_runtime", "privateuse1_driver"), _CALLS),
    **dict.fromkeys(("cpu_op", "Operator"), _Category("ops", fields.operator_fields, fields.OperatorArgs)),
    "user_annotation": _Category("annotations", fields.host_fields),
    "python_function": _PYTHON,
    "mtia_ccp_events": _MTIA,
}
# These hold no work, and are often half of a trace. Any other category is passed over too, only more slowly.
_NOT_WORK = "ac2g async fwdbwd cpu_instant_event gpu_user_annotation cuda_sync overhead Trace"
_NAME_OF_TYPE = {fields.event_of(name, entry.args): name for name, entry in _CATEGORIES.items() if name}
USUAL_EVENT = functools.reduce(or_, [*_NAME_OF_TYPE, *map(fields.ignored, _NOT_WORK.split())])
# By the first letters of a call. AMD's calls are filed under cuda_runtime too.
_APIS = {"cu": "CUDA", "hi": "HIP"}
_DIRECTION = re.compile(r"\b[HDP]to[HDP]\b")
_MTIA_SIGNAL = re.compile(r"event_(record|wait)\w*")
# A shorter Python call launches nothing, and most of a trace's calls are shorter.
_SHORTEST_CALL_US = 1
# Turning fields into rows has a fixed cost, so it waits for this many pieces.
_PIECES_PER_TURN = 64


class Events:
    """Gathers the events of one file. `ranks` has one entry, None, unless several traces were merged."""

    def __init__(self) -> None:
        self.ranks: defaultdict[str | None, Tables] = defaultdict(lambda: defaultdict(list))
        self.count = 0
        self.api: str | None = None
        self.process_names: dict[int | None, str | None] = {}
        self.categories: set[str | None] = set()
        self._waiting: defaultdict[_Category, list[tuple[bytes, pa.Table]]] = defaultdict(list)

    def add(self, events: list[Event]) -> None:
        """Take the next events. Their fields are copied out at once, while they are in the CPU's cache."""
        self.count += len(events)
        by_category = self._sorted(events) if events and type(events[0]) is Event else _sorted_by_type(events)
        self.categories.update(by_category)
        for name, alike in by_category.items():
            if (category := _CATEGORIES.get(name)) is _PYTHON:
                alike = [event for event in alike if event.dur and event.dur >= _SHORTEST_CALL_US]
            if category and alike:
                waiting = self._waiting[category]
                waiting.append((fields.joined_starts(alike), pa.table(category.fields(alike))))
                if len(waiting) == _PIECES_PER_TURN:
                    self._turn_into_rows(category)

    def finish(self) -> None:
        for category in list(self._waiting):
            self._turn_into_rows(category)

    def unread_categories(self) -> list[str]:
        """The categories that this importer does not know, and that may therefore hold a device's work."""
        return sorted(filter(None, self.categories - {*_CATEGORIES, *_NOT_WORK.split()}))

    def _sorted(self, events: list[Event]) -> dict[str | None, list[Event]]:
        by_category = defaultdict(list)
        metadata = []
        for event in events:
            if event.ph == "X":
                by_category[event.cat].append(event)
            elif event.ph == "M":
                metadata.append(event)
        self.process_names |= fields.process_names(metadata)
        return by_category

    def _turn_into_rows(self, category: _Category) -> None:
        starts, pieces = zip(*self._waiting.pop(category), strict=True)
        rows = joined(pieces).combine_chunks()
        # Both are in microseconds, whatever displayTimeUnit says. A missing duration counts as negative.
        start = _exact_ns(b"".join(starts), len(rows))
        duration = scaled_floats(rows["dur"].to_numpy(), 3)
        end = column(integers(start) + integers(duration))
        rows = _completed(with_columns(rows.drop_columns("dur"), start_ns=start, end_ns=end), category)
        if category is _CALLS:
            self.api = self.api or _APIS.get((rows["name"][0].as_py() or "").lstrip("_")[:2])
        if "rank" not in rows.column_names:
            self.ranks[None][category.table].append(rows)
            return
        codes, labels = label_codes(rows["rank"])
        for code, own in rows_by_key(codes).items():
            self.ranks[[*labels, None][code]][category.table].append(rows.drop_columns("rank").take(own))


def _completed(rows: pa.Table, category: _Category) -> pa.Table:
    """The rows with the columns that follow from their fields."""
    if category.table == "work":
        rows = with_columns(rows, queue=stream_names(rows["queue"]))
    if category.kind:
        rows = with_columns(rows, kind=same_label(category.kind, len(rows)))
    if category.kind == "copy":
        # As in "Memcpy HtoD (Pageable -> Device)". AMD's traces say Host, and not which kind.
        memory = map_rows(lambda name: ("Pageable" in str(name)) - ("Pinned" in str(name)), rows["name"])
        direction = relabelled(rows["name"], lambda name: (found := _DIRECTION.search(name)) and found[0])
        return with_columns(rows, direction=direction, pageable=column(memory > 0, memory == 0))
    if category is _MTIA:
        kind = label_rows(lambda name: "copy" if name == "dma_request" else "kernel", rows["name"])
        rows = with_columns(rows, kind=kind, direction=relabelled(rows["direction"], amd.direction_of))
        return only(rows, ~named(rows, _MTIA_SIGNAL))
    return rows


def _sorted_by_type(events: list[Event]) -> dict[str | None, list[Event]]:
    by_type: defaultdict[type, list[Event]] = defaultdict(list)
    for event in events:
        by_type[type(event)].append(event)
    return {_NAME_OF_TYPE.get(kind): alike for kind, alike in by_type.items()}


def _exact_ns(microseconds: bytes, count: int) -> pa.Array:
    """Nanoseconds from the output of `joined_starts`, without the rounding of a double."""
    numbers = microseconds.replace(b"null", b"nan").replace(b'"', b"")
    commas = np.flatnonzero(np.frombuffer(numbers, np.uint8) == ord(","))
    offsets = np.append(0, commas - np.arange(len(commas))).astype(np.int32)
    text = pa.StringArray.from_buffers(len(commas), *map(pa.py_buffer, (offsets, numbers.replace(b",", b""))))
    try:
        if len(text) == count:
            return scaled(text, 3)
    except (pa.ArrowInvalid, UnicodeDecodeError):
        pass
    odd = re.search(rb"[^,]{0,20}[^-+.,0-9eEna][^,]{0,20}", numbers)
    found = repr(odd[0].decode(errors="replace")) if odd else "something else"
    raise InputError(
        f"An event's ts should be a number of microseconds, but is {found}. Export the trace again."
    )
