"""Copies of a stored capture, with something changed."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from gpugauge.model.tables import SCHEMAS, conform, plain

STORED = Path(__file__).with_name("versions") / "1.gauge"
WITH_STACKS = STORED.with_name("1-with-stacks.gauge")
RECORDING = "0000000000000001"


def copy(folder, stored=STORED):
    return shutil.copytree(stored, folder / "odd.gauge")


def part_of(root, table):
    return min((root / table).iterdir())


def set_column(root, table, name, values):
    """`values` is an array, or one value for every row."""
    rows = pq.read_table(part_of(root, table))
    rows = conform(rows, plain(SCHEMAS[table])) if name not in rows.column_names else rows
    if not isinstance(values, pa.Array):
        values = pa.array([values] * len(rows), rows.schema.field(name).type)
    pq.write_table(rows.set_column(rows.column_names.index(name), name, values), part_of(root, table))


def set_fields(root, source=RECORDING, **fields):
    path = root / "sources" / f"{source}.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))
