"""gpugauge's own Chrome export opens again, from the events that a user can see and edit."""

import json

import pytest

import gpugauge as gg
from gpugauge.model.source import Clock, Source
from tests.analysis.captures import add_source, kernel
from tests.importers.profiler_files import kineto, opened
from tests.importers.test_kineto_stacks import EVENTS as WITH_STACKS


@pytest.fixture
def capture(tmp_path):
    return opened(tmp_path, kineto(WITH_STACKS))


def rows(capture, table):
    return sorted(capture.table(table).to_pylist(), key=repr)


def test_it_gives_the_same_rows_and_counts_once(tmp_path, capture):
    export = capture.export(tmp_path / "export.json")
    resaved = json.dumps(json.loads(export.read_text()), indent=1, sort_keys=True)
    backwards = json.dumps(json.loads(resaved, object_pairs_hook=lambda pairs: dict(reversed(pairs))))
    forms = {"resaved.json": resaved, "backwards.json": backwards}
    for again in (gg.open(export), *(opened(tmp_path, text, name) for name, text in forms.items())):
        assert again.summary().to_dict()["devices"] == capture.summary().to_dict()["devices"]
        for table in ("work", "calls", "stacks", "stack_samples"):
            assert rows(again, table) == rows(capture, table)
    assert capture.export(export, force=True) == export
    saved = capture.save(tmp_path / "a.gauge")
    assert len(gg.open(export, tmp_path / "resaved.json", saved).table("work")) == 5


@pytest.mark.parametrize(
    "trace",
    ["traces/kineto/nvidia_multirank", "traces/presentmon/case0_v1.csv", "field/real/xctrace_desktop"],
)
def test_real_traces_keep_their_rows(tmp_path, shared, trace):
    capture = gg.open(shared / trace)
    export = capture.export(tmp_path / "export.json")
    for table in ("work", "frames", "scopes", "telemetry"):
        assert rows(gg.open(export), table) == rows(capture, table)
    assert len(gg.open(export, shared / trace).sources) == len(capture.sources)


def test_a_window_carries_no_other_rows(tmp_path, capture):
    window = {"from_ns": 3_020_000, "to_ns": 3_040_000}
    again = gg.open(capture.export(tmp_path / "export.json", **window))
    assert (len(again.table("work")), len(again.table("calls"))) == (2, 0)
    (device,), (expected,) = again.summary().devices, capture.summary(**window).devices
    assert (device.busy_ns, device.span_ns) == (expected.busy_ns, expected.span_ns)


def test_what_is_scrubbed_or_trimmed_is_gone_and_no_host_is_named(tmp_path):
    for host in ("gpu-lab-1", "gpu-lab-2"):
        source = Source(host=host, clock=Clock(domain=f"unix {host}"))
        add_source(tmp_path / "a.gauge", source, work=[kernel(0, 5, name="secret"), kernel(5, 9, name="cut")])
    text = gg.open(tmp_path / "a.gauge").export(tmp_path / "export.json").read_text()
    edited = json.loads(text.replace("secret", "x"))
    edited["traceEvents"] = [event for event in edited["traceEvents"] if event["name"] != "cut"]
    again = opened(tmp_path, json.dumps(edited), "edited.json")
    assert again.table("work")["name"].to_pylist() == ["x", "x"]
    assert ("gpu-lab" in text, {source.host for source in again.sources}) == (False, {"host 1", "host 2"})


def test_a_cut_export_is_incomplete(tmp_path, capture):
    text = capture.export(tmp_path / "export.json").read_text()
    cut = opened(tmp_path, text[: text.index('"gpugaugeRows"') - 50], "cut.json")
    assert (cut.sources[0].complete, len(cut.table("work"))) == (False, 4)
    assert "cut short" in " ".join(cut.summary().warnings)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"gpugauge":', '{"gpugauge":1,"other":', "lacks its sources"),
        ('"row":{"source":0', '"row":{"source":7', "lacks its sources"),
        ('"row":{"source":0', '"row":{"source":[]', "holds a value"),
        ('"row":{"source":0', '"row":{"correlation":"a"', "holds a value"),
        ('"dur":', '"dur":1e300,"was":', "holds a value"),
    ],
)
def test_a_spoilt_export_is_refused(tmp_path, capture, old, new, message):
    text = capture.export(tmp_path / "export.json").read_text()
    with pytest.raises(gg.InputError, match=message):
        opened(tmp_path, text.replace(old, new), "spoilt.json")
