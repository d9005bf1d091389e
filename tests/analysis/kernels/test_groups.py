from dataclasses import replace

import gpugauge as gg
from gpugauge.analysis.kernels.groups import changes, kernel_groups, time_by_bound
from gpugauge.model.causes import Cause, Line
from gpugauge.model.locations import Location, checksum
from gpugauge.reports.terminal import render
from gpugauge.reports.views.comparison import change_blocks
from tests.analysis.kernels.test_verdicts import figures, kernel
from tests.simulated import Simulated

STRIDED = Cause(
    "uncoalesced", "8 sectors where 1 would do.", "Swap the indices.", 50_000, Location("k.py", 2)
)


def numbered(*dispatches):
    return figures(*(replace(each, index=index) for index, each in enumerate(dispatches)))


def explained(name, *causes, **counters):
    lines = (Line("k.py", 2, 0.9, 0.1, {"long_scoreboard": 0.9}),)
    return replace(
        kernel(name, **counters), occupancy=1.0, causes=causes, lines=lines, stalls=lines[0].stalls
    )


def test_dispatches_add_up_by_name_and_by_bound():
    copy, small = explained("large copy", STRIDED), replace(kernel("add of 4 MB"), name="large copy")
    measured = numbered(
        kernel("bf16 matmul"), small, copy, copy, replace(kernel("one busy block"), counters={})
    )
    first, second, third = kernel_groups(measured)
    assert (first.name, first.count, first.time_ns, first.longest) == ("large copy", 3, 351_200, 2)
    assert (first.verdict.bound, second.verdict.bound, third.verdict) == ("memory", "compute", None)
    assert first.causes == (replace(STRIDED, at_stake_ns=100_000),)
    assert time_by_bound(measured) == {
        "memory": 347_600,
        "compute": 173_000,
        "not judged": 93_200,
        "too small": 3_600,
    }


def test_the_bound_causes_and_counters_that_moved():
    spills = Cause("spills", "", "", 20_000)
    old = numbered(explained("pointer chase at full occupancy", STRIDED, spills, sectors=800, blocks=64))
    new = numbered(explained("large copy", replace(spills, at_stake_ns=20_500), sectors=100, blocks=64))
    moved = changes(old, new)
    assert (moved.old_bound, moved.new_bound) == ("latency", "memory")
    assert [(c.kind, c.old_ns, c.new_ns) for c in moved.causes] == [("uncoalesced", 50_000, 0)]
    assert [c.name for c in moved.counters if "__" not in c.name] == ["sectors"]
    shown = render(*change_blocks(moved))
    assert all(words in shown for words in ("from latency to memory", "k.py:2", "50.00 µs", "none", "0.12"))
    assert not changes(old, old)


def test_a_measurement_that_was_not_explained_has_mended_nothing():
    assert not changes(numbered(explained("large copy", STRIDED)), numbered(kernel("large copy")))


def test_many_dispatches_are_shown_by_name():
    on = Simulated()
    m = gg.measure(
        lambda: [on.launch(1000, name) for name in ["add", "mul", "add"] * 20], on=on, iterations=2
    )
    assert [(group.name, group.count, group.time_ns) for group in m.kernels] == [
        ("add", 40, 40_000),
        ("mul", 20, 20_000),
    ]
    assert (str(m).count("add"), str(m).count("40.00 µs")) == (1, 1)


def test_causes_and_hot_lines_are_shown_with_their_text_live_and_from_a_capture(tmp_path):
    on, file = Simulated(), tmp_path / "k.py"
    file.write_text("def k():\n    v = load(x + 8 * i)\n")
    found = replace(
        numbered(explained("large copy", STRIDED)), name="copy", checksums={"k.py": checksum(file)}
    )
    timed = gg.measure(lambda: on.launch(1000), on=on, iterations=2)
    m = replace(timed, figures=found, source_text={("k.py", 2): "v = load(x + 8 * i)"})
    assert str(m).count("v = load(x + 8 * i)") == 2
    assert "waiting on memory 90%" in str(m)
    assert "v = load" in m._repr_html_()
    summary = str(gg.open(m.save(tmp_path / "m.gauge")).summary())
    for words in (
        "Uncoalesced",
        "v = load(x + 8 * i)",
        "Swap the indices",
        "DRAM at 89% of peak",
        "gpu__compute_memory_throughput",
    ):
        assert words in summary
