"""Reads a trace-cmd file's numbers, strings, packed blocks and event formats, trusting none of its sizes."""

import io
import re
import zlib
from dataclasses import dataclass
from typing import BinaryIO, Literal

import pyarrow as pa

from gpugauge.importers.drm_events import TRACEPOINTS
from gpugauge.model.errors import InputError
from gpugauge.model.expansion import ALLOWANCE_BYTES, MAX_EXPANSION

# The largest real block is the table of event formats, at 3 MB. The kernel's symbols are never read.
_MAX_BLOCK_BYTES = 64 << 20
_MAX_STRING_BYTES = 4096

_NAME_AND_ID = re.compile(rb"name: (\S{1,200})\s+ID: (\d{1,5})\s")
_FIELD = re.compile(
    rb"field: ?([^;\n]{0,200}[ *])(\w{1,100})(\[\w{0,100}\])?;\s+offset:(\d{1,5});\s+size:(\d{1,8});"
)


class DamageError(InputError):
    """The file ends early, or a size in it cannot be right."""


class Cursor:
    def __init__(self, stream: BinaryIO, order: Literal["little", "big"] = "little") -> None:
        self.stream, self.order = stream, order
        at = stream.tell()
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(at)

    @property
    def at(self) -> int:
        return self.stream.tell()

    def seek(self, offset: int) -> None:
        if offset > self.size:
            raise DamageError(f"it ends at byte {self.size:,}, but refers to byte {offset:,}")
        self.stream.seek(offset)

    def take(self, count: int) -> bytes:
        if count > min(_MAX_BLOCK_BYTES, self.size - self.at):
            raise DamageError(f"it has {self.size:,} bytes, but a block at {self.at:,} claims {count:,}")
        return self.stream.read(count)

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), self.order)

    def block(self, size_bytes: int) -> bytes:
        """Bytes that follow their own length."""
        return self.take(self.number(size_bytes))

    def skip_block(self, size_bytes: int) -> None:
        self.seek(self.number(size_bytes) + self.at)

    def string(self) -> str:
        at = self.at
        text, end, _ = self.stream.read(_MAX_STRING_BYTES).partition(b"\0")
        if not end:
            raise DamageError(f"a name at byte {at:,} has no end")
        self.stream.seek(at + len(text) + 1)
        return text.decode(errors="replace")

    def expect(self, word: str) -> None:
        if self.string() != word:
            raise DamageError(f"{word!r} is missing before byte {self.at:,}")

    def over(self, data: bytes) -> "Cursor":
        return Cursor(io.BytesIO(data), self.order)


@dataclass
class Unpacker:
    """Unpacks the compressed blocks of version 7, within the same limit on expansion as gzip and zip."""

    method: str
    _room_bytes: int = ALLOWANCE_BYTES

    def __post_init__(self) -> None:
        if self.method not in ("none", "zstd", "zlib"):
            raise InputError(
                f"It is compressed with {self.method!r}, and gpugauge knows zstd and zlib. "
                "Unpack it with: trace-cmd convert --compression none -i IN.dat -o OUT.dat"
            )

    def block(self, cursor: Cursor) -> bytes:
        packed_bytes, size = cursor.number(4), cursor.number(4)
        packed = cursor.take(packed_bytes)
        if not 0 < size <= _MAX_BLOCK_BYTES:
            raise DamageError(f"a block before byte {cursor.at:,} claims to unpack to {size:,} bytes")
        self._room_bytes += MAX_EXPANSION * packed_bytes - size
        if self._room_bytes < 0:
            raise InputError(f"It unpacks to over {MAX_EXPANSION} times its size, which real traces do not.")
        try:
            if self.method == "zlib":
                data = zlib.decompressobj().decompress(packed, size)
            else:
                data = pa.decompress(packed, size, "zstd", asbytes=True)
        except (zlib.error, OSError, pa.ArrowException):
            data = b""
        if len(data) != size:
            raise DamageError(f"a block before byte {cursor.at:,} cannot be unpacked")
        return data


@dataclass(frozen=True)
class Field:
    offset: int
    size: int
    # "number"; "array" for text in place; "__data_loc" or "__rel_loc" for text that it points to
    form: str


@dataclass(frozen=True)
class EventFormat:
    name: str
    fields: dict[str, Field]  # only for the events that are decoded


def read_page_header(cursor: Cursor) -> int:
    """Reads the description of pages, and gives the size of their length field: the kernel's `long`."""
    cursor.expect("header_page")
    commit = _fields(cursor.block(8)).get("commit")
    cursor.expect("header_event")
    if b"type_len" not in cursor.block(8) or commit is None or commit.size not in (4, 8):
        raise DamageError("its description of the ring buffer is of no kind that Linux has used since 2009")
    return commit.size


def read_formats(cursor: Cursor) -> dict[int, EventFormat]:
    """One system's events, by their ids. These differ from one boot to the next."""
    formats = {}
    for _ in range(cursor.number(4)):
        text = cursor.block(8)
        if not (found := _NAME_AND_ID.match(text)):
            raise DamageError(f"the format of an event before byte {cursor.at:,} has no name")
        name = found[1].decode(errors="replace")
        formats[int(found[2])] = EventFormat(name, _fields(text) if name in TRACEPOINTS else {})
    return formats


def read_systems(cursor: Cursor) -> dict[int, EventFormat]:
    formats = {}
    for _ in range(cursor.number(4)):
        cursor.string()
        formats.update(read_formats(cursor))
    return formats


def _fields(text: bytes) -> dict[str, Field]:
    fields = {}
    for kind, name, array, offset, size in _FIELD.findall(text):
        pointing = [form for form in ("__data_loc", "__rel_loc") if kind.startswith(form.encode())]
        form = pointing[0] if pointing else "array" if array else "number"
        fields[name.decode()] = Field(int(offset), int(size), form)
    return fields
