"""`gpugauge.open`, and the capture that it gives."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gpugauge.api import outputs
from gpugauge.capture.outputs import staged_capture, target_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.importing import opening
from gpugauge.importing.opening import PathLike
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS
from gpugauge.parallel.local import mapper
from gpugauge.query.selection import select

if TYPE_CHECKING:
    import pyarrow as pa

    from gpugauge.api.summary import Summary


def open(
    *paths: PathLike | Iterable[PathLike], cluster: str | None = None, jobs: int | None = None
) -> "Capture":
    """Open captures and outside traces as one capture: files, folders or zips, or lists of them.

    Many files are read on up to `jobs` local cores, or by the Dask scheduler at `cluster`.
    """
    listed: list[PathLike] = []
    for given in paths:
        listed += [given] if isinstance(given, str | os.PathLike) else given
    with mapper(cluster, jobs) as map:
        return Capture(opening.open_reader(listed, map), cluster, jobs)


def _known_columns(table: str, schema: "pa.Schema", columns: Sequence[str] | None) -> list[str]:
    chosen = [columns] if isinstance(columns, str) else list(columns or schema.names)
    for column in chosen:
        if column not in schema.names:
            raise InputError(f"{table} has no column {column!r}. It has: {', '.join(schema.names)}.")
    return chosen


class Capture:
    """What ran on the GPU, and what was measured. Closing it deletes the temporary copy of a trace."""

    def __init__(self, reader: CaptureReader, cluster: str | None = None, jobs: int | None = None) -> None:
        self._reader: CaptureReader | None = reader
        self._name = reader.name
        self._cluster, self._jobs = cluster, jobs

    @property
    def reader(self) -> CaptureReader:
        if self._reader is None:
            raise InputError(f"{self._name} has been closed. Open it again.")
        return self._reader

    @property
    def sources(self) -> list[Source]:
        """One for each recorded process or imported file."""
        return self.reader.sources

    def summary(
        self,
        from_ns: int | None = None,
        to_ns: int | None = None,
        process: int | str | None = None,
        communication: str | Sequence[str] = (),
        frame_on: str | None = None,
        library: bool = False,
    ) -> "Summary":
        """Where the GPU's time went, and findings.

        `process` is an id or a name, and `communication` holds patterns for more communication kernels.
        Work or a scope that matches `frame_on` ends a step. `library` lists lines of libraries too.
        """
        from gpugauge.api.summary import summary_of

        selection = select(from_ns, to_ns, process, communication, frame_on, library)
        with mapper(self._cluster, self._jobs) as map:
            return summary_of(self.reader, selection, map)

    def table(self, name: str, columns: Sequence[str] | None = None) -> "pa.Table":
        """A whole table, such as "work" or "frames"."""
        if name == "sources":
            from gpugauge.query.sql import sources_table

            rows = sources_table(self.sources)
            return rows.select(_known_columns(name, rows.schema, columns))
        if name in SCHEMAS:
            columns = _known_columns(name, SCHEMAS[name], columns)
        return self.reader.table(name, columns, as_text=True)

    def sql(self, query: str) -> "pa.Table":
        """The result of DuckDB SQL over the tables and `sources`."""
        from gpugauge.query import sql

        return sql.query(self.reader, query)

    def save(self, path: PathLike, force: bool = False) -> Path:
        """Store it as a capture folder, which opens without importing again."""
        from gpugauge.importing.filling import copy_sources

        with staged_capture(target_of(path, force=force, inputs=opening.inputs_of(self.reader))) as output:
            copy_sources(self.reader, output.stage)
        return output.path

    def report(
        self,
        path: PathLike,
        *,
        from_ns: int | None = None,
        to_ns: int | None = None,
        communication: str | Sequence[str] = (),
        frame_on: str | None = None,
        source: bool = False,
        force: bool = False,
    ) -> Path:
        """Write one self-contained HTML page. It holds the text of source lines only with `source`."""
        target = outputs.file_target(path, opening.inputs_of(self.reader), force)
        selection = select(from_ns, to_ns, communication=communication, frame_on=frame_on)
        with mapper(self._cluster, self._jobs) as map:
            return outputs.write_report(self.reader, target, selection, map, source=source)

    def export(
        self,
        path: PathLike,
        *,
        from_ns: int | None = None,
        to_ns: int | None = None,
        table: str | None = None,
        force: bool = False,
    ) -> Path:
        """Write a timeline, a flame graph or CSV, by the name's ending. `table` is the one for CSV.

        The endings are .pftrace (Perfetto), .json (Chrome), .speedscope.json, .folded and .csv.
        """
        target = outputs.file_target(path, opening.inputs_of(self.reader), force)
        return outputs.export(self.reader, target, select(from_ns, to_ns), table)

    def __repr__(self) -> str:
        if self._reader is None:
            return f"<closed capture {self._name!r}>"
        from gpugauge.reports.terminal import render
        from gpugauge.reports.views.info import SOURCES_LISTED, info_document

        return render(info_document(self._reader.info()), most_rows=SOURCES_LISTED)

    def _repr_html_(self) -> str | None:
        return None if self._reader is None else outputs.capture_html(self._reader)

    def close(self) -> None:
        if self._reader is not None:
            opening.release(self._reader)
            self._reader = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
