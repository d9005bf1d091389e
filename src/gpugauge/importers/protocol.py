"""What an importer is given and what it offers, and how it turns a file into text."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol

from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

HEAD_BYTES = 1 << 16


class TraceFile(Protocol):
    """One file of the user's, whether it lies plain, gzipped or in a zip."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def head(self) -> bytes:
        """Its first HEAD_BYTES, unpacked."""

    def open(self) -> AbstractContextManager[BinaryIO]:
        """Its unpacked bytes, to read forwards. A packed file that was cut short just ends early."""

    def on_disk(self) -> AbstractContextManager[Path]:
        """An unpacked file, for formats that seek: the original if it is plain, or else a temporary copy."""

    def neighbours(self) -> "list[TraceFile]":
        """The other files in its folder or zip."""


class Importer(Protocol):
    """The functions of a module in the table of importers."""

    def read(self, file: TraceFile, source: Source) -> Iterator[Batch | Source]:
        """Yield the file's rows in bounded memory, and fill in `source` by the time that they end.

        `source.complete` starts true. For a damaged file, yield what is whole, set it false and add to
        `source.warnings`. Raise InputError for what cannot be read at all.

        A file that holds several sources, such as merged ranks, yields each further `Source` before its rows.
        """
