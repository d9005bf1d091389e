"""A table that is only declared reaches the exports and the page."""

import json
import subprocess
import sys

from tests.reports.browser import visit

# Declarations are read when the modules are imported, so this needs a Python of its own.
PROGRAM = """
from pathlib import Path
import pyarrow as pa
from gpugauge.model import tables
from gpugauge.model.tables import LABEL, Batch, Table, Track

def declare(table, span, track, **columns):
    schema = pa.schema({"source": LABEL, **dict.fromkeys(span, pa.int64()), **columns})
    tables.TABLES[table] = Table(schema, span, track, tuple(dict.fromkeys(span)))
    tables.SCHEMAS[table] = schema
    tables.TIMED += (table,)

whole, real = pa.int64(), pa.float64()
declare("faults", ("from_ns", "until_ns"), Track("pid", "thread"),
        pid=whole, thread=whole, name=LABEL, bytes=whole, cost=real)
declare("fans", ("at_ns", "at_ns"), Track("device", "name"), device=pa.int32(), name=LABEL, value=real)
declare("resets", ("at_ns", "at_ns"), Track("device", "engine"), device=pa.int32(), engine=LABEL, cause=LABEL)

import gpugauge as gg
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import Source

rows = {
    "work": {"device": 0, "queue": "stream 7", "name": "gemm", "start_ns": 0, "end_ns": 10_000},
    "faults": {"from_ns": 1000, "until_ns": 9000, "pid": 1, "thread": 2,
               "name": "page", "bytes": 4096, "cost": 0.5},
    "fans": {"at_ns": 2000, "device": 0, "name": "fan_speed", "value": 1200.0},
    "resets": {"at_ns": 5000, "device": 0, "engine": "copy", "cause": "hang"},
}
with SourceWriter(Path("a.gauge"), Source()) as writer:
    for table, row in rows.items():
        writer.write(Batch(table, pa.Table.from_pylist([row])))
capture = gg.open("a.gauge")
capture.report("a.html")
capture.export("a.pftrace")
capture.export("a.json")
capture.export("a.csv", table="faults", from_ns=8000)
"""


def test_intervals_readings_and_events_need_no_other_edit(browser, tmp_path):
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
    events = {
        event.get("cat"): event for event in json.loads((tmp_path / "a.json").read_bytes())["traceEvents"]
    }
    assert (events["fault"]["name"], events["fault"]["dur"], events["fault"]["args"]) == (
        "page",
        8,
        {"bytes": 4096, "cost": 0.5},
    )
    assert (events["fan"]["ph"], events["fan"]["args"]) == ("C", {"value": 1200})
    assert (events["reset"]["ts"], events["reset"]["args"]) == (5, {"cause": "hang"})
    assert (tmp_path / "a.csv").read_text().splitlines()[1].endswith('"page",4096,0.5,,8000')
    seen = visit(browser, tmp_path / "a.html")
    assert seen.point_at("faults of thread 2", 0.5).startswith(
        "page Start 1.000 µs Duration 8 µs Bytes 4 KiB"
    )
    assert seen.point_at("fan speed", 0.5).startswith("fan speed: 1,200")
    assert seen.point_at("resets of engine copy", 0.5).endswith("Cause hang")
    seen.page.close()
