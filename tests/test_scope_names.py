"""A scope named "fwd/bwd" is one scope everywhere, also beside a scope "bwd" inside a scope "fwd"."""

import json

import pytest

import gpugauge as gg


def trace(path, slashed_us, nested):
    events = []

    def add(category, name, start, length, **args):
        events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "ts": start,
                "dur": length,
                "pid": 1,
                "tid": 1,
                "args": args,
            }
        )

    for step in range(12):
        at = 1000 * step
        add("user_annotation", f"ProfilerStep#{step}", at, 990)
        for number, (names, work_us) in enumerate(
            [(["fwd/bwd"], slashed_us), (["fwd", "bwd"], 7)][: 1 + nested]
        ):
            start, correlation = at + 500 * number + 10, 2 * step + number
            for depth, name in enumerate(names):
                add("user_annotation", name, start + depth, 100 - 2 * depth)
            add("cuda_runtime", "cudaLaunchKernel", start + 10, 5, correlation=correlation)
            add("kernel", f"k{number}", start + 20, work_us, correlation=correlation, device=0, stream=7)
    path.write_text(json.dumps({"traceEvents": events}))
    return path


@pytest.mark.parametrize("nested", [False, True])
def test_a_summary_and_a_diff_keep_it_apart(tmp_path, nested):
    old, new = trace(tmp_path / "old.json", 100, nested), trace(tmp_path / "new.json", 200, nested)
    saved = gg.open(gg.open(old).save(tmp_path / "old.gauge"))
    found = sorted((scope.path, scope.busy_ns // 12_000) for scope in saved.summary().scopes)
    assert found == [("fwd", 7), ("fwd/bwd", 7)] * nested + [("fwd/bwd", 100)]
    changes = sorted(
        (c.label, round(c.ratio.value)) for c in gg.diff(saved, new).changes if c.kind == "scope"
    )
    assert changes == [("fwd", 1), ("fwd/bwd", 1)] * nested + [("fwd/bwd", 2)]


def test_exports_give_it_its_whole_name(tmp_path):
    capture = gg.open(trace(tmp_path / "trace.json", 100, nested=False))
    events = json.loads(capture.export(tmp_path / "out.json").read_bytes())["traceEvents"]
    assert {event["name"] for event in events if event.get("cat") == "scope"} == {"fwd/bwd"}
