import itertools
import random

import pytest

from gpugauge.api.diff import diff
from gpugauge.model.source import Device, Process, Source
from gpugauge.query import scan
from tests.analysis.captures import US, add_source, between, kernel
from tests.analysis.diff.runs import reasons

# Scope, kernel and microseconds. One kernel serves two shapes.
STEP = [
    ("net/a", "gemm", 400),
    ("net/a", "gemm", 40),
    ("net/b", "softmax", 100),
    (None, "add", 2),
    (None, "sgd", 60),
]
START_UP = [(None, "init", 50)] * 12


def with_times(**times):
    return [(scope, name, times.get(name, us)) for scope, name, us in STEP]


@pytest.fixture(params=["frames", "scopes", "kernels"])
def marks(request):
    """What the traces have to tell their length by."""
    return request.param


@pytest.fixture
def trace(tmp_path):
    numbers = itertools.count()

    def write(steps, step=STEP, marks="frames", gpu="H100", telemetry=(), part_rows=None):
        number, now, work, scopes, frames = next(numbers), 0.0, [], [], []
        noise = random.Random(number)
        for at, launches in enumerate([START_UP, *[step] * steps]):
            began = now
            for scope, name, us in launches:
                scope = None if marks == "kernels" else scope
                work.append(kernel(now, now := now + us * noise.gauss(1, 0.005), name=name, scope=scope))
            if at:
                scopes += [between(began, now, path=path) for path in ("net", "net/a", "net/b")]
                frames.append(between(began, now, stream="steps"))
        return add_source(
            tmp_path / f"{number}.gauge",
            Source(devices=[Device(name=gpu)]),
            part_rows,
            work=work,
            scopes=scopes * (marks != "kernels"),
            frames=frames * (marks == "frames"),
            telemetry=list(telemetry),
        )

    return write


def moved(found):
    return [(c.name, c.verdict) for c in found.changes if c.verdict not in ("same", "undecided")]


@pytest.mark.parametrize(("old_steps", "new_steps"), [(16, 50), (50, 16)])
def test_length_alone_changes_nothing(trace, marks, old_steps, new_steps):
    found = diff(trace(old_steps, marks=marks), trace(new_steps, marks=marks), fail_above=3)
    assert (found.length.by, found.length.ratio) == (marks, new_steps / old_steps)
    assert (moved(found), reasons(found)) == ([], [])
    assert all(change.ratio.value == pytest.approx(1, abs=0.01) for change in found.changes)


def test_a_slower_kernel_shows_in_a_shorter_trace(trace, marks):
    found = diff(trace(48, marks=marks), trace(16, with_times(softmax=150), marks), fail_above=5)
    softmax = next(change for change in found.changes if change.name == "softmax")
    assert softmax.ratio.low < 1.5 < softmax.ratio.high < 1.52
    assert softmax.effect_ns == pytest.approx(16 * 50 * US, rel=0.02)
    assert (softmax.old_calls, softmax.new_calls) == (48, 16)
    scopes = {"net", "net/b"} if marks != "kernels" else set()
    assert {name for name, _ in moved(found)} - {"steps"} == {"softmax", "all work", *scopes}
    assert "softmax" in [failure.label for failure in found.gate.failures]


def test_twice_the_calls_in_half_the_trace_is_slower(trace, marks):
    found = diff(trace(40, marks=marks), trace(20, [*STEP, (None, "sgd", 60)], marks))
    sgd = next(change for change in found.changes if change.name == "sgd")
    assert (sgd.old_calls, sgd.new_calls, sgd.verdict) == (40, 40, "slower")
    assert sgd.ratio.value == pytest.approx(2, rel=0.01)


def test_where_a_trace_is_cut_changes_nothing(tmp_path):
    def cut(rows):
        names = itertools.cycle(["forward"] * 10 + ["loss"] + ["backward"] * 10 + ["sgd"])
        return add_source(
            tmp_path / str(rows), work=[kernel(n, n + 1, name=next(names)) for n in range(rows)]
        )

    for old, new in itertools.permutations([cut(rows) for rows in (54, 66, 100)], 2):
        assert moved(diff(old, new)) == []


def test_a_kernel_of_many_shapes_still_gets_a_narrow_interval(trace):
    gemm = next(c for c in diff(trace(9), trace(11)).changes if c.name == "gemm")
    assert gemm.ratio.half_width < 0.02


def test_a_replaced_kernel_counts_in_the_whole(trace, marks):
    replaced = [*STEP[:-1], (None, "adam", 200)]
    found = diff(trace(16, marks=marks), trace(32, replaced, marks), fail_above=5)
    assert {("adam", "appeared"), ("sgd", "vanished"), ("all work", "slower")} <= set(moved(found))
    assert "all work" in [failure.label for failure in found.gate.failures]


def test_a_tiny_kernel_is_reported_but_fails_no_gate(trace):
    found = diff(trace(20), trace(20, with_times(add=3)), fail_above=5)
    assert (moved(found), reasons(found)) == ([("add", "slower")], [])


def test_chunks_and_parts_do_not_change_the_result(trace, monkeypatch):
    old, new = trace(20, part_rows=17), trace(30, with_times(sgd=70))
    whole = diff(old, new).to_dict()
    monkeypatch.setattr(scan, "CHUNK_ROWS", 8)
    assert diff(old, new).to_dict() == whole


def test_another_gpu_and_clock_are_said(trace):
    def clock(mhz):
        return [
            {"name": "clock_mhz", "value": mhz, "time_ns": 5},
            {"name": "power_w", "value": 9, "time_ns": 5},
        ]

    found = diff(trace(4, telemetry=clock(1980)), trace(4, gpu="A100", telemetry=clock(1410)), fail_above=5)
    assert [(d.what, d.new) for d in found.differences] == [("GPU", "A100"), ("clock", "1410 MHz")]
    assert reasons(found) == ["conditions"]


def test_two_programs_share_nothing_although_both_have_steps(trace, tmp_path):
    other = add_source(
        tmp_path / "other", work=[kernel(0, 1, name="blur")], frames=[between(0, 1, stream="steps")]
    )
    assert reasons(diff(trace(4), other, fail_above=5)) == ["nothing_shared"]


def test_lone_calls(tmp_path):
    old, new = (add_source(tmp_path / str(us), work=[kernel(0, us)]) for us in (100, 200))
    found = diff(old, new, fail_above=5)
    assert (moved(found), reasons(found)) == ([("all work", "slower"), ("gemm", "slower")], ["uncertain"])
    assert "+100.0% (no interval)" in str(found)


def test_frames_alone_and_one_process_of_them(tmp_path):
    def frames(name, game_us, game="game"):
        rows = [
            between(n * us, (n + 1) * us, pid=pid)
            for pid, us in ((1, game_us), (2, 16_000))
            for n in range(30)
        ]
        return add_source(
            tmp_path / name, Source(processes=[Process(1, game), Process(2, "dwm")]), frames=rows
        )

    old, new = frames("old", 10_000), frames("new", 12_000)
    assert [f.label for f in diff(old, new, fail_above=5).gate.failures] == ["frame time of game"]
    assert diff(old, new, fail_above=5, process="dwm").gate.passed
    renamed = frames("renamed", 12_000, "game-2")
    assert [f.label for f in diff(old, renamed, fail_above=5).gate.failures] == ["frame time of game-2"]


@pytest.mark.parametrize(
    "name",
    ["kineto/graph_replay_vllm_decode.json.gz", "ftrace/amdgpu_steamvr.dat.gz", "presentmon/case0_v1.csv"],
)
def test_a_real_trace_is_the_same_as_itself(shared, name):
    found = diff(shared / "traces" / name, shared / "traces" / name, fail_above=0)
    assert {change.verdict for change in found.changes} == {"same"}
    assert found.gate.passed


def test_two_real_ranks_differ_in_their_embeddings(shared):
    found = diff(*(shared / f"traces/kineto/nvidia_multirank/rank-{rank}.json.gz" for rank in (0, 1)))
    first = next(change for change in found.changes if change.kind == "kernel")
    assert (first.label[:24], first.verdict) == ("split_embedding_backward", "slower")


def test_the_frames_of_a_process_without_a_name_are_just_frame_time(tmp_path):
    frames = [between(at, at + 16_000, stream="window") for at in range(0, 320_000, 16_000)]
    root = add_source(tmp_path, frames=frames)
    assert [change.label for change in diff(root, root).changes] == ["frame time"]
