"""Unpacks gzip and zip as a stream, within a limit on expansion."""

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from isal import igzip_lib

from gpugauge.model.errors import InputError
from gpugauge.model.expansion import MAX_EXPANSION

GZIP = b"\x1f\x8b"
ZIP = (b"PK\x03\x04", b"PK\x05\x06")

# A browser or an upload sometimes gzips a gzip.
MAX_GZIP_LAYERS = 2

_PACKED_BLOCK_BYTES = 1 << 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE: tuple[Any, ...] = (zlib.error, igzip_lib.IsalError, zipfile.BadZipFile)


class Layer(io.RawIOBase):
    """The bytes out of one gzip or zip entry. One that was cut short just ends."""

    def __init__(self, inner: io.BufferedIOBase, name: str, limit_bytes: Callable[[], int]) -> None:
        self.cut_short = False
        self._inner, self._name, self._limit_bytes = inner, name, limit_bytes
        self._given_bytes = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._given_bytes

    def readinto(self, buffer: Any) -> int:
        try:
            # `read` would drop what it had gathered on meeting the cut.
            data = b"" if self.cut_short else self._inner.read1(min(len(buffer), 1 << 20))
        except EOFError:
            self.cut_short, data = True, b""
        except _DAMAGE as error:
            # Unlike a cut, this gives no way to tell which of the bytes so far were right.
            raise InputError(
                f"{self._name} is damaged and cannot be unpacked: {error}. Copy it again."
            ) from None
        self._given_bytes += len(data)
        if self._given_bytes > self._limit_bytes():
            raise InputError(
                f"{self._name} unpacks to over {MAX_EXPANSION} times its size, which real traces do not. "
                "If you trust it, unpack it yourself and open the result."
            )
        buffer[: len(data)] = data
        return len(data)


class _Gunzip(io.BufferedIOBase):
    """ISA-L inflates four times as fast as zlib, but its own GzipFile drops what lies just before a cut."""

    def __init__(self, packed: io.BufferedReader) -> None:
        self._packed = packed
        self._member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)

    def read1(self, size: int = -1, /) -> bytes:
        while True:
            block = b""
            if self._member.eof:
                # Another member may follow, after padding.
                block = self._member.unused_data
                while not (block := block.lstrip(b"\0")):
                    if not (block := self._packed.read(_PACKED_BLOCK_BYTES)):
                        return b""
                self._member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
            elif self._member.needs_input:
                block = self._packed.read(_PACKED_BLOCK_BYTES)
            if data := self._member.decompress(block, size):
                return data
            if not (block or self._member.eof) and self._member.needs_input and not self._packed.peek(1):
                raise EOFError


def unpack(
    raw: io.BufferedReader, entry: zipfile.ZipInfo | None, name: str, allowance_bytes: int, buffer_bytes: int
) -> tuple[BinaryIO, list[Layer]]:
    """The unpacked bytes of a file, or of one entry in it, and the layers that they pass through."""
    start = entry.header_offset if entry else 0
    layers: list[Layer] = []

    def through(inner: io.BufferedIOBase) -> Any:
        # Measured against what has been read so far, so a large bomb is refused as soon as a small one.
        layers.append(Layer(inner, name, lambda: allowance_bytes + MAX_EXPANSION * (raw.tell() - start)))
        return io.BufferedReader(layers[-1], buffer_bytes)

    stream = through(_open_entry(raw, entry, name)) if entry else raw
    for _ in range(MAX_GZIP_LAYERS):
        if stream.peek(2).startswith(GZIP):
            stream = through(_Gunzip(stream))
    return stream, layers


def zip_entries(path: Path, name: str) -> list[zipfile.ZipInfo]:
    """The files in a zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [e for e in archive.infolist() if e.filename and not e.filename.endswith(("/", "\\"))]
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError) as error:
        raise InputError(f"{name} is a zip that was cut short or damaged ({error}). Copy it again.") from None
    size = path.stat().st_size
    if sum(e.compress_size for e in entries) > size or any(not 0 <= e.header_offset < size for e in entries):
        raise InputError(f"{name} is damaged or a zip bomb: its entries claim more bytes than it has.")
    return entries


def _open_entry(raw: io.BufferedReader, entry: zipfile.ZipInfo, name: str) -> io.BufferedIOBase:
    if entry.flag_bits & 1:
        raise InputError(f"{name} is encrypted. Unpack it with its password and open the result.")
    # zipfile puts no bound on what one read of the other methods expands to.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{name} is packed with zip method {entry.compress_type}, and gpugauge reads only deflate. "
            "Unpack it and open the result."
        )
    # ZipFile.open would parse the whole directory again for each of thousands of ranks.
    raw.seek(entry.header_offset)
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(
        raw.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size, b"\0")
    )
    if magic != ZIP[0]:
        raise InputError(f"{name} is damaged: it is not where its zip says. Copy the zip again.")
    raw.seek(name_bytes + extra_bytes, io.SEEK_CUR)
    return zipfile.ZipExtFile(raw, "r", entry)
