"""Reads a cubin, the ELF file that holds a module's kernels: their code and their line tables.

CUPTI can look lines up too, but it gives only the innermost one, which for `atomicAdd` lies in a header.
"""

import struct
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

INSTRUCTION_BYTES = 16

_SECTION = np.dtype([("name", "u4"), ("kind", "V20"), ("offset", "u8"), ("size", "u8"), ("links", "V24")])
_SYMBOL = np.dtype([("name", "u4"), ("info", "u2"), ("section", "u2"), ("value", "u8"), ("size", "u8")])
_RELOCATION = [("offset", "u8"), ("type", "u4"), ("symbol", "u4")]
_RELOCATIONS = {".rel": np.dtype(_RELOCATION), ".rela": np.dtype([*_RELOCATION, ("addend", "i8")])}
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F  # attributes in .nv.info
# DWARF's opcodes for line programs, and NVIDIA's extended one that names the row of the caller.
_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = range(5)
_CONST_ADD_PC, _FIXED_ADVANCE_PC = 8, 9
_END_SEQUENCE, _INLINED_CALL = 1, 0x90


class SourceLine(NamedTuple):
    path: str
    line: int
    caller: "SourceLine | None" = None  # where its function was inlined

    def innermost(self, wanted: Callable[[str], bool]) -> "SourceLine":
        """The first of itself and its callers whose path is wanted, or else itself. It has no caller."""
        at: SourceLine | None = self
        while at is not None and not wanted(at.path):
            at = at.caller
        return SourceLine(*(at or self)[:2])


class Cubin:
    def __init__(self, image: bytes) -> None:
        self.image = image
        table_at, count, names_at = struct.unpack_from("<Q12xHH", image, 40)
        self._sections = np.frombuffer(image, _SECTION, count, table_at)
        self._names = self._content(names_at)

    @property
    def architecture(self) -> int:
        """As in 90 for sm_90."""
        flags: int = struct.unpack_from("<I", self.image, 48)[0]
        return flags >> 8 & 0xFF if self.image[8] >= 8 else flags & 0xFF  # by the version of the ABI

    def section(self, name: str) -> bytes:
        """The content of an ELF section; empty if there is none."""
        return self._content(self._numbers[name]) if name in self._numbers else b""

    def code(self, kernel: str) -> NDArray[np.uint64]:
        """Two words for each instruction of the kernel with this mangled name."""
        return np.frombuffer(self.section(f".text.{kernel}"), "<u8").reshape(-1, 2)

    def registers(self, kernel: str) -> int:
        """How many each thread of the kernel uses; 0 if the cubin does not tell."""
        return self._attribute(kernel, _REGISTER_COUNT)

    def local_bytes(self, kernel: str) -> int:
        return self._attribute(kernel, _FRAME_SIZE)

    def lines(self, kernel: str, table: str = ".debug_line") -> list[SourceLine | None]:
        """The line of each instruction. The table ".nv_debug_line_sass" gives lines of the PTX instead."""
        found: list[SourceLine | None] = [None] * len(self.code(kernel))
        program = self.section(table)
        for at, address in self._sequences(kernel, table) if program else ():
            rows = [(offset // INSTRUCTION_BYTES, line) for offset, line in _rows(program, at, address)]
            for (first, line), (last, _) in pairwise(rows):
                found[first:last] = [line] * len(found[first:last])
        return found

    @cached_property
    def _numbers(self) -> dict[str, int]:
        names = self._names
        return {
            names[at : names.index(0, at)].decode(errors="replace"): number
            for number, at in enumerate(self._sections["name"].tolist())
        }

    @cached_property
    def _symbols(self) -> NDArray[np.void]:
        return np.frombuffer(self.section(".symtab"), _SYMBOL)

    def _attribute(self, kernel: str, attribute: int) -> int:
        """From .nv.info, where an entry is a form, the attribute, a size, a symbol and a value."""
        info = self.section(".nv.info")
        own = np.flatnonzero(self._symbols["section"] == self._numbers.get(f".text.{kernel}", -1)).tolist()
        places = (info.find(struct.pack("<BBHI", 4, attribute, 8, symbol)) for symbol in own)
        return max((struct.unpack_from("<I", info, at + 8)[0] for at in places if at >= 0), default=0)

    def _content(self, number: int) -> bytes:
        _, _, offset, size, _ = self._sections[number].tolist()
        return self.image[offset : offset + size]

    def _sequences(self, kernel: str, table: str) -> Iterator[tuple[int, int]]:
        """Where in the table each of the kernel's sequences begins, and at which address of its code.

        A sequence opens by setting its address, and the relocation of that address tells the kernel.
        """
        for prefix, dtype in _RELOCATIONS.items():
            relocations = np.frombuffer(self.section(prefix + table), dtype)
            targets = self._symbols[relocations["symbol"]]
            own = targets["section"] == self._numbers.get(f".text.{kernel}", -1)
            for (offset, _, _, *addend), value in zip(
                relocations[own].tolist(), targets["value"][own].tolist(), strict=True
            ):
                yield offset + 8, value + sum(addend)


class _Reader:
    def __init__(self, data: bytes, at: int) -> None:
        self.data, self.at = data, at

    def byte(self) -> int:
        self.at += 1
        return self.data[self.at - 1]

    def number(self, signed: bool = False) -> int:
        """A LEB128 number."""
        value = shift = 0
        while True:
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

    def text(self) -> str:
        start, self.at = self.at, self.data.index(0, self.at) + 1
        return self.data[start : self.at - 1].decode(errors="replace")


class _Header(NamedTuple):
    line_base: int
    line_range: int
    operand_counts: bytes  # of the standard opcodes, from 1
    paths: list[str]  # by the file's number, from 1


def _header(table: bytes, inside: int) -> _Header | None:
    """The header of the unit that holds this offset. None after DWARF 3; NVIDIA's compilers write 2."""
    at = 0
    while (end := at + 4 + struct.unpack_from("<I", table, at)[0]) <= inside:
        at = end
    version, line_base, line_range, opcode_base = struct.unpack_from("<H6xbBB", table, at + 4)
    if version > 3:
        return None
    reader = _Reader(table, at + 14 + opcode_base)
    folders, paths = ["", *iter(reader.text, "")], [""]
    for name in iter(reader.text, ""):
        folder, _time, _size = folders[reader.number()], reader.number(), reader.number()
        paths.append(name if name.startswith("/") or not folder else f"{folder}/{name}")
    return _Header(line_base, line_range, table[at + 15 : at + 14 + opcode_base], paths)


def _rows(table: bytes, at: int, address: int) -> list[tuple[int, SourceLine | None]]:
    """The address and line of each row of one sequence, and last the address at which it ends."""
    if (header := _header(table, at)) is None:
        return []
    reader, first_special = _Reader(table, at), len(header.operand_counts) + 1
    rows: list[tuple[int, SourceLine | None]] = []
    file, line, caller = 1, 1, None
    while True:
        opcode = reader.byte()
        if opcode >= first_special:
            step, line_step = divmod(opcode - first_special, header.line_range)
            address, line = address + step, line + header.line_base + line_step
        elif opcode == _EXTENDED:
            end = reader.number() + reader.at
            extended = reader.byte()
            if extended == _END_SEQUENCE:
                return [*rows, (address, None)]
            if extended == _INLINED_CALL:
                caller = rows[row - 1][1] if 0 < (row := reader.number()) <= len(rows) else None
            reader.at = end
        elif opcode == _ADVANCE_PC:
            address += reader.number()
        elif opcode == _ADVANCE_LINE:
            line += reader.number(signed=True)
        elif opcode == _SET_FILE:
            file = reader.number()
        elif opcode == _CONST_ADD_PC:
            address += (255 - first_special) // header.line_range
        elif opcode == _FIXED_ADVANCE_PC:
            address += reader.byte() | reader.byte() << 8
        else:
            for _ in range(header.operand_counts[opcode - 1]):
                reader.number()
        if opcode == _COPY or opcode >= first_special:
            path = header.paths[file] if file < len(header.paths) else ""
            rows.append((address, SourceLine(path, line, caller) if line > 0 else caller))
