"""Places in a program's source, as a capture names them and as a terminal finds them again."""

import functools
import re
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from msgspec import Struct

# Everything up to the folder that installed packages or the standard library lie in.
_LIBRARY_ROOT = re.compile(r".*/(?:site|dist)-packages/|.*/lib(?:64)?/python3\.\d+t?/|.*/Lib/")
# Code that torch.compile generated or that Hugging Face downloaded. Their folders can hold the user's name.
_GENERATED = re.compile(r"torchinductor_|/\w{2}/c[a-z2-7]{51}\.py$|/transformers_modules/")
# No source file is larger, and a capture from elsewhere must not make us read a disk image.
_LARGEST_FILE_BYTES = 16 << 20


class Location(Struct, frozen=True):
    file: str
    line: int | None = None
    function: str | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


def stored_name(path: str, program_folder: str | None) -> tuple[str, bool]:
    """The name under which a capture stores a source file, and whether it is the user's own code.

    A library's file is named from its package, and the user's from the program's folder. Any other absolute
    path keeps only its last part, so that no home folder gets into a capture.
    """
    path = path.replace("\\", "/")
    if path.startswith("<"):
        return path, not path.startswith(("<frozen", "<built-in", "<eval_with_key"))
    if library := _LIBRARY_ROOT.match(path):
        return path[library.end() :], False
    if _GENERATED.search(path):
        return PurePosixPath(path).name, False
    folder = (program_folder or "").replace("\\", "/").rstrip("/")
    if folder and path.startswith(f"{folder}/"):
        return path[len(folder) + 1 :], True
    is_absolute = path.startswith(("/", "~", "../")) or path[1:3] == ":/"
    return (PurePosixPath(path).name if is_absolute else path), True


def checksum(path: Path) -> str | None:
    """What the `checksum` column holds for this file, or None if it cannot be read."""
    content = _content(path)
    return None if content is None else _checksum(content)


def line_text(location: Location, expected_checksum: str | None, folders: Iterable[Path]) -> str | None:
    """The text of a line, from the first of `folders` in which its file is unchanged."""
    if location.line is None or location.line < 1 or expected_checksum is None:
        return None
    for folder in folders:
        lines = _lines_if_unchanged(folder / location.file, expected_checksum)
        if location.line <= len(lines):
            return lines[location.line - 1].decode(errors="replace").strip()
    return None


@functools.lru_cache(maxsize=64)
def _lines_if_unchanged(path: Path, expected_checksum: str) -> list[bytes]:
    content = _content(path)
    return content.splitlines() if content is not None and _checksum(content) == expected_checksum else []


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= _LARGEST_FILE_BYTES else None
    except (OSError, ValueError):
        return None


def _checksum(content: bytes) -> str:
    return f"{len(content):x}-{zlib.crc32(content):08x}"
