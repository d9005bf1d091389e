"""Small files in the formats of other profilers, and ways to read them."""

import contextlib
import io
import json
import sqlite3
from dataclasses import dataclass
from pathlib import Path

from hypothesis import strategies as st

import gpugauge as gg
from gpugauge.importers.formats import FORMATS, importer
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, Batch, conform

SPANNED = ("work", "calls", "scopes", "frames", "stack_samples")


def opened(folder, data, name="trace"):
    path = folder / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return gg.open(path)


def rows(capture, table, columns):
    """The named columns as tuples, in order of start."""
    found = capture.table(table).sort_by([("start_ns", "ascending"), ("end_ns", "descending")])
    return [tuple(row.values()) for row in found.select(columns.split()).to_pylist()]


def contents(capture):
    tables = ("work", "calls", "scopes", "frames")
    return {table: capture.table(table).drop_columns("source").to_pylist() for table in tables}


def sqlite(script):
    """The bytes of the database that the statements make."""
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(f"PRAGMA page_size = 512; BEGIN; {script}; COMMIT")
        return database.serialize()


def event(cat, name, ts, dur, pid=10, tid=10, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def kernel(name, ts, dur, correlation, cat="kernel", **args):
    return event(cat, name, ts, dur, 0, 7, device=0, stream=7, correlation=correlation, **args)


def launch(ts, correlation, name="cudaLaunchKernel", **where):
    return event("cuda_runtime", name, ts, 2, correlation=correlation, **where)


def kineto(events, **header):
    return json.dumps({"schemaVersion": 1, **header, "traceEvents": events})


@dataclass
class InMemory:
    data: bytes
    path: Path | None = None
    name: str = "trace"

    @property
    def head(self):
        return self.data

    def open(self):
        return io.BytesIO(self.data)

    def on_disk(self):
        self.path.write_bytes(self.data)
        return contextlib.nullcontext(self.path)

    def neighbours(self):
        return []


_DEBRIS = [
    b'"',
    b"\\",
    b",",
    b"\n",
    b"{",
    b"]",
    b"-",
    b"null",
    b"e99",
    b"9" * 20,
    b"9" * 10,
    b".5",
    b"\xff",
    b"\0",
]


def damaged(clean, keep_length=False):
    """The bytes with a few places overwritten, and perhaps cut short."""
    place = st.integers(0, 999).map(lambda share: share * len(clean) // 1000)
    edit = st.tuples(place, st.integers(0, 4), st.sampled_from(_DEBRIS) | st.binary(max_size=3))

    def apply(edits, end):
        data = bytearray(clean)
        for at, length, new in edits:
            data[at : at + (len(new) if keep_length else length)] = new
        return bytes(data[:end])

    return st.builds(apply, st.lists(edit, max_size=3), st.none() | st.none() | place)


def gives_rows_or_an_input_error(format, data, path=None):
    if not FORMATS[format].recognises(data):
        return
    with contextlib.suppress(InputError):
        read = importer(format).read(InMemory(data, path), Source(complete=True))
        for table, found in (batch for batch in read if isinstance(batch, Batch) and batch.table in SPANNED):
            for row in conform(found, SCHEMAS[table]).select(["start_ns", "end_ns"]).to_pylist():
                # Only a frame's times can be unknown.
                known = [time for time in row.values() if table != "frames" or time is not None]
                assert [0, *known] == sorted([0, *known])
