import json
from collections import Counter

import pytest

from tests.analysis.captures import MS, add_source, kernel
from tests.reports.captures import HOSTILE, figures, measurements, training


def folded(path):
    lines = (line.rpartition(" ") for line in path.read_text("utf-8").splitlines())
    return {stack: int(ns) for stack, _, ns in lines}


def test_folded_stacks_give_gpu_time_by_kernel_and_idle_time_by_cause(cli, tmp_path):
    assert cli("export", training(tmp_path / "a.gauge"), "-o", tmp_path / "a.folded").status == 0
    found = folded(tmp_path / "a.folded")
    assert found["main (train.py:2);step (train.py:8);gemm"] == 58 * MS
    assert found["main (train.py:2);step (train.py:9);item (torch/lib.py:70);relu"] == 18 * MS
    loading = "main (train.py:2);load (train.py:4);__next__ (torch/lib.py:70);[idle: "
    assert sum(ns for stack, ns in found.items() if stack.startswith(loading)) == pytest.approx(
        19 * 6 * MS, rel=0.01
    )


def test_speedscope_has_the_same_stacks_and_each_time_alone(cli, tmp_path):
    root = training(tmp_path / "a.gauge")
    for name in ("a.folded", "a.speedscope.json", "a.speedscope.json"):
        assert cli("export", root, "-o", tmp_path / name, "--force").status == 0
    document = json.loads((tmp_path / "a.speedscope.json").read_bytes())
    frames = document["shared"]["frames"]
    assert {"name": "step (train.py:8)", "file": "train.py", "line": 8} in frames
    both, gpu, idle = (
        Counter(
            {
                ";".join(frames[n]["name"] for n in path): ns
                for path, ns in zip(p["samples"], p["weights"], strict=True)
            }
        )
        for p in document["profiles"]
    )
    assert both == gpu + idle == folded(tmp_path / "a.folded")
    assert gpu.total() == document["profiles"][1]["endValue"] == 76 * MS


def test_without_stacks_there_are_only_kernels_whose_names_cannot_break_a_line(cli, tmp_path):
    root = add_source(tmp_path / "a.gauge", work=[kernel(0, 5, name="a;b\nc 7"), kernel(5, 7, name=HOSTILE)])
    assert cli("export", root, "-o", tmp_path / "a.folded", "--to", "5us").status == 0
    assert folded(tmp_path / "a.folded") == {"a,b\\nc 7": 5000}


def test_without_stacks_scopes_are_the_frames_and_nested_ranges_count_once(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("gpugauge.query.scan.CHUNK_ROWS", 2)
    ranges = [
        ("commands", "frame", 0, 100),
        ("submission", "submit", 0, 100),
        ("pass", "sky", 10, 30),
        ("pass", "sky", 40, 90),
        ("range", "sun", 50, 60),
    ]
    work = [kernel(start, end, kind=kind, name=name, queue="main") for kind, name, start, end in ranges]
    work += [kernel(0, 7, scope="step/forward"), kernel(7, 9, scope="step/forward"), kernel(9, 10)]
    assert cli("export", add_source(tmp_path / "a.gauge", work=work), "-o", tmp_path / "a.folded").status == 0
    assert folded(tmp_path / "a.folded") == {
        "submit;frame": 30_000,
        "submit;frame;sky": 60_000,
        "submit;frame;sky;sun": 10_000,
        "step;forward;gemm": 9000,
        "gemm": 1000,
    }


def test_measurements_make_no_flame_graph(cli, tmp_path):
    done = cli("export", measurements(tmp_path / "m.gauge", figures()), "-o", tmp_path / "a.folded")
    assert (done.status, "Export them to a .csv" in done.err) == (2, True)
