"""Finds the user's files, in folders and zips too, and unpacks them as they are read."""

import io
import os
import shutil
import stat
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any, BinaryIO

from isal import igzip_lib

from gpugauge.importers.protocol import HEAD_BYTES, TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.expansion import ALLOWANCE_BYTES, MAX_EXPANSION

_MAX_FILES = 200_000

_GZIP = b"\x1f\x8b"
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")

# A browser or an upload sometimes gzips a gzip.
_MAX_GZIP_LAYERS = 2

_PACKED_BLOCK_BYTES = 1 << 16
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE: tuple[Any, ...] = (zlib.error, igzip_lib.IsalError, zipfile.BadZipFile)


@dataclass(eq=False)
class FoundFile:
    """The `TraceFile` for a plain file or an entry of a zip. It holds nothing open, so it can be pickled."""

    path: Path  # absolute, since a worker may have another working folder
    name: str
    entry: zipfile.ZipInfo | None = None
    named: bool = False  # by the user, and not just found in a folder or a zip
    allowance_bytes: int = ALLOWANCE_BYTES
    cut_short: bool = field(default=False, init=False)  # known once it has been read to its end

    @property
    def place(self) -> PurePath:
        """Where it lies, with a zip taken as a folder."""
        return self.path if self.entry is None else self.path / _entry_path(self.entry)

    @property
    def head(self) -> bytes:
        # Not kept: the heads of thousands of ranks would add up.
        with self._unpacked(HEAD_BYTES) as stream:
            return stream.read(HEAD_BYTES)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with self._unpacked(1 << 20) as stream:
            yield stream

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        if self.entry is None and not _begins_with(self.path, _GZIP):
            yield self.path
            return
        with tempfile.TemporaryDirectory(prefix="gpugauge-") as folder:
            copy = Path(folder, "unpacked")
            self.copy_to(copy)
            yield copy

    def copy_to(self, path: Path) -> None:
        with self.open() as stream, path.open("wb") as out:
            shutil.copyfileobj(stream, out, 1 << 20)

    def neighbours(self) -> list[TraceFile]:
        if self.entry is None:
            folder = Path(self.name).parent
            paths = [path for path in sorted(self.path.parent.iterdir()) if not _hidden(path.name)]
            files = [FoundFile(path, str(folder / path.name)) for path in paths if path.is_file()]
        else:
            files = _files_in_zip(self.path, self.name.removesuffix(f"/{_entry_path(self.entry)}"))
        return [file for file in files if file.place.parent == self.place.parent and file.place != self.place]

    @contextmanager
    def _unpacked(self, buffer_bytes: int) -> Iterator[BinaryIO]:
        with self.path.open("rb") as raw:
            stream, layers = _unpack(raw, self.entry, self.name, self.allowance_bytes, buffer_bytes)
            try:
                yield stream
            finally:
                self.cut_short |= any(layer.cut_short for layer in layers)


def find_files(paths: Iterable[str | os.PathLike[str]]) -> list[FoundFile]:
    """Every file at or under these paths, each once. Hidden files in folders and zips are passed over."""
    found: dict[tuple[Path, int], FoundFile] = {}
    for path in map(Path, paths):
        for file in _under(path):
            identity = file.path.resolve(), file.entry.header_offset if file.entry else 0
            found.setdefault(identity, file).named |= file.named
            if len(found) > _MAX_FILES:
                raise InputError(f"{path} brings the files to over {_MAX_FILES:,}. Name just the traces.")
    return list(found.values())


def _under(path: Path) -> Iterator[FoundFile]:
    try:
        mode = path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} does not exist. Name a capture, a trace or a folder of traces.") from None
    if stat.S_ISREG(mode):
        yield from _file_or_entries(path, named=True)
    elif stat.S_ISDIR(mode):
        for file in _walk(path):
            yield from _file_or_entries(file, named=False)
    else:
        raise InputError(f"{path} is a pipe or a device, and a trace is read more than once. Save it first.")


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not _hidden(name))
        paths = (Path(parent, name) for name in sorted(names) if not _hidden(name))
        yield from (path for path in paths if path.is_file())


def _file_or_entries(path: Path, named: bool) -> list[FoundFile]:
    if _begins_with(path, _ZIP):
        return _files_in_zip(path.absolute(), str(path))
    return [FoundFile(path.absolute(), str(path), named=named)]


def _files_in_zip(path: Path, name: str) -> list[FoundFile]:
    entries = sorted(_zip_entries(path, name), key=_entry_path)
    for entry in entries:
        inside = PureWindowsPath(entry.filename)  # which knows both kinds of slash, and drives
        if inside.anchor or ".." in inside.parts:
            raise InputError(
                f"{name} has an entry that points outside its folder: {entry.filename}. "
                "Zip the traces again, from the folder that holds them."
            )
    # One allowance for the whole zip, or many small bombs would pass.
    allowance_bytes = ALLOWANCE_BYTES // max(1, len(entries))
    return [
        FoundFile(path, f"{name}/{_entry_path(entry)}", entry, allowance_bytes=allowance_bytes)
        for entry in entries
        if not any(map(_hidden, _entry_path(entry).parts))
    ]


def _entry_path(entry: zipfile.ZipInfo) -> PurePosixPath:
    # PowerShell's Compress-Archive writes backslashes.
    return PurePosixPath(entry.filename.replace("\\", "/"))


def _hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _begins_with(path: Path, magic: bytes | tuple[bytes, ...]) -> bool:
    with path.open("rb", buffering=0) as file:
        return file.read(4).startswith(magic)


class _Layer(io.RawIOBase):
    """Reads one gzip stream or zip entry, within a limit of size. If it was cut short, it just ends."""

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
    """Inflates with ISA-L, four times as fast as zlib. Its own GzipFile loses the bytes before a cut."""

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


def _unpack(
    raw: io.BufferedReader, entry: zipfile.ZipInfo | None, name: str, allowance_bytes: int, buffer_bytes: int
) -> tuple[BinaryIO, list[_Layer]]:
    """The unpacked bytes of a file, or of one entry in it, and the layers that they pass through."""
    start = entry.header_offset if entry else 0
    layers: list[_Layer] = []

    def through(inner: io.BufferedIOBase) -> Any:
        # Measured against what has been read so far, so a large bomb is refused as soon as a small one.
        layers.append(_Layer(inner, name, lambda: allowance_bytes + MAX_EXPANSION * (raw.tell() - start)))
        return io.BufferedReader(layers[-1], buffer_bytes)

    stream = through(_open_entry(raw, entry, name)) if entry else raw
    for _ in range(_MAX_GZIP_LAYERS):
        if stream.peek(2).startswith(_GZIP):
            stream = through(_Gunzip(stream))
    return stream, layers


def _zip_entries(path: Path, name: str) -> list[zipfile.ZipInfo]:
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
    if magic != _ZIP[0]:
        raise InputError(f"{name} is damaged: it is not where its zip says. Copy the zip again.")
    raw.seek(name_bytes + extra_bytes, io.SEEK_CUR)
    return zipfile.ZipExtFile(raw, "r", entry)
