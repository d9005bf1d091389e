import pyarrow as pa

from gpugauge.model.tables import LABEL

_NUMBERS = dict.fromkeys(["thread", "start_ns", "end_ns", "entered_ns"], pa.int64())
_SCHEMA = pa.schema({"name": LABEL, **_NUMBERS, "suspended": pa.bool_()})


def ranges_of(rows):
    """From (name, thread, start, end, entered), where `entered` is None if the range ended in a pause."""
    listed = [dict(zip(_SCHEMA.names, (*row, row[4] is None), strict=True)) for row in rows]
    return pa.Table.from_pylist(listed, _SCHEMA)
