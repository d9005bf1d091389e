"""What an importer is given, what it must offer, and helpers with which it describes its source."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from gpugauge.model.source import VENDORS, Clock, Device, Source
from gpugauge.model.tables import FOREVER, Batch

HEAD_BYTES = 1 << 16
# PCI's numbers for the makers of GPUs.
AMD, APPLE, NVIDIA = 0x1002, 0x106B, 0x10DE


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

    def copy_to(self, path: Path) -> None:
        """Write its unpacked bytes to a new file."""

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


def mark_incomplete(source: Source, warning: str) -> None:
    source.complete = False
    source.warnings.append(warning)


def count_lost(source: Source, records: int, warning: str) -> None:
    """Add records that had to be left out to the source's losses. The warning is given if there are any."""
    if records:
        source.lost = (source.lost or 0) + records
        source.warnings.append(warning)


def gpu(vendor_id: int | None, **facts: Any) -> Device:
    """A device with its vendor's name and number. `facts` are its other fields."""
    return Device(vendor=VENDORS.get(vendor_id or 0), vendor_id=vendor_id, **facts)


def wall_clock(origin_unix_ns: int | None, host: str | None) -> Clock | None:
    """A clock that counts from this moment, and that all traces of the host share. None if it is unknown."""
    if not (origin_unix_ns and 0 < origin_unix_ns < FOREVER):
        return None
    return Clock(domain=host and f"unix {host}", origin_ns=origin_unix_ns, origin_unix_ns=origin_unix_ns)
