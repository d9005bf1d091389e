"""Data as text that can lie in a page: compressed, and free of anything that HTML reads as markup."""

import base64
from collections.abc import Iterable, Mapping

import msgspec
import numpy as np
from isal import isal_zlib

from gpugauge.columns.arrays import Ints


def pack(data: bytes) -> str:
    # zlib's own takes ten times as long, and at best saves a tenth.
    return base64.b64encode(isal_zlib.compress(data, 2)).decode()


def pack_json(value: object) -> str:
    return pack(msgspec.json.encode(value))


def pack_columns(header: Mapping[str, object], columns: Iterable[tuple[str, Ints]]) -> str:
    """A line of JSON, then each column's lowest bytes, its second bytes and so on, which compress well.

    A number n is stored as 2n + 1, or as -2n if it is negative, which leaves 0 for UNKNOWN.
    """
    planes, shapes = [], {}
    for name, column in columns:
        stored = np.abs(column).astype("<u8")
        stored <<= np.uint64(1)  # UNKNOWN has only its top bit set
        stored |= column >= 0
        width = (int(stored.max(initial=0)).bit_length() + 7) // 8
        planes.append(stored.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes())
        shapes[name] = {"rows": len(column), "width": width}
    return pack(b"".join([msgspec.json.encode({**header, "columns": shapes}), b"\n", *planes]))
