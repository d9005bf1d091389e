"""Finds the user's files, in folders and zips too, and reads them unpacked."""

import os
import shutil
import stat
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import BinaryIO

from gpugauge.importers.plumbing import packing
from gpugauge.importers.protocol import HEAD_BYTES, TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.expansion import ALLOWANCE_BYTES

MAX_FILES = 200_000


@dataclass(eq=False)
class FoundFile:
    """A `TraceFile`. It holds nothing open, so it can be pickled to a worker."""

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
        if self.entry is None and not _begins_with(self.path, packing.GZIP):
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
            files = files_in_zip(self.path, self.name.removesuffix(f"/{_entry_path(self.entry)}"))
        return [file for file in files if file.place.parent == self.place.parent and file.place != self.place]

    @contextmanager
    def _unpacked(self, buffer_bytes: int) -> Iterator[BinaryIO]:
        with self.path.open("rb") as raw:
            stream, layers = packing.unpack(raw, self.entry, self.name, self.allowance_bytes, buffer_bytes)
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
            if len(found) > MAX_FILES:
                raise InputError(f"{path} brings the files to over {MAX_FILES:,}. Name just the traces.")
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
    if _begins_with(path, packing.ZIP):
        return files_in_zip(path.absolute(), str(path))
    return [FoundFile(path.absolute(), str(path), named=named)]


def files_in_zip(path: Path, name: str) -> list[FoundFile]:
    entries = sorted(packing.zip_entries(path, name), key=_entry_path)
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
