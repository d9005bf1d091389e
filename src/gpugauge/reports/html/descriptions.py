"""What many slices have in common, such as name, process, grid and stack, stored once for all of them.

One such combination is called a description, and each slice holds only its description's number.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from gpugauge.attribution.launches import call_kind
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, label_codes, labels, labels_from
from gpugauge.columns.codes import compact, distinct_rows
from gpugauge.model.names import short_name
from gpugauge.model.stacks import Frame, StackTree
from gpugauge.model.tables import LABEL, SCHEMAS
from gpugauge.model.trees import ROOT
from gpugauge.query.tracks import process_label
from gpugauge.reports.document import SourceText
from gpugauge.reports.html.links import name_key
from gpugauge.reports.row_names import RowNames, scope_levels
from gpugauge.reports.text import printable

# Numbers of 64 bits are times and amounts that differ from slice to slice, except for these.
_SHARED_NUMBERS = ("pid", "thread", "shared_bytes")
_NOT_SHOWN = ("source", "device", "queue", "stream", "context")


def description_columns(table: str) -> list[str]:
    """The columns of a table that make a slice's description."""
    return [
        field.name
        for field in SCHEMAS[table]
        if field.name not in _NOT_SHOWN
        and (field.name in _SHARED_NUMBERS or field.type not in (pa.int64(), pa.uint64(), pa.float64()))
    ]


class Descriptions:
    """The descriptions of one table's slices."""

    def __init__(self, table: str, stacks: StackTree) -> None:
        self._table, self._stacks = table, stacks
        self._pieces: list[pa.Table] = []
        self._count = 0

    def of_rows(self, names: RowNames, rows: pa.Table) -> Ints:
        """The number of each row's description. Each batch's descriptions get new numbers."""
        batch = rows.select(description_columns(self._table)).combine_chunks().to_batches()[0]
        code, first = distinct_rows(batch.columns, len(batch))
        batch = batch.take(first)
        fields = {name: _as_label(batch[name]) for name in batch.schema.names if name != "stack"}
        fields["name"] = names.of_rows(self._table, batch)
        if self._table == "calls":
            # Older captures do not store a call's kind.
            kinds = map(call_kind, batch["name"].to_pylist(), batch["kind"].to_pylist())
            fields["kind"] = labels_from(np.arange(len(batch)), kinds)
        if "path" in fields:
            fields["scope"] = fields.pop("path")
        if "stack" in batch.schema.names:
            fields["stack"] = column(names.nodes(batch["stack"]))
        if "pid" in fields:
            pids = batch["pid"].dictionary_encode(null_encoding="encode")
            stated = [names.member.source.pid if pid is None else pid for pid in pids.dictionary.to_pylist()]
            fields["pid"] = _as_label(pa.array(stated, pa.int64()).take(pids.indices))
            fields["process"] = labels(
                integers(pids.indices), [process_label(names.member, pid) for pid in stated]
            )
        self._pieces.append(pa.table(fields))
        self._count += len(first)
        return code + (self._count - len(first))

    def compacted(
        self, description: Ints, short_names: Mapping[str, str], source: SourceText | None
    ) -> tuple[Ints, dict[str, object], dict[str, Ints]]:
        """Drops the descriptions that are unused or repeated.

        Gives each slice's new number, each field's distinct values, and each description's index into those.
        """
        used = np.flatnonzero(np.bincount(description))
        descriptions = pa.concat_tables(self._pieces).take(used).combine_chunks().to_batches()[0]
        code, first = distinct_rows(descriptions.columns, len(used))
        renumbered = np.zeros(self._count, np.int64)
        renumbered[used] = code
        descriptions = descriptions.take(first)
        values: dict[str, object] = {}
        codes: dict[str, Ints] = {}
        for field, own in zip(descriptions.schema.names, descriptions.columns, strict=True):
            if own.null_count == len(own) or field == "scope_levels":
                continue
            if field == "stack":
                codes[field], values[field] = self._frames(integers(own), source)
            elif field == "scope":
                codes[field], levels = scope_levels(descriptions, "scope")
                values[field] = [list(map(printable, names)) for names in levels]
            else:
                codes[field], texts = label_codes(compact(own))
                values[field] = list(map(printable, texts))
                if field == "name" and self._table == "work":
                    values["key"] = list(map(name_key, texts))
                    values["label"] = [printable(short_names.get(text) or short_name(text)) for text in texts]
        return renumbered[description], values, codes

    def _frames(self, nodes: Ints, source: SourceText | None) -> tuple[Ints, list[dict[str, object]]]:
        """The frames of these stacks, with callers before what they call, and each stack's index in them."""
        tree = self._stacks
        needed = np.flatnonzero(tree.inclusive(np.bincount(nodes)))
        needed = needed[needed != ROOT]
        index = np.full(len(tree), -1)
        index[needed] = np.arange(len(needed))
        frames = [
            {
                "parent": int(index[tree.parents[node]]),
                "user": bool(tree.names[node].user),
                **frame_fields(tree.names[node], source),
            }
            for node in needed.tolist()
        ]
        return index[nodes], frames


def frame_fields(frame: Frame, source: SourceText | None) -> dict[str, str]:
    """What the page's scripts know of a stack's frame. Only the user's own lines get their text."""
    code = source(frame.location) if source and frame.location and frame.user else None
    texts = {"function": frame.function, "line": frame.location, "module": frame.module, "code": code}
    return {name: printable(str(text)) for name, text in texts.items() if text}


def _as_label(values: pa.Array) -> pa.DictionaryArray:
    if values.null_count == len(values):
        return pa.nulls(len(values), LABEL)
    return compact(values.cast(pa.string()) if pa.types.is_primitive(values.type) else values)
