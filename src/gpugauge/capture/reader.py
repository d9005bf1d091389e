"""Reads a capture folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from gpugauge.capture import layout
from gpugauge.capture.inventory import audit, file_names, list_parts
from gpugauge.capture.parts import Part, read_parts, runs_of
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, TIMED, conform, plain

# 36 years. Within it, a time with its source's shift added still fits 64 bits.
_FARTHEST_NS = 1 << 60
_BATCH_ROWS = 1 << 16
_MOST_LISTINGS = 8


class Info(msgspec.Struct, frozen=True, kw_only=True):
    """What a capture says about itself. Its fields are the keys of `info --json`."""

    name: str
    format: str
    version: int
    writer: str | None
    created: str | None
    rows: dict[str, int]  # in each table
    sources: list[Source]


class CaptureReader:
    """A capture as it stood when it was opened. It can be pickled to other processes.

    Tables come in the model's schemas whatever version wrote them, with labels as dictionaries.
    `name` is what messages call it, which for an outside trace is the user's file. A source that lacks
    some of its parts is incomplete, and `holes` has the times that those may have covered, by its id.
    """

    def __init__(self, root: Path, name: str | None = None) -> None:
        self.root = root
        self.name = name or str(root)
        self.header = layout.read_header(root)
        self._read_consistently()
        self._check_clocks()

    def parts(self, table: str, source: str | None = None) -> list[Part]:
        parts = self._parts[_known(table)]
        ids = [s.id for s in self.sources] if source is None else [source]
        return [part for source_id in ids for part in parts.get(source_id, ())]

    def batches(
        self, table: str, columns: Sequence[str] | None = None, source: str | None = None
    ) -> Iterator[pa.Table]:
        """The rows of one source, or of all, a part or a run of small parts at a time."""
        schema = _select(table, columns)
        for source_id in [s.id for s in self.sources] if source is None else [source]:
            for run in runs_of(self.parts(table, source_id), _BATCH_ROWS):
                yield read_parts(run, schema)

    def table(
        self,
        table: str,
        columns: Sequence[str] | None = None,
        source: str | None = None,
        as_text: bool = False,
    ) -> pa.Table:
        """All rows of a table. `as_text` makes labels plain strings, a part at a time to save memory."""
        schema = plain(_select(table, columns)) if as_text else _select(table, columns)
        batches = [conform(batch, schema) for batch in self.batches(table, columns, source)]
        return pa.concat_tables(batches) if batches else schema.empty_table()

    def info(self) -> Info:
        parts = {table: self.parts(table) for table in SCHEMAS}
        if fault := next((part.fault for own in parts.values() for part in own if part.fault), None):
            raise InputError(fault)
        rows = {table: sum(part.rows for part in own) for table, own in parts.items()}
        return Info(name=self.name, rows=rows, sources=self.sources, **msgspec.structs.asdict(self.header))

    def _read_consistently(self) -> None:
        """A live writer may add, merge or drop parts meanwhile. Damage is what two readings agree on."""
        earlier = None
        for remaining in reversed(range(_MOST_LISTINGS)):
            try:
                unsettled = self._read()
            except FileNotFoundError:
                if not remaining:
                    raise
                continue
            if not unsettled or unsettled == earlier:
                break
            earlier = unsettled
        for table, parts in self._parts.items():
            if orphans := parts.keys() - self.descriptions.keys():
                raise InputError(
                    f"{self.name} is damaged: {table}/ holds rows of the source {min(orphans)}, "
                    f"which {layout.SOURCES}/ lacks. Copy the whole folder again."
                )

    def _read(self) -> list[object]:
        """Sources go first, since all that a source lists is on disk by then. Gives what does not fit."""
        paths = [
            self.root / layout.SOURCES / name for name in file_names(self.root / layout.SOURCES, ".json")
        ]
        self.descriptions = {path.stem: layout.read_text(path) for path in paths}
        sources = {path.stem: self._read_source(path) for path in paths}
        self.sources = sorted(sources.values(), key=_source_order)
        # Stacks go last, as they are written before the rows that name them.
        tables = sorted(SCHEMAS, key=TIMED.__contains__, reverse=True)
        self._parts = {table: list_parts(self.root, table, sources) for table in tables}
        unsettled: list[object] = [parts.keys() - sources.keys() for parts in self._parts.values()]
        self.holes = {}
        for source in self.sources:
            may_be_live = not source.complete
            parts = {table: self._parts[table].get(source.id, []) for table in SCHEMAS}
            lacking, self.holes[source.id] = audit(source, parts)
            unsettled += lacking if may_be_live else []
        return list(filter(None, unsettled))

    def _read_source(self, path: Path) -> Source:
        source = layout.read_json(path, Source, self.descriptions[path.stem])
        source.id = path.stem
        edges = (source.window_start_ns or 0, source.window_end_ns or 0)
        described = msgspec.to_builtins(msgspec.structs.replace(source, details={}))
        if max(map(abs, edges)) >= _FARTHEST_NS or not _fits_64_bits(described):
            raise InputError(f"{path} is damaged: it holds a number beyond any real time, size or id.")
        return source

    def _check_clocks(self) -> None:
        origins_ns = defaultdict(list)
        for source in self.sources:
            if source.clock and source.clock.domain:
                origins_ns[source.clock.domain].append(source.clock.origin_ns)
        for domain, origins in origins_ns.items():
            if max(origins) - min(origins) >= _FARTHEST_NS:
                raise InputError(f"{self.name} is damaged: sources on the clock {domain} are decades apart.")


def _fits_64_bits(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_fits_64_bits, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or -(1 << 63) <= value < 1 << 63


def _source_order(source: Source) -> tuple[int, str, int, str]:
    origin = source.clock.origin_unix_ns if source.clock else None
    return -1 if source.rank is None else source.rank, source.file or "", origin or 0, source.id


def _known(table: str) -> str:
    if table not in SCHEMAS:
        raise InputError(f"A capture has no table {table!r}. Its tables are: {', '.join(SCHEMAS)}.")
    return table


def _select(table: str, columns: Sequence[str] | None) -> pa.Schema:
    schema = SCHEMAS[_known(table)]
    return schema if columns is None else pa.schema([schema.field(name) for name in columns])
