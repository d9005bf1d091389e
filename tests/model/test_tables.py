import base64
import csv
import json
import re
import zlib

# Declares two tables, as an edit to tables.py would, before anything else has been imported.
PROGRAM = """
import json, pathlib, sys
import pyarrow as pa
from gpugauge.model import tables as t

number, text = pa.int64(), t.LABEL
columns = {"pid": number, "stage": text, "name": text, "began_ns": number, "ended_ns": number}
t.TABLES["compiles"] = t._table(("began_ns", "ended_ns"), t.Track("pid", "stage"), **columns)
columns = {"device": pa.int32(), "name": text, "at_ns": number, "value": pa.float64()}
t.TABLES["fans"] = t._table(("at_ns", "at_ns"), t.Track("device", "name"), **columns)
t.SCHEMAS.update({name: table.schema for name, table in t.TABLES.items()})
t.TIMED += ("compiles", "fans")

import gpugauge as gg
from gpugauge.model.source import Clock, Source
from gpugauge.recording.writer import LiveWriter

folder = pathlib.Path(sys.argv[1])
sink = LiveWriter(folder / "a.gauge", Source(kind="recording", pid=7, clock=Clock(origin_ns=1000)))
sink.write(t.Batch("work", pa.table({"name": ["gemm"], "start_ns": [1000], "end_ns": [9000]})))
compiles = {"stage": ["lowering"] * 2, "name": ["early graph", "late graph"]}
sink.write(t.Batch("compiles", pa.table(compiles | {"began_ns": [2000, 7000], "ended_ns": [3000, 8000]})))
fans = {"device": [0, 0], "name": ["rpm"] * 2, "at_ns": [2000, 7000], "value": [1.0, 2.0]}
sink.write(t.Batch("fans", pa.table(fans)))
sink.close(9000, complete=True)

capture = gg.open(gg.open(folder / "a.gauge").save(folder / "b.gauge"))
print(json.dumps(capture.sql("select name, began_ns, pid from compiles").to_pylist()))
capture.export(folder / "a.csv", table="compiles", from_ns=5000)
capture.export(folder / "a.json", from_ns=5000)
capture.export(folder / "a.pftrace", from_ns=5000)
capture.report(folder / "a.html", from_ns=5000)
"""


def test_a_new_table_reaches_windows_sql_exports_and_the_timeline(python, tmp_path):
    done = python("-c", PROGRAM, tmp_path)
    assert done.status == 0, done.err
    assert json.loads(done.out) == [
        {"name": "early graph", "began_ns": 1000, "pid": 7},
        {"name": "late graph", "began_ns": 6000, "pid": 7},
    ]
    with (tmp_path / "a.csv").open(encoding="utf-8") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["late graph"]
    events = json.loads((tmp_path / "a.json").read_bytes())["traceEvents"]
    assert [(event["name"], event["ts"]) for event in events if "graph" in event["name"]] == [
        ("late graph", 6)
    ]
    assert [event["ts"] for event in events if event["ph"] == "C"] == [6]
    assert b"late graph" in (tmp_path / "a.pftrace").read_bytes()
    packed = re.findall(rb"\b(e[A-Za-z0-9+/]{40,}=*)[\"<]", (tmp_path / "a.html").read_bytes())
    data = b"".join(zlib.decompress(base64.b64decode(text)) for text in packed)
    assert b"lowering" in data and b"late graph" in data and b"early graph" not in data
