"""Exports as Perfetto's own trace processor reads them. It is slow to start, so one capture holds all."""

import json
from collections import Counter

import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as proto

import gpugauge as gg
from gpugauge.importing.opening import open_reader
from gpugauge.model.source import Device, Process, Source
from gpugauge.query import scan
from gpugauge.reports.exports import events, perfetto
from tests.analysis.captures import add_source, between, kernel
from tests.reports.captures import HOSTILE, figures, many_kernels, measurements, training
from tests.reports.trace_processor import ask

FORMATS = pytest.mark.parametrize("suffix", [".pftrace", ".json"])
HOUR_US = 3_600_000_000
WORK = [
    kernel(0, 10, -5, name="first", correlation=1, grid=[8, 2, 1], context=2**64 - 1, preempted=True),
    kernel(5, 15, 1, name="crosses", correlation=2, bytes=0),
    kernel(6, 7, 2, name="inside", correlation=2),
    kernel(15, 15, 3, name="instant", correlation=77),
    kernel(15, 20, name=HOSTILE, queue=HOSTILE, scope=HOSTILE),
    kernel(HOUR_US + 0.001, HOUR_US + 0.008, name="late"),
    kernel(30, 31, name=None, kind=None, queue=None, device=None),
]
SCOPES = [
    between(2, 4, thread=9, path="step/inner"),
    between(0, 4, thread=9, path="step"),
    between(10, 20, thread=9, path="a"),
    between(15, 25, thread=9, path="b"),
]
CALLS = [
    between(-5, -3, thread=9, name="launch", correlation=1),
    between(-4, -3, thread=9, name="driver", correlation=1),
    between(1, 2, thread=9, name="graph launch", correlation=2),
]
READINGS = [(1000, "clock_mhz", 1980.5), (2000, "clock_mhz", float("nan")), (3000, "vsync", 1.0)]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports") / "awkward.gauge"
    add_source(
        root,
        Source(rank=0, devices=[Device(name="H100")], processes=[Process(1, "train")]),
        part_rows=2,
        work=[*WORK, kernel(0, 1, name="unfinished") | {"end_ns": None}],
        scopes=SCOPES,
        calls=CALLS,
        frames=[between(0, 16, stream="steps")],
        telemetry=[
            {"device": 0, "time_ns": at, "name": name, "value": value} for at, name, value in READINGS
        ],
    )
    # Another rank with the same pid and correlation must keep its own arrow.
    calls = [between(0, 1, thread=9, name="other launch", correlation=1)]
    return add_source(root, Source(rank=1), work=[kernel(2, 3, 0, name="other", correlation=1)], calls=calls)


@FORMATS
def test_perfetto_finds_every_slice_arrow_and_reading(awkward, tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(events, "_BATCH_ROWS", 3)
    slices, depths, arrows, readings, details = ask(
        gg.open(awkward).export(tmp_path / f"out{suffix}"),
        ("category, name, ts, dur", "slice"),
        ("name, depth", "slice where category = 'scope'"),
        ("a.name, b.name", "flow join slice a on slice_out = a.id join slice b on slice_in = b.id"),
        ("ts, value", "counter"),
        (
            "replace(replace(key, 'debug.', ''), 'args.', ''), display_value",
            "slice join args using (arg_set_id) where name = 'first'",
        ),
    )
    lift = 5000
    expected = [[w["kind"] or "work", w["name"] or "unnamed", w["start_ns"], w["end_ns"]] for w in WORK]
    expected += [["scope", s["path"].split("/")[-1], s["start_ns"], s["end_ns"]] for s in SCOPES]
    expected += [["call", c["name"], c["start_ns"], c["end_ns"]] for c in CALLS]
    expected += [
        ["frame", "frame", 0, 16_000],
        ["launch", "launch", 3000, 3000],
        ["telemetry", "vsync", 3000, 3000],
    ]
    expected += [["call", "other launch", 0, 1000], ["kernel", "other", 2000, 3000]]
    assert sorted(slices) == sorted([*what, start + lift, end - start] for *what, start, end in expected)
    assert dict(depths) == {"step": 0, "inner": 1, "a": 0, "b": 0}
    launched = {"first": "launch", "crosses": "graph launch", "instant": "launch", "other": "other launch"}
    assert {to: origin for origin, to in arrows if to != "inside"} == launched
    assert len(arrows) == 5
    assert readings == [[1000 + lift, 1980.5]]
    assert dict(details).items() >= {"grid": "8x2x1", "preempted": "true", "submit_ns": "0"}.items()


@FORMATS
def test_a_real_trace_counts_and_times_exactly(shared, tmp_path, suffix):
    reader = open_reader(shared / "traces/kineto/nvidia_multirank")
    expected = Counter()
    for row in reader.table("work", ["kind", "start_ns", "end_ns"]).to_pylist():
        expected.update({(row["kind"], "count"): 1, (row["kind"], "ns"): row["end_ns"] - row["start_ns"]})
    totals, [[arrows]] = ask(
        gg.Capture(reader).export(tmp_path / f"out{suffix}"),
        ("category, n, ns", "(select category, count(*) n, sum(dur) ns from slice group by category)"),
        ("count(*)", "flow"),
    )
    for kind, count, ns in totals:
        if kind not in ("call", "scope", "frame"):
            assert (expected.pop((kind, "count")), expected.pop((kind, "ns"))) == (count, ns)
    assert not expected
    assert arrows == len(reader.table("work", ["id"]))


@FORMATS
def test_stacks_are_given_as_lines_of_the_user_s_code(tmp_path, suffix):
    slices, lines = ask(
        gg.open(training(tmp_path / "in.gauge")).export(tmp_path / f"out{suffix}"),
        ("name", "slice where category = 'stack_sample'"),
        (
            "name, display_value",
            "slice join args using (arg_set_id) where key like '%.line' and category = 'kernel'",
        ),
    )
    assert sorted(slices) == sorted(
        [["load (train.py:4)"], ["step (train.py:8)"], ["step (train.py:9)"]] * 20
    )
    assert sorted(lines) == sorted([["gemm", "step (train.py:8)"], ["relu", "step (train.py:9)"]] * 20)


@FORMATS
def test_counters_and_memory_are_curves_and_no_rows_when_opened_again(tmp_path, suffix):
    root = add_source(
        tmp_path / "in.gauge",
        work=[kernel(0, 9)],
        device_counters=[between(0, 9, device=0, sm_active=0.5)],
        allocations=[between(-2, 5, device=0, allocator="pytorch", kind="used", bytes=64)],
    )
    path = gg.open(root).export(tmp_path / f"out{suffix}")
    [readings] = ask(path, ("ts, value", "counter"))
    assert sorted(readings) == [[0, 64], [2000, 0.5], [7000, 0]]
    if suffix == ".json":
        again = open_reader(path)
        assert [len(again.table(name)) for name in ("telemetry", "device_counters", "allocations")] == [
            0,
            1,
            1,
        ]


def test_many_processes_each_get_their_track(tmp_path):
    """With a slot for each pair of process and thread, this would take 20 GB."""
    work = [kernel(n, n + 1, n, pid=n, thread=n) for n in range(50_000)]
    path = gg.open(add_source(tmp_path / "in.gauge", work=work)).export(tmp_path / "out.json")
    assert path.read_bytes().count(b'"launches of thread ') == 50_000


def kernels_of(path):
    return [event for event in json.loads(path.read_bytes())["traceEvents"] if event.get("cat") == "kernel"]


@pytest.mark.parametrize("most_held", [100, 10**6])
def test_shuffled_parts_lose_nothing_and_never_overlap_on_a_lane(tmp_path, monkeypatch, most_held):
    monkeypatch.setattr("gpugauge.query.scan.CHUNK_ROWS", 500)
    monkeypatch.setattr(scan, "_MOST_HELD_ROWS", most_held)
    monkeypatch.setattr(events, "_BATCH_ROWS", 300)
    total_ns = many_kernels(tmp_path / "in.gauge", 3000, shuffled=True, part_rows=500)
    found = kernels_of(gg.open(tmp_path / "in.gauge").export(tmp_path / "out.json"))
    assert (len(found), sum(round(1000 * event["dur"]) for event in found)) == (3000, total_ns)
    free_at = {}
    for event in found:
        assert round(1000 * event["ts"]) >= free_at.get(event["tid"], 0)
        free_at[event["tid"]] = round(1000 * (event["ts"] + event["dur"]))
    assert len(free_at) == 2 or most_held == 100


def test_a_window_keeps_whole_what_reaches_into_it(awkward, cli, tmp_path):
    assert cli("export", awkward, "-o", tmp_path / "out.json", "--from", "10us", "--to", "15us").status == 0
    assert [(event["name"], event["dur"]) for event in kernels_of(tmp_path / "out.json")] == [("crosses", 10)]


def test_protobuf_s_own_parser_reads_the_tracks(awkward, tmp_path):
    trace = proto.Trace.FromString(gg.open(awkward).export(tmp_path / "out.pftrace").read_bytes())
    tracks = {
        p.track_descriptor.uuid: p.track_descriptor for p in trace.packet if p.HasField("track_descriptor")
    }
    names = Counter((tracks[t.parent_uuid].name, t.name) for t in tracks.values() if t.parent_uuid)
    assert names["GPU 0 of rank 0: H100", "stream 7"] == 3
    assert names["GPU 0 of rank 1", "stream 7"] == names["train (1) of rank 0", "steps"] == 1
    assert 2**64 - 1 in [a.uint_value for p in trace.packet for a in p.track_event.debug_annotations]


@pytest.mark.parametrize(
    "name", ["TracePacket", "TrackEvent", "TrackDescriptor", "DebugAnnotation", "InternedData"]
)
def test_field_numbers_are_perfetto_s(name):
    theirs = getattr(proto, name).DESCRIPTOR.fields_by_name
    assert all(theirs[field.name.lower()].number == field for field in getattr(perfetto, name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "out.txt"], "End it in .pftrace"),
        (["-o", "out.json", "--table", "work"], "only for .csv"),
        (["-o", "out.csv", "--table", "wrok"], "Its tables are: work"),
        (["-o", "out.csv", "--table", "samples"], "no rows in the table samples"),
        (["-o", "out.json", "--from", "2000min"], "in that window"),
        (["-o", "out.csv", "--from", "2000min"], "in that window"),
    ],
)
def test_bad_requests_are_refused_and_leave_no_file(awkward, cli, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    done = cli("export", awkward, *options)
    assert (done.status, message in done.err, list(tmp_path.iterdir())) == (2, True, [])


def test_measurements_have_no_timeline(cli, tmp_path):
    done = cli("export", measurements(tmp_path / "m.gauge", figures()), "-o", tmp_path / "out.pftrace")
    assert (done.status, "Export them to a .csv" in done.err) == (2, True)


def test_only_force_overwrites_and_never_the_input(awkward, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [cli("export", awkward).status for _ in range(2)] == [0, 0]
    assert {path.name for path in tmp_path.iterdir()} == {"awkward.pftrace", "awkward-2.pftrace"}
    (mine := tmp_path / "mine.json").write_text("mine")
    assert cli("export", awkward, "-o", mine).status == 2
    assert "would replace the input" in cli("export", mine, "-o", mine, "--force").err
    assert "would replace the input" in cli("export", awkward, "-o", awkward / "header.json", "--force").err
    assert mine.read_text() == "mine"
    assert cli("export", awkward, "-o", mine, "--force").status == 0
    assert len(kernels_of(mine)) == 7
