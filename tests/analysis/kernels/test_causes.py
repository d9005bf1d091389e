"""The rules for causes, on what an H100 gave for the benchmark's kernels."""

import statistics
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import gpugauge as gg
from gpugauge.analysis.kernels.costs import theoretical_occupancy
from gpugauge.analysis.kernels.explanation import explained, needs_counts, worth_explaining
from gpugauge.analysis.kernels.verdicts import verdicts
from gpugauge.model.causes import CAUSES
from tests.analysis.kernels.record_profiles import load
from tests.analysis.kernels.test_verdicts import exactly, figures
from tests.simulated import Simulated

RECORDED = load()
HEALTHY = [name for name, (kinds, *_) in RECORDED.items() if not kinds]
# Those of one launch with a fault: its kinds and lines, and the dispatch, profile and limits of both twins.
CASES = {
    name: (kinds, lines, *((dispatches[0], *rest) for dispatches, *rest in pair))
    for name, (kinds, lines, *pair) in RECORDED.items()
    if kinds and len(pair[0][0]) == 1
}


def explain(dispatch, profile, sm):
    return explained([dispatch], {0: profile}, sm, str)[0]


def kinds_by_launch(dispatches, profile, sm):
    done = explained(dispatches, dict.fromkeys(range(len(dispatches)), profile), sm, str)
    return [[cause.kind for cause in each.causes] for each in done]


@pytest.mark.parametrize("name", CASES)
def test_the_first_cause_is_the_planted_one_and_the_twin_is_not_accused(name):
    kinds, lines, slow, mended = CASES[name]
    first = explain(*slow).causes[0]
    assert first.kind in kinds
    assert first.location.line in lines or not lines
    if first.kind in ("occupancy", "tail"):
        assert first.location.line == slow[1].lines[0][1]
    assert not {*kinds} & {cause.kind for cause in explain(*mended).causes}


def test_every_kind_is_planted_and_costs_are_what_the_twins_gain():
    assert {kind for kinds, *_ in CASES.values() for kind in kinds} == set(CAUSES)
    ratios = [
        sum(cause.at_stake_ns for cause in explain(*slow).causes if cause.kind in kinds)
        / (slow[0].time.value - mended[0].time.value)
        for kinds, _, slow, mended in CASES.values()
    ]
    assert statistics.median(max(ratio, 1 / ratio) for ratio in ratios) < 1.15
    assert 0.5 < min(ratios) <= max(ratios) < 2


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_kernel_has_no_causes(name):
    assert kinds_by_launch(*RECORDED[name][2]) == [[]]


@pytest.mark.parametrize("name", ["drag", "flip"])
def test_a_fault_that_hides_behind_another_comes_second(name):
    kinds, _, slow, _ = CASES[name]
    first, second = explain(*slow).causes
    assert ({first.kind, second.kind}, "once the first" in second.evidence) == ({*kinds}, True)


def test_one_strided_launch_among_contiguous_ones_is_the_only_one_accused():
    _, _, slow, mended = RECORDED["one_of_eight"]
    assert kinds_by_launch(*slow) == [[], [], [], ["uncoalesced"], [], [], [], []]
    assert kinds_by_launch(*mended) == [[]] * 8


def test_asynchronous_copies_are_no_bank_conflicts():
    assert explain(*CASES["by_hand"][3]).causes == ()


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("big_shared", "shared memory"),
        ("rare_path", "registers"),
        ("small_blocks", "block size"),
        ("one_warp", "block size"),
    ],
)
def test_occupancy_names_its_limit(name, limit):
    kernel = explain(*CASES[name][2])
    assert (kernel.occupancy_limit, kernel.causes[0].evidence.startswith(f"The limit is {limit}")) == (
        limit,
        True,
    )


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "share"),
    [
        (256, 32, 0, 1),
        (256, 33, 0, 0.75),
        (128, 255, 0, 0.125),
        (32, 16, 0, 0.5),
        (384, 168, 213_188, 0.1875),
        (100, 32, 48 << 10, 0.25),
    ],
)
def test_theoretical_occupancy_on_an_h100(threads, registers, shared_bytes, share):
    kernel, _, sm = CASES["field"][2]
    kernel = replace(kernel, block=(threads, 1, 1), registers=registers, shared_bytes=shared_bytes)
    assert theoretical_occupancy(kernel, sm).share == share


def test_a_verdict_does_not_blame_waiting_warps_for_idle_sms():
    (verdict,) = verdicts(figures(explain(*CASES["extra_block"][2])))
    assert verdict.evidence.startswith("The average SM is idle")


def test_empty_lanes_cost_only_where_the_sms_are_busy():
    assert "blocks of 8 threads fill 25%" in explain(*CASES["eight_threads"][2]).causes[0].evidence
    kernel, profile, sm = CASES["field"][3]
    assert explain(replace(kernel, block=(200, 1, 1)), profile, sm).causes == ()


def test_a_block_on_every_sm_can_still_be_too_few():
    kernel, profile, sm = CASES["rare_path"][2]  # it ran with one block on each SM at a time
    first = explain(replace(kernel, registers=16, grid=(sm.count, 1, 1)), profile, sm).causes[0]
    gain_ns = kernel.time.value - CASES["rare_path"][3][0].time.value
    assert (first.kind, first.at_stake_ns) == ("tail", pytest.approx(gain_ns, rel=0.1))


def test_the_next_step_is_in_the_kernels_language():
    assert "threadIdx" in explain(*CASES["field"][2]).causes[0].next_step
    assert "tl.arange" in explain(*CASES["strided"][2]).causes[0].next_step
    kernel, profile, sm = CASES["numba_scalar"][2]
    assert "float32()" in explain(kernel, replace(profile, language="numba"), sm).causes[0].next_step


def test_a_wait_counts_on_its_load_and_is_kept_where_it_was_sampled():
    load, use = (
        next(line for line in explain(*CASES["field"][2]).lines if line.line == at) for at in (45, 46)
    )
    assert (load.share > 0.95, next(iter(load.stalls)), use.sampled_share > 0.95) == (
        True,
        "long_scoreboard",
        True,
    )


def test_launches_of_one_kernel_share_its_counts_and_keep_their_own_costs():
    kernel, profile, sm = CASES["field"][2]
    tenfold = replace(
        profile, counts=replace(profile.counts, **{k: 10 * v for k, v in vars(profile.counts).items()})
    )
    launches = explained(
        [replace(kernel, index=at) for at in range(10)], dict.fromkeys(range(10), tenfold), sm, str
    )
    assert {each.causes for each in launches} == {explain(kernel, profile, sm).causes}


@pytest.mark.parametrize("name", CASES)
def test_samples_alone_as_in_a_graph_give_a_verdict_and_accuse_no_twin(name):
    (kind, *_), _, *pair = CASES[name]
    slow, mended = (explain(replace(d, counters={}), replace(p, counts=None), sm) for d, p, sm in pair)
    assert [verdict.bound != "unknown" for each in (slow, mended) for verdict in verdicts(figures(each))] == [
        True
    ] * 2
    assert kind not in [cause.kind for cause in mended.causes]
    hidden = (
        "drag",  # behind strided loads
        *("group_sums", "clusters"),  # it is the loads that wait, behind the atomics
        "shared_table",  # the lone thread that its block waits for keeps the SM busy
        # Their warps are at barriers for under 75% of the time.
        *("norm_leader", "serial_scan", "sum_inside", "power_steps", "smoothing", "running_peak"),
    )
    if kind in ("spills", "atomics", "double_precision", "barrier") and name not in hidden:
        assert slow.causes[0].kind == kind


def test_counts_are_asked_for_only_where_they_could_change_the_first_cause():
    sampled = {name: explain(d, replace(p, counts=None), sm) for name, (_, _, (d, p, sm), _) in CASES.items()}
    sure = {name for name, kernel in sampled.items() if not needs_counts(kernel)}
    assert {"state", "total", "literal"} <= sure
    assert all(sampled[name].causes[0].kind in CASES[name][0] for name in sure)


def test_among_many_names_only_those_that_take_time_are_explained():
    kernel = CASES["field"][2][0]
    many = [kernel, *(replace(kernel, name=f"tiny{at}", time=exactly(100)) for at in range(20))]
    assert (worth_explaining(many), worth_explaining(many[:5])) == ([kernel], many[:5])


class Denying(Simulated):
    """It has the code of its kernels, and denies all else."""

    counters_are_open, notes = False, ()

    def __init__(self, case):
        super().__init__()
        _, self._profile, self.limits = CASES[case][2]

    def catalogue(self):
        raise gg.UnavailableError("Ask your administrator.")

    collector = catalogue

    @contextmanager
    def profiler(self, *_):
        yield self

    timing_to_profile = profiler

    def sample(self, timed):
        self.catalogue()

    def profiles(self, kernels):
        return {0: replace(self._profile, sampled=np.zeros_like(self._profile.sampled), counts=None)}

    def poll(self, wait):
        timings = super().poll(wait)
        rows = len(timings.work)
        launch = {"block": [[256, 1, 1]] * rows, "registers": [64] * rows, "shared_bytes": [0] * rows}
        work = timings.work
        for name, values in launch.items():
            work = work.append_column(name, [values])
        return replace(timings, work=work)


def test_where_counters_are_denied_there_are_time_launch_occupancy_and_spills():
    on = Denying("state")
    m = gg.explain(lambda: on.launch(50_000, "state"), on=on, iterations=8)
    (kernel,), (verdict,) = m.dispatches, m.verdicts
    assert (m.time.value, kernel.block, kernel.occupancy, kernel.local_bytes) == (
        50_000,
        (256, 1, 1),
        0.5,
        528,
    )
    assert (verdict.bound, [(c.kind, c.at_stake_ns) for c in verdict.causes]) == (
        "unknown",
        [("spills", None)],
    )
    assert str(m).count("Ask your administrator") == 1
    on = Denying("field")
    assert "Nothing to mend" not in str(gg.explain(lambda: on.launch(50_000), on=on, iterations=8))


def test_another_back_end_gets_a_measurement_and_a_note():
    on = Simulated()
    m = gg.explain(lambda: on.launch(1000), on=on, iterations=8)
    assert (m.time.value, m.verdicts, "need CUDA" in str(m)) == (1000, (), True)
