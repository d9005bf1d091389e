"""Reads a capture folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import pyarrow as pa

from gpugauge.capture import layout
from gpugauge.capture.parts import read_part
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, conform, plain

# 36 years. Within it, a time with its source's shift added still fits 64 bits.
_FARTHEST_NS = 1 << 60


class CaptureReader:
    """A capture as it stood when it was opened. It can be pickled to other processes.

    Tables come in the model's schemas whatever version wrote them, with labels as dictionaries.
    `name` is what messages call it, which for an outside trace is the user's file.
    """

    def __init__(self, root: Path, name: str | None = None) -> None:
        self.root = root
        self.name = name or str(root)
        self.header = layout.read_header(root)
        # Parts first: a live writer puts a source's file in place before any of its parts.
        self._parts = {table: self._list_parts(table) for table in SCHEMAS}
        sources = [self._read_source(path) for path in _files(root / layout.SOURCES, "*.json")]
        self.sources = sorted(sources, key=_source_order)
        self._check_clocks()
        for table, parts in self._parts.items():
            if orphans := parts.keys() - {source.id for source in sources}:
                raise InputError(
                    f"{self.name} is damaged: {table}/ holds rows of the source {min(orphans)}, "
                    f"which {layout.SOURCES}/ lacks. Copy the whole folder again."
                )

    def parts(self, table: str, source: str | None = None) -> list[Path]:
        parts = self._parts[_known(table)]
        ids = [s.id for s in self.sources] if source is None else [source]
        return [part for source_id in ids for part in parts.get(source_id, ())]

    def batches(
        self, table: str, columns: Sequence[str] | None = None, source: str | None = None
    ) -> Iterator[pa.Table]:
        """The rows of one source, or of all, a part at a time."""
        schema = _select(table, columns)
        for part in self.parts(table, source):
            yield read_part(part, schema)

    def table(
        self,
        table: str,
        columns: Sequence[str] | None = None,
        source: str | None = None,
        as_text: bool = False,
    ) -> pa.Table:
        """`as_text` spells labels out, a part at a time, so that no second copy of the whole is held."""
        schema = plain(_select(table, columns)) if as_text else _select(table, columns)
        batches = [conform(batch, schema) for batch in self.batches(table, columns, source)]
        return pa.concat_tables(batches) if batches else schema.empty_table()

    def _list_parts(self, table: str) -> dict[str, list[Path]]:
        by_source = defaultdict(list)
        for part in _files(self.root / table, "*.parquet"):
            by_source[layout.source_of_part(part)].append(part)
        return dict(by_source)

    @staticmethod
    def _read_source(path: Path) -> Source:
        source = layout.read_json(path, Source)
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


def _files(folder: Path, pattern: str) -> list[Path]:
    # The length comes first so that part 100000 follows part 99999. "._x" files are macOS litter.
    files = [path for path in folder.glob(pattern) if not path.name.startswith(".")]
    for path in (folder, *files):
        if path.is_symlink():
            raise InputError(f"{path} is a link, and a capture is read only from its own folder. Copy it in.")
    for path in files:
        # Opening a pipe would wait for ever.
        if not path.is_file():
            raise InputError(f"{path} is not a plain file. Take it out of the capture.")
    return sorted(files, key=lambda path: (len(path.name), path.name))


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
