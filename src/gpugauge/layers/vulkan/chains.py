"""Reads and changes the chains of structures that hang on pNext, without writing to the program's memory."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpugauge.backends.vulkan.native.structs import BaseInStructure

# More than the size of any structure that can stand in the chain of a device or a submission.
_LARGEST_STRUCTURE = 1024


def nodes(first: int | None) -> Iterator[Any]:
    """The heads of the structures in a chain, from the one at the address `first`."""
    while first:
        yield (node := BaseInStructure.from_address(first))
        first = node.pNext


def find(first: int | None, kind: Any) -> Any:
    """The structure of this kind in a chain, or None."""
    found = (node for node in nodes(first) if node.sType == kind.S_TYPE)
    return next((kind.from_address(ctypes.addressof(node)) for node in found), None)


def editable(owner: Any, kind: Any, kept: list[object]) -> Any:
    """Like `find`, but gives a copy, which takes the place of the original in the chain of `owner`.

    `owner` must be a copy itself. The structures before the one found are copied too, and put into `kept`.
    """
    if find(owner.pNext, kind) is None:
        return None
    while True:
        kept.append(copy := _copy(owner.pNext))
        owner.pNext = ctypes.addressof(copy)
        owner = BaseInStructure.from_buffer(copy)
        if owner.sType == kind.S_TYPE:
            return kind.from_buffer(copy)


def prepend(owner: Any, node: Any, kept: list[object]) -> None:
    node.pNext, owner.pNext = owner.pNext, ctypes.addressof(node)
    kept.append(node)


def _copy(address: int) -> ctypes.Array[ctypes.c_char]:
    """Copies a structure of unknown size, with whatever follows it."""
    on_this_page = min(_LARGEST_STRUCTURE, mmap.PAGESIZE - address % mmap.PAGESIZE)
    data = ctypes.string_at(address, on_this_page)
    if rest := _LARGEST_STRUCTURE - on_this_page:
        # The next page may not exist. The kernel then gives an error, where reading it here would crash.
        reader, writer = os.pipe()
        with suppress(OSError):
            data += os.read(
                reader, os.write(writer, (ctypes.c_char * rest).from_address(address + len(data)))
            )
        os.close(reader)
        os.close(writer)
    return ctypes.create_string_buffer(data, _LARGEST_STRUCTURE)
