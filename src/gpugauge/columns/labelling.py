"""Label columns that are worked out once for each distinct value."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import label_codes, labels_from
from gpugauge.columns.codes import Numbering, map_rows


def relabelled(column: pa.Array | pa.ChunkedArray, label: Callable[[Any], str | None]) -> pa.DictionaryArray:
    """`label(value)` for each value of a column. Null stays null."""
    codes, values = label_codes(column)
    return labels_from(codes, map(label, values))


def label_rows(label: Callable[..., str | None], *columns: pa.ChunkedArray) -> pa.DictionaryArray:
    """`label` of each row's values, with None for null. It is called once for each combination."""
    texts: Numbering[str | None] = Numbering()
    return labels_from(map_rows(lambda *values: texts.number(label(*values)), *columns), texts.keys)


def stream_names(streams: pa.Array | pa.ChunkedArray) -> pa.DictionaryArray:
    return relabelled(streams, "stream {}".format)


def named(rows: pa.Table, wanted: re.Pattern[str]) -> Bools:
    """Which rows have a name that matches in full."""
    codes, names = label_codes(rows["name"])
    return np.array([bool(wanted.fullmatch(name)) for name in names] + [False])[codes]
