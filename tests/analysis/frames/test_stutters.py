from itertools import accumulate, pairwise

import pytest

from gpugauge.model.source import Process, Source
from tests.analysis.captures import MS, US, add_source, between, kernel, summary

HITCH = 40
PROCESSES = [Process(1, "game.exe"), Process(2, "miner.exe"), Process(3, "dwm.exe")]


def frames_of(times_ms, **columns):
    edges = accumulate(times_ms, initial=0)
    return [between(a * 1_000, b * 1_000, **{"stream": "swap"} | columns) for a, b in pairwise(edges)]


def game(hitch_ms, usual, **in_hitch):
    """100 frames of 16 ms with one long one. `usual` and `in_hitch` give columns in ms."""
    frames = frames_of([16] * HITCH + [hitch_ms] + [16] * (99 - HITCH), sync_interval=1)
    for number, frame in enumerate(frames):
        figures = usual | in_hitch if number == HITCH else usual
        frame |= {f"{name}_ns": ms * MS for name, ms in figures.items()}
    return frames


def summary_of(root, **tables):
    return summary(add_source(root, Source(processes=PROCESSES), **tables))


def test_frame_times_and_the_one_percent_low(tmp_path):
    frames = [*frames_of([10] * 198 + [40, 60], dropped=False), {"pid": 1, "stream": "swap", "end_ns": 0}]
    found = summary_of(tmp_path, frames=frames)
    (stream,) = found.frames
    assert (stream.count, stream.time.count, stream.time.median_ns, stream.dropped) == (201, 200, 10 * MS, 0)
    assert (stream.fps, stream.low_1_percent_fps) == (pytest.approx(200 / 2.08), 20)
    assert (found.work_count, found.processes[0].frames, found.processes[0].busy_ns) == (0, 201, None)


@pytest.mark.parametrize(
    ("hitch_ms", "figures", "cause"),
    [
        (64, {"cpu_busy": 60}, "cpu"),
        (64, {"gpu_busy": 60, "cpu_wait": 56}, "gpu"),
        (32, {"gpu_busy": 17, "cpu_wait": 24}, "gpu"),  # just over the budget, so it missed a refresh
        (32, {"cpu_busy": 17, "cpu_wait": 15}, "cpu"),
        (32, {"cpu_wait": 24}, "vsync"),
    ],
)
def test_what_held_a_frame_up(tmp_path, hitch_ms, figures, cause):
    usual = {"cpu_busy": 8, "cpu_wait": 8, "gpu_busy": 14}
    found = summary_of(tmp_path, frames=game(hitch_ms, usual, **figures))
    assert [(s.frame, s.cause, s.typical_ns) for s in found.frames[0].stutters] == [(HITCH, cause, 16 * MS)]
    assert [(f.kind, f.at_stake_ns) for f in found.findings] == [("stutter", (hitch_ms - 16) * MS)]


def test_times_alone_give_no_cause(tmp_path):
    assert summary_of(tmp_path, frames=game(64, {})).frames[0].stutters[0].cause == "unknown"


@pytest.mark.parametrize(("contender_device", "cause", "others"), [(0, "gpu", ["miner.exe"]), (1, "cpu", [])])
def test_who_else_had_the_gpu(tmp_path, contender_device, cause, others):
    frames = game(64, {})
    starts = [frame["start_ns"] // US for frame in frames]
    work = [kernel(at, at + 5_000, kind="packet", frame=n) for n, at in enumerate(starts)]
    work.append(
        kernel(starts[HITCH] + 5_000, starts[HITCH] + 55_000, kind="packet", pid=2, device=contender_device)
    )
    found = summary_of(tmp_path, frames=frames, work=work)
    (stutter,) = found.frames[0].stutters
    assert (stutter.cause, [contender.name for contender in stutter.others]) == (cause, others)
    assert ("miner.exe (2) for 50.00 ms" in found.findings[0].evidence) == bool(others)
    assert summary(tmp_path, process="game").frames == found.frames


def test_a_trace_of_frames_alone_shows_contenders_too(tmp_path):
    contender = between(HITCH * 16_000, HITCH * 16_000 + 60_000, pid=2, gpu_busy_ns=50 * MS)
    (stutter,) = summary_of(tmp_path, frames=[*game(64, {"gpu_busy": 5}), contender]).frames[0].stutters
    assert (stutter.cause, [(r.name, r.busy_ns) for r in stutter.others]) == ("gpu", [("miner.exe", 50 * MS)])


@pytest.mark.parametrize(
    "frames",
    [
        frames_of([15, 17, 16, 18, 14] * 20),
        frames_of([7, 14, 7, 7, 14] * 20),
        frames_of([8] * 101 + [20] * 50),
        frames_of([16, 500, 40, 2_000, 90, 16, 300, 16] * 5),
        frames_of([16] * 30 + [400] + [16] * 30, pid=3),
        frames_of([900] + [50] * 30, stream="steps"),
    ],
    ids=["jitter", "cadence", "another scene", "drawn on demand", "compositor", "warm-up"],
)
def test_what_is_no_stutter(tmp_path, frames):
    assert summary_of(tmp_path, frames=frames).findings == []


def test_a_host_that_runs_ahead_of_a_steady_gpu_and_then_waits_does_not_stutter(tmp_path):
    steps = frames_of(([10] * 9 + [410]) * 4, stream="steps")
    work = [kernel(50_000 * n, 50_000 * n + 50_000, frame=n) for n in range(40)]
    found = summary_of(tmp_path, frames=steps, work=work)
    assert (found.findings, found.frames[0].gpu_busy.median_ns) == ([], 50 * MS)


def test_a_step_in_the_window_keeps_its_work_that_ran_after_it(tmp_path):
    work = [kernel(5_000, 30_000, frame=0), kernel(20_000, 40_000, frame=0, queue="b")]
    add_source(tmp_path, frames=frames_of([10, 10], stream="steps"), work=work)
    (stream,) = summary(tmp_path, to_ns=15 * MS).frames
    assert (stream.count, stream.gpu_busy.max_ns) == (1, 35 * MS)
