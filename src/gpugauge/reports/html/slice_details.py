"""What many slices have in common, such as name, process and grid, stored once for all of them."""

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers, label_codes, labels
from gpugauge.columns.distinct import compact, distinct_rows
from gpugauge.model.names import short_name
from gpugauge.model.tables import LABEL, conform
from gpugauge.query.groups import Member
from gpugauge.query.tracks import process_label
from gpugauge.reports.text import clipped, printable

_OF_WORK = ("name", "kind", "scope", "op", "grid", "block", "registers", "shared_bytes", "direction")
_SHAPES = ("grid", "block")  # numbers, of which a server can have as many as rows
DETAIL_COLUMNS = {
    "work": ("pid", *_OF_WORK, "packet_type", "preempted"),
    "scopes": ("pid", "path"),
    "frames": ("pid", "dropped"),
}
_SCHEMA = pa.schema(dict.fromkeys(["process", *DETAIL_COLUMNS["work"][1:], "dropped"], LABEL))


class SliceDetails:
    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._count = 0

    def of_rows(self, member: Member, table: str, rows: pa.Table) -> Ints:
        """The number of each row's look."""
        columns = {name: rows[name].combine_chunks() for name in DETAIL_COLUMNS[table]}
        code, first = distinct_rows(columns.values(), len(rows))
        fields = {name: _as_label(column.take(first)) for name, column in columns.items() if name != "pid"}
        pids = columns["pid"].take(first).dictionary_encode(null_encoding="encode")
        processes = [process_label(member, pid) for pid in pids.dictionary.to_pylist()]
        fields["process"] = labels(integers(pids.indices), processes)
        if table == "scopes":
            fields["scope"] = fields.pop("path")
        self._tables.append(conform(pa.table(fields), _SCHEMA))
        self._count += len(first)
        return code + (self._count - len(first))

    def compacted(self, look: Ints) -> tuple[Ints, dict[str, list[str]], dict[str, Ints]]:
        """`look` numbered afresh without repeats, each field's texts, and each look's index into them."""
        used = np.flatnonzero(np.bincount(look))
        table = pa.concat_tables(self._tables).take(used)
        columns = [column.combine_chunks() for column in table.columns]
        code, first = distinct_rows(columns, len(used))
        renumbered = np.zeros(self._count, np.int64)
        renumbered[used] = code
        texts, codes = {}, {}
        for field, column in zip(table.column_names, columns, strict=True):
            codes[field], full = label_codes(compact(column.take(first)))
            texts[field] = full if field in _SHAPES else [printable(clipped(text)) for text in full]
            if field == "name":
                texts["short"] = [printable(short_name(text)) for text in full]
        return renumbered[look], texts, codes


def _as_label(column: pa.Array) -> pa.DictionaryArray:
    return compact(column.cast(pa.string()) if pa.types.is_primitive(column.type) else column)
