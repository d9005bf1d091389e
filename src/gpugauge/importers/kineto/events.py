"""Sorts Kineto's events by category into work, calls, operators and annotations."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrow import integers, same_label
from gpugauge.columns.labelling import named, relabelled, stream_names
from gpugauge.importers.kineto import fields
from gpugauge.importers.kineto.fields import CallArgs, Event, Fields, WorkArgs
from gpugauge.importers.plumbing.decimals import scaled, scaled_floats
from gpugauge.importers.records import Records
from gpugauge.model.errors import InputError


class _Category(NamedTuple):
    table: str
    fields: Callable[[list[Event]], Fields]
    args: type[CallArgs] | None = None
    kind: str | None = None


_CALLS = _Category("calls", fields.call_fields, CallArgs)
# The names with capitals are those of 2021.
_CATEGORIES: dict[str | None, _Category] = {
    **dict.fromkeys(("kernel", "Kernel"), _Category("work", fields.kernel_fields, WorkArgs, "kernel")),
    **dict.fromkeys(("gpu_memcpy", "Memcpy"), _Category("work", fields.transfer_fields, WorkArgs, "copy")),
    **dict.fromkeys(("gpu_memset", "Memset"), _Category("work", fields.transfer_fields, WorkArgs, "memset")),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver", "Runtime"), _CALLS),
    **dict.fromkeys(("cpu_op", "Operator"), _Category("ops", fields.host_fields)),
    "user_annotation": _Category("annotations", fields.host_fields),
}
# Often half of a trace. Any other category is passed over too, only more slowly.
_COMMON_OTHERS = "ac2g async fwdbwd python_function cpu_instant_event gpu_user_annotation cuda_sync overhead"
_NAME_OF_TYPE = {fields.event_of(name, entry.args): name for name, entry in _CATEGORIES.items() if name}
USUAL_EVENT = reduce(or_, [*_NAME_OF_TYPE, *map(fields.ignored, _COMMON_OTHERS.split())])
# By the first letters of a call. AMD's calls are filed under cuda_runtime too.
_APIS = {"cu": "CUDA", "hi": "HIP"}
# Until 2022 annotations were filed among the operators. Those have a namespace or are autograd's nodes.
_OLD_ANNOTATION = re.compile(r"(?!.*::)(?!\w*Backward\w*$)(?!(detach_?|record_param_comms)$).*", re.DOTALL)
_DIRECTION = re.compile(r"\b[HDP]to[HDP]\b")
# Turning fields into rows has a fixed cost, so it waits for this many pieces.
_PIECES_PER_TURN = 64


class Events:
    """Gathers the events of one trace."""

    def __init__(self) -> None:
        self.records = Records()
        self.count = 0
        self.api: str | None = None
        self.process_names: dict[int | None, str | None] = {}
        self._seen: set[str | None] = set()
        self._waiting: defaultdict[_Category, list[tuple[bytes, pa.RecordBatch]]] = defaultdict(list)

    def add(self, events: list[Event]) -> None:
        """Takes the fields out at once, while the events are still in the processor's cache."""
        self.count += len(events)
        by_category = self._sorted(events) if events and type(events[0]) is Event else _sorted_by_type(events)
        self._seen.update(by_category)
        for name, alike in by_category.items():
            if category := _CATEGORIES.get(name):
                waiting = self._waiting[category]
                waiting.append(
                    (fields.joined_starts(alike), pa.RecordBatch.from_pydict(category.fields(alike)))
                )
                if len(waiting) == _PIECES_PER_TURN:
                    self._turn_into_rows(category)

    def finish(self) -> None:
        for category in list(self._waiting):
            self._turn_into_rows(category)
        if "user_annotation" not in self._seen and self._seen & {"Operator", "Runtime", "Kernel"}:
            ops = self.records.take("ops")
            annotation = named(ops, _OLD_ANNOTATION)
            self.records.add("annotations", ops.filter(annotation))
            self.records.add("ops", ops.filter(~annotation))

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
        starts, batches = zip(*self._waiting.pop(category), strict=True)
        rows = pa.concat_tables(map(pa.table, batches), promote_options="default")
        columns = {name: rows[name].combine_chunks() for name in rows.column_names}
        # Both are in microseconds, whatever displayTimeUnit says. A missing duration counts as negative.
        start = columns["start_ns"] = _exact_ns(b"".join(starts), len(rows))
        duration = scaled_floats(columns.pop("dur").to_numpy(zero_copy_only=False), 3)
        columns["end_ns"] = pa.array(integers(start) + integers(duration))
        if category.kind:
            columns["kind"] = same_label(category.kind, len(rows))
            columns["queue"] = stream_names(columns["queue"])
        if category.kind == "copy":
            columns["direction"] = relabelled(columns["name"], _direction)
        if category is _CALLS:
            self.api = self.api or _APIS.get((rows["name"][0].as_py() or "").lstrip("_")[:2])
        self.records.add(category.table, pa.table(columns))


def _sorted_by_type(events: list[Event]) -> dict[str | None, list[Event]]:
    by_type: defaultdict[type, list[Event]] = defaultdict(list)
    for event in events:
        by_type[type(event)].append(event)
    return {_NAME_OF_TYPE.get(kind): alike for kind, alike in by_type.items()}


def _direction(name: str) -> str | None:
    found = _DIRECTION.search(name)
    return found[0] if found else None


def _exact_ns(microseconds: bytes, count: int) -> pa.Array:
    numbers = microseconds.replace(b"null", b"nan").replace(b'"', b"")
    commas = np.flatnonzero(np.frombuffer(numbers, np.uint8) == ord(","))
    offsets = np.append(0, commas - np.arange(len(commas))).astype(np.int32)
    text = pa.StringArray.from_buffers(
        len(commas), pa.py_buffer(offsets), pa.py_buffer(numbers.replace(b",", b""))
    )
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
