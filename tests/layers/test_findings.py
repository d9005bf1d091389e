"""What the summary and the gate make of recorded frames."""

import numpy as np
import pyarrow as pa
import pytest

import gpugauge as gg
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import LABELS_SAMPLED, Device, Source
from gpugauge.model.tables import Batch
from tests.layers.programs import opengl
from tests.mesa import IRIS

MS = 1_000_000


def game(path, time, wait, passes, lag=0, vsync=0, changed=None, slowed=(), labelled=None, run=None):
    """Forty frames, in milliseconds. `changed` gives some frames other passes, by which they take longer."""
    frames, work, now = [], [], 0
    for number in range(40):
        own = (changed or {}).get(number, passes)
        extra, at = sum(own.values()) - sum(passes.values()), now + lag
        rows = [("submission", "submission", None, at, at + sum(own.values()))]
        for name, length in own.items():
            rows.append(("pass", name, None, at, at := at + length))
            if labelled and number in labelled:
                rows.append(("range", "mesh", "mesh", at - length, at))
        work += [
            {"kind": kind, "name": name, "scope": scope, "frame": number, "pid": 7, "queue": "main"}
            | {"start_ns": round(start * MS), "end_ns": round(end * MS)}
            for kind, name, scope, start, end in rows
        ]
        frames.append(
            {"pid": 7, "stream": "swap chain 0", "sync_interval": vsync, "slowed": number in slowed}
            | {"start_ns": round(now * MS), "end_ns": round((now := now + time + extra) * MS)}
            | {"cpu_busy_ns": round((time - wait) * MS), "cpu_wait_ns": round((wait + extra) * MS)}
            | {"cpu_run_ns": round((run or time) * MS)}
        )
    source = Source(kind="recording", program="game", pid=7, api="Vulkan", devices=[Device(name="GPU")])
    source.flags = [LABELS_SAMPLED] * bool(labelled)
    with SourceWriter(path, source) as writer:
        writer.write(Batch("frames", pa.Table.from_pylist(frames)))
        writer.write(Batch("work", pa.Table.from_pylist(work)))
    return gg.open(path)


@pytest.mark.parametrize(
    ("figures", "limit", "title"),
    [
        ({"time": 20, "wait": 15, "passes": {"sky": 4, "lights": 15.5}}, "gpu", "The GPU sets"),
        ({"time": 20, "wait": 0, "passes": {"lights": 19.5}, "lag": 30}, "gpu", "The GPU sets"),
        ({"time": 20, "wait": 1, "passes": {"sky": 4}}, "cpu", "The CPU sets"),
        ({"time": 20, "wait": 1, "passes": {"sky": 4}, "run": 3}, "sleep", "Neither the CPU nor the GPU"),
        ({"time": 20, "wait": 0.1, "passes": {"fed as it goes": 19.5}}, "cpu", "The CPU sets"),
        ({"time": 16.7, "wait": 7, "passes": {"sky": 8}, "vsync": 1}, "display", "The display sets"),
        ({"time": 0.4, "wait": 0.2, "passes": {"sky": 0.03}, "vsync": 1}, "display", "Presenting sets"),
        ({"time": 20, "wait": 12, "passes": {"sky": 12}}, "both", "The CPU and the GPU take turns"),
    ],
)
def test_what_sets_the_pace(tmp_path, figures, limit, title):
    summary = game(tmp_path / "a.gauge", **figures).summary()
    (finding,) = summary.findings
    assert (summary.frames[0].limit, finding.kind, finding.title[: len(title)]) == (
        limit,
        "frame_rate",
        title,
    )
    assert ('"lights"' in finding.evidence) == (limit == "gpu")
    assert finding.at_stake_ns == (40 * 8 * MS if limit == "both" else None)
    assert summary.work[0].share == 1


def test_a_stutter_names_the_pass_that_grew_unless_the_recorder_caused_it(tmp_path):
    passes = {"sky": 6, "shadows": 2}
    changed = {10: {"sky": 6.5, "shadows": 30}, 20: passes | {"bake": 20}, 30: {"sky": 60}}
    summary = game(tmp_path / "a.gauge", 10, 5, passes, changed=changed, slowed=[30]).summary()
    grew = [(each.frame, each.grew.name, each.grew.typical_ns) for each in summary.frames[0].stutters]
    assert grew == [(10, "shadows", 2 * MS), (20, "bake", 0)]
    (finding,) = [finding for finding in summary.findings if finding.kind == "stutter"]
    assert '"shadows" took 30.00 ms on the GPU, where 2.000 ms is usual' in finding.evidence


def test_a_diff_compares_passes_and_not_how_often_labels_were_timed(tmp_path):
    old = game(tmp_path / "a.gauge", 20, 5, {"sky": 6, "shadows": 2}, labelled=[1, 39])
    same = game(tmp_path / "b.gauge", 20, 5, {"sky": 6, "shadows": 2}, labelled=range(0, 40, 2))
    new = game(tmp_path / "c.gauge", 20, 5, {"sky": 6, "shadows": 3}, labelled=[1, 39])
    assert {change.verdict for change in gg.diff(old, same).changes} == {"same"}
    verdicts = {(change.kind, change.name): change.verdict for change in gg.diff(old, new).changes}
    assert (verdicts["pass", "sky"], verdicts["pass", "shadows"]) == ("same", "slower")


def test_counters_are_means_over_frames_with_intervals(record):
    summary = record(IRIS, opengl("swaps", 17, 9, 19), ["vertices_submitted"]).capture.summary()
    found = {one.scope: one for one in summary.frame_counters}
    assert [(one.per, one.count, one.unit) for one in found.values()] == [("frame", 16, "vertices")] * 3
    assert (found["light"].low, found["light"].value, found["light"].high) == (3, 3, 3)
    assert found["heavy"].low < found["heavy"].value == np.mean([9] * 15 + [57]) < found["heavy"].high
    assert "a whole frame" in str(summary)
