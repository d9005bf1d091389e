"""Label columns that are worked out once for each distinct value."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import label_codes, labels


def relabelled(column: pa.Array | pa.ChunkedArray, label: Callable[[Any], str | None]) -> pa.DictionaryArray:
    """`label(value)` for each value of a column. Null stays null."""
    codes, values = label_codes(column)
    distinct: dict[str, int] = {}
    new = [-1 if text is None else distinct.setdefault(text, len(distinct)) for text in map(label, values)]
    return labels(np.array([*new, -1])[codes], list(distinct))


def stream_names(streams: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
    return relabelled(streams, "stream {}".format)


def named(rows: pa.Table, wanted: re.Pattern[str]) -> Bools:
    """Which rows have a name that matches in full."""
    codes, names = label_codes(rows["name"])
    return np.array([bool(wanted.fullmatch(name)) for name in names] + [False])[codes]
