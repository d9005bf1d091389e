"""Encodes the rows of a batch all at once, with no Python object for each.

A record is a list of pieces. A piece is either bytes that every row has, or an array with bytes for each row.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import BinaryIO, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpugauge.parallel.local import map_ahead

Piece: TypeAlias = bytes | pa.FixedSizeBinaryArray | pa.LargeBinaryArray
Chunks = list[bytes | memoryview]
T = TypeVar("T")

# Arrow and numpy let go of the interpreter's lock, but reading cannot feed more threads than this.
_THREADS = 3


def of_cells(cells: NDArray[np.uint8], valid: pa.BooleanArray | None = None) -> pa.FixedSizeBinaryArray:
    """A piece from a matrix that has a row of bytes for each row."""
    buffers = [None if valid is None else valid.buffers()[1], pa.py_buffer(cells)]
    return pa.Array.from_buffers(pa.binary(cells.shape[1]), len(cells), buffers)


def size(piece: Piece) -> int | NDArray[np.int64]:
    if isinstance(piece, bytes):
        return len(piece)
    if _is_fixed(piece):
        return int(piece.type.byte_width)
    return np.asarray(pc.binary_length(piece).fill_null(0), np.int64)


def optional(pieces: list[Piece]) -> list[Piece]:
    """The pieces as a group that is left out of a row if any of them is null there."""
    columns = [piece for piece in pieces if not isinstance(piece, bytes)]
    if not (valid := [column.is_valid() for column in columns if column.null_count]):
        return pieces
    if all(pa.types.is_fixed_size_binary(column.type) for column in columns):
        return [_fused(pieces, functools.reduce(pc.and_, valid))]
    return [_joined(pieces, "emit_null")]


def concatenate(pieces: list[Piece]) -> bytes | memoryview:
    """The bytes of all rows, each made of its pieces in turn. A null piece adds nothing."""
    # Joining costs by the piece, and pieces of one width are put side by side far more cheaply.
    runs = [[_fused(list(run))] if fixed else list(run) for fixed, run in groupby(pieces, _is_fixed)]
    pieces = [piece for run in runs for piece in run]
    if isinstance(rows := pieces[0] if len(pieces) == 1 else _joined(pieces, "replace"), bytes):
        return rows
    return memoryview(rows.buffers()[-1] or b"")[: pc.sum(pc.binary_length(rows)).as_py() or 0]


def _is_fixed(piece: Piece) -> bool:
    return isinstance(piece, bytes) or (pa.types.is_fixed_size_binary(piece.type) and not piece.null_count)


def _fused(pieces: Sequence[Piece], valid: pa.BooleanArray | None = None) -> Piece:
    """Pieces of fixed width as one piece."""
    constant = b"".join(p if isinstance(p, bytes) else bytes(p.type.byte_width) for p in pieces)
    rows = next((len(piece) for piece in pieces if not isinstance(piece, bytes)), None)
    if rows is None:
        return constant
    cells = np.tile(np.frombuffer(constant, np.uint8), (rows, 1))
    at = 0
    for piece in pieces:
        width = len(piece) if isinstance(piece, bytes) else piece.type.byte_width
        if rows and not isinstance(piece, bytes):
            cells[:, at : at + width].view(f"V{width}")[:, 0] = np.frombuffer(
                piece.buffers()[1], f"V{width}", rows
            )
        at += width
    return of_cells(cells, valid)


def _joined(pieces: Sequence[Piece], null_handling: str) -> pa.LargeBinaryArray:
    binary = pa.large_binary()
    columns = [pa.scalar(p, binary) if isinstance(p, bytes) else p.cast(binary) for p in [*pieces, b""]]
    return pc.binary_join_element_wise(*columns, null_handling=null_handling)


def write_encoded(encode: Callable[[T], Chunks], batches: Iterable[T], out: BinaryIO) -> None:
    """Encodes a few batches at a time on threads while the next are read, and writes them in order."""
    for chunks in map_ahead(encode, batches, _THREADS):
        out.writelines(chunks)
