"""xctrace's tables as columns.

A row's cells come in the order of its schema. A cell with a `ref` repeats the one with that `id`.
"""

import html
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers
from gpugauge.columns.codes import relabelled, rows_of_each
from gpugauge.importers.plumbing.arrays import Lookup, as_strings, slices
from gpugauge.importers.protocol import TraceFile
from gpugauge.importers.xctrace.tags import DamageError, Elements, elements
from gpugauge.model.source import Source

_NODE, _ROW, _CELL = 1, 2, 3
# While a file is read, each cell is a pointer: the index of its own value, _NULL, or _FIRST_REF - its `ref`.
_NULL, _FIRST_REF = -1, -2
_PROCESS = re.compile(r"""fmt=(["'])(?P<name>.*?) \((?P<pid>\d{1,10})\)\1""", re.DOTALL)


@dataclass(frozen=True)
class Table:
    """One table. Columns are named by their mnemonics, and one that the table lacks is all null."""

    schema: str
    length: int
    cells: dict[str, Ints]  # the number of each cell's value, or _NULL
    values: pa.Array

    def numbers(self, name: str, kind: pa.DataType) -> pa.Array:
        text = pc.ascii_trim_whitespace(self._texts(name))
        try:
            return pc.if_else(pc.equal(text, ""), None, text).cast(kind)
        except pa.ArrowInvalid as error:
            raise DamageError(f"the column {name} of {self.schema} should hold numbers ({error})") from None

    def labels(self, name: str) -> pa.DictionaryArray:
        return relabelled(self._texts(name), lambda text: html.unescape(text).strip() or None)

    def _texts(self, name: str) -> pa.Array:
        cells = self.cells.get(name, np.full(self.length, _NULL))
        return as_strings(self.values.take(column(cells, cells < 0)))


class Export:
    """One file. `tables` has those that are wanted, by the name of their schema."""

    def __init__(self, file: TraceFile, wanted: Collection[str], source: Source) -> None:
        self.schemas: list[str] = []
        self.process_names: dict[int, str] = {}
        self._wanted, self._columns = wanted, list[list[str]]()
        self._runs: set[str] = set()
        self._cells: defaultdict[str, list[dict[str, Ints]]] = defaultdict(list)
        # Of each value: its id, the pointer to its first part or else to itself, and its text.
        self._ids, self._parts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        self._texts, self._count = [pa.array([], pa.large_binary())], 0
        for block in elements(file, source):
            self._add(block)
        if len(self._runs) > 1:
            raise DamageError("it holds several runs, whose times would overlap")
        self.tables = self._tables()

    def _add(self, block: Elements) -> None:
        for node in np.flatnonzero(block.level == _NODE).tolist():
            self._runs.update(re.findall(r"/run\[(\d+)\]", block.opening_tag(node)))
        for process in np.flatnonzero(block.has_children & block.begin_with(b"process ")).tolist():
            if found := _PROCESS.search(block.opening_tag(process)):
                self.process_names[int(found["pid"])] = html.unescape(found["name"])
        pointer = self._add_values(block)
        tops = np.flatnonzero(block.level == _ROW)
        is_schema, is_row = block.begin_with(b"schema")[tops], block.begin_with(b"row")[tops]
        # A node that has no schema goes on with the one before.
        schema = (len(self.schemas) - 1 + np.cumsum(is_schema))[is_row]
        for element in tops[is_schema].tolist():
            self._add_schema(block.text, block.start[element])
        if (schema < 0).any():
            raise DamageError("it has rows before any schema")
        cells = np.flatnonzero(block.level == _CELL)
        edges = np.searchsorted(cells, np.append(tops, len(block.level)))
        first, count = edges[:-1][is_row], np.diff(edges)[is_row]
        for number, rows in rows_of_each(schema):
            if (name := self.schemas[number]) in self._wanted:
                columns = self._columns[number]
                if not columns or (count[rows] != len(columns)).any():
                    raise DamageError(f"a row of {name} does not have the {len(columns)} cells of its schema")
                self._cells[name].append(
                    {key: pointer[cells[first[rows] + at]] for at, key in enumerate(columns)}
                )

    def _add_values(self, block: Elements) -> Ints:
        """Keep the value of each element that has its own, and give the pointer of every element."""
        own = np.flatnonzero((block.level >= _CELL) & (block.ref < 0) & ~block.begin_with(b"sentinel"))
        pointer = np.append(np.where(block.ref < 0, _NULL, _FIRST_REF - block.ref), _NULL)
        pointer[own] = self._count + np.arange(len(own))
        self._count += len(own)
        self._ids.append(block.id[own])
        self._parts.append(pointer[own + block.has_children[own]])
        self._texts.append(slices(block.data, block.content[own], block.content_end[own]))
        return pointer

    def _add_schema(self, text: bytes, start: int) -> None:
        try:
            schema = ElementTree.fromstring(text[start : text.find(b"</schema>", start) + len("</schema>")])
        except ElementTree.ParseError as error:
            raise DamageError(f"a table's schema is not XML ({error})") from None
        self.schemas.append(schema.get("name", ""))
        self._columns.append([col.findtext("mnemonic", "").strip() for col in schema.iter("col")])

    def _tables(self) -> dict[str, Table]:
        ids, parts = np.concatenate(self._ids), np.concatenate(self._parts)
        values = pa.concat_arrays(self._texts)
        numbered = np.flatnonzero(ids >= 0)
        by_id = Lookup(pa.table({"id": column(ids[numbered]), "value": column(numbered)}))
        if by_id.has_repeats():
            raise DamageError("two of its cells have one id")

        def resolved(pointer: Ints) -> Ints:
            refs = np.flatnonzero(pointer <= _FIRST_REF)
            found = by_id.values("value", column(_FIRST_REF - pointer[refs]))
            if found.null_count:
                raise DamageError("a cell refers to one that is not there, as happens if rows are deleted")
            pointer[refs] = integers(found)
            return pointer

        # A thread's value is that of its tid, and a label's that of its first part, which may have parts too.
        parts = np.append(resolved(parts), _NULL)
        parts = parts[parts]
        tables = {}
        for name in set(self._wanted).intersection(self.schemas):
            blocks = self._cells.pop(name, [])
            shared = [key for key in (blocks or [{}])[0] if all(key in block for block in blocks)]
            cells = {key: parts[resolved(np.concatenate([block[key] for block in blocks]))] for key in shared}
            tables[name] = Table(name, len(next(iter(cells.values()), [])), cells, values)
        return tables
