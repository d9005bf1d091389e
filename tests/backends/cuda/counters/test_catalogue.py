import sys

import pytest

import gpugauge as gg
from gpugauge.backends.cuda.counters import session
from gpugauge.backends.cuda.counters.catalogue import Configuration, catalogue_of
from gpugauge.backends.cuda.library import cupti
from gpugauge.measuring.counters.request import resolve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUPTI is installed only on Linux")


@pytest.fixture(scope="module")
def gh100():
    return catalogue_of("GH100")


@pytest.mark.parametrize(
    ("name", "combine", "denominator"),
    [
        ("dram__bytes_read.sum", "sum", None),
        ("sm__cycles_elapsed.max", "sum", None),
        ("gpu__time_start.sum", "min", None),
        ("dram__bytes.sum.per_second", "ratio", "gpu__time_duration.sum"),
        ("smsp__inst_executed.avg.per_cycle_active", "ratio", "smsp__cycles_active.avg"),
        (
            "sm__warps_active.avg.pct_of_peak_sustained_active",
            "ratio",
            "sm__warps_active.avg.peak_sustained_active",
        ),
        ("sm__throughput.avg.pct_of_peak_sustained_elapsed", "ratio", "sm__cycles_elapsed.avg"),
        ("lts__t_sector_op_read_hit_rate.pct", "ratio", "lts__t_sectors_op_read.sum"),
        ("smsp__average_inst_executed_per_warp.ratio", "ratio", "smsp__warps_launched.sum"),
        ("smsp__amortized_warp_latency.ratio", "none", None),
    ],
)
def test_how_metrics_combine(gh100, name, combine, denominator):
    assert gh100.find(name).combine == combine
    assert gh100.denominators([name]).get(name) == denominator


def test_denominators_and_capacities_cost_no_pass(gh100):
    listed = [counter for counter in gh100.counters() if "Triage" not in counter.name]
    for counter in listed[::61] + [counter for counter in listed if counter.combine == "ratio"][::4]:
        assert gh100.passes([counter.name]) == Configuration("GH100", [counter.name]).passes, counter.name


@pytest.mark.parametrize(
    ("glob", "suffix"),
    [
        ("dram__bytes_[rw]*", ".sum"),
        ("dram__bytes_*.sum", ".sum"),
        ("dram__bytes_*.sum.per_second", ".sum.per_second"),
    ],
)
def test_names_take_globs(gh100, glob, suffix):
    assert set(resolve(gh100, glob).shown) == {
        f"dram__bytes_read{suffix}",
        f"dram__bytes_write{suffix}",
        "cycles",
    }


def test_a_glob_that_matches_nothing_is_refused(gh100):
    with pytest.raises(gg.InputError, match=r"no counter 'dram__bites_\*'.*dram__bytes"):
        resolve(gh100, "dram__bites_*")


def test_the_preset_of_stalls_has_each_reason_once(gh100):
    reasons = [name.split("stalled_")[1].split("_per_")[0] for name in gh100.presets()["stalls"]]
    assert len(reasons) == 19
    assert {"selected", "long_scoreboard", "gmma", "math_pipe_throttle"} <= set(reasons)


def test_configurations_are_reused(gh100):
    names = ["dram__bytes_read.sum", "sm__ctas_launched.sum"]
    assert gh100.configuration(names) is gh100.configuration(names[::-1])


@pytest.mark.parametrize("name", ["", "dram__bytes_read", "dram__bytes_read.sum\0", "dram__bytes_réad.sum"])
def test_what_is_not_a_metric_is_not_found(gh100, name):
    assert gh100.find(name) is None


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        (35, "ERR_NVGPUCTRPERM.*NVreg_RestrictProfilingToAdminUsers=0"),
        (26, "dcgmi"),
        (999, "ERR_NVGPUCTRPERM"),
    ],
)
def test_a_refusal_says_what_to_ask_for_and_that_timing_works(monkeypatch, code, advice):
    monkeypatch.setattr(cupti().functions, "cuptiProfilerInitialize", lambda _: code)
    with pytest.raises(gg.UnavailableError, match=f"{advice}.*Timing works"):
        session.device_catalogue.__wrapped__(0)
