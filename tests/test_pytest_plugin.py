"""Whole pytest runs in fresh processes, with the plugin found as users' installs find it."""

import json
import os
import shutil
from pathlib import Path

import pytest

import gpugauge as gg
from tests.simulated import Simulated

pytest_plugins = ["pytester"]

# TIMES holds, for each size, how many microseconds its first, second and later measurements take.
SWEEP = """
import json, os, pytest
from tests.simulated import Simulated

@pytest.mark.parametrize("n", [512, 1024])
def test_gemm(gauge, n):
    on, times = Simulated(), json.loads(os.environ["TIMES"]).get(str(n), [n])
    timer, now = on.timer, []

    def next_timer(**options):
        now.append(times[min(len(now), len(times) - 1)])
        return timer(**options)

    on.timer = next_timer
    measured = gauge(lambda: on.launch(1000 * now[-1]), on=on, flops=n**3)
    print("checked", n, "after", len(now))
    assert measured.time.value == 1000 * now[-1]

def test_other():
    pass
"""
GATE = ("--gauge-baseline", "base.gauge", "--gauge-fail-above", "5")


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    pytester.makepyfile(test_sweep=SWEEP)

    def run(*arguments, times=None):
        monkeypatch.setenv("TIMES", json.dumps(times or {}))
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", *arguments)

    return run


@pytest.fixture
def baseline(pytester):
    on = Simulated()
    for n in (512, 1024):
        measured = gg.measure(
            lambda n=n: on.launch(1000 * n), on=on, name="test_sweep.py::test_gemm", params={"n": n}
        )
        measured.save(pytester.path / "base.gauge", append=True)
    return pytester.path / "base.gauge"


def stored(path):
    return {tuple(m.params.values()): m.time.value / 1000 for m in gg.open(path).summary().measurements}


def test_a_run_that_does_not_use_it_loads_nothing(run, pytester):
    pytester.makeconftest("""
        import sys
        WATCHED = {"numpy", "pyarrow", "rich", "gpugauge.testing", "gpugauge.pytest_plugin"}
        def pytest_unconfigure(config):
            print("loaded", sorted(WATCHED & set(sys.modules)))
    """)
    pytester.makepyfile(test_sweep="def test_other(): pass")
    done = run()
    done.stdout.fnmatch_lines(["loaded [[]'gpugauge.pytest_plugin'[]]"])
    done.stdout.no_fnmatch_line("*= gpugauge =*")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_sweep_ends_in_a_table(run, workers):
    done = run("-n", workers)
    done.assert_outcomes(passed=3)
    rows = [r".*test_gemm \[n=512\] +512.0 µs .*262.1 GFLOP/s", r".*test_gemm \[n=1024\] +1.024 ms"]
    done.stdout.re_match_lines([*rows, "on Simulated GPU; cold cache"], consecutive=True)


def test_saving_and_then_passing_from_another_folder(run, pytester, tmp_path, monkeypatch):
    assert run("--gauge-save", tmp_path / "base.gauge").ret == 0
    assert stored(tmp_path / "base.gauge") == {(512,): 512, (1024,): 1024}
    monkeypatch.chdir(pytester.mkdir("elsewhere"))
    done = run("..", "--gauge-baseline", tmp_path / "base.gauge", "--gauge-fail-above=5%", "-k", "512", "-s")
    assert done.ret == 0
    done.stdout.fnmatch_lines(["*checked 512 after 1", "*1 vanished, 1 same", "The gate at 5% passed."])


@pytest.mark.parametrize("workers", ["0", "2"])
def test_a_regression_fails_its_test_and_leaves_the_baseline(run, baseline, workers):
    done = run(*GATE, "--gauge-save=base.gauge", "--gauge-force", "-n", workers, times={512: [563]})
    done.assert_outcomes(passed=2, failed=1)
    done.stdout.fnmatch_lines(["*n=512* is slower: +10.0%*measured 3 times.", "checked 512 after 3"])
    assert stored(baseline)[512,] == 512
    assert stored(baseline.with_name("base-2.gauge")) == {(512,): 563, (1024,): 1024}


def test_a_passing_disturbance_fails_nothing(run, baseline):
    done = run(*GATE, "--gauge-save=base.gauge", "--gauge-force", times={512: [900, 515]})
    assert done.ret == 0
    done.stdout.fnmatch_lines(["Suspected, and so measured again: *n=512*"])
    assert stored(baseline)[512,] == 515


def test_without_a_limit_a_baseline_only_informs(run, baseline):
    done = run("--gauge-baseline=base.gauge", times={512: [1024]})
    assert done.ret == 0
    done.stdout.fnmatch_lines(["*n=512*+100.0%*slower"])


def test_a_run_that_shares_nothing_with_the_baseline_fails(run, baseline, pytester):
    shutil.move(pytester.path / "test_sweep.py", pytester.path / "test_renamed.py")
    for chosen in ("gemm", "other"):
        done = run(*GATE, "-k", chosen)
        assert done.ret == pytest.ExitCode.TESTS_FAILED
        done.stdout.fnmatch_lines(["*The baseline shares nothing with the new run*"])


def test_a_run_that_measures_nothing_replaces_nothing(run, baseline):
    run("--gauge-save=base.gauge", "--gauge-force", "-k", "other").stdout.fnmatch_lines(
        ["Nothing was measured*"]
    )
    assert len(stored(baseline)) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--gauge-save=base.gauge"], "exists*--gauge-force"),
        (["--gauge-save=.", "--gauge-force"], "a folder that gpugauge will not replace"),
        (["--gauge-fail-above=5"], "needs --gauge-baseline"),
        (["--gauge-baseline=none.gauge"], "none.gauge"),
        (["--gauge-baseline=base.gauge", "--gauge-fail-above=nan"], "a percentage"),
    ],
)
def test_bad_options_stop_the_run_before_it_starts(run, baseline, options, message):
    done = run(*options)
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    done.stderr.fnmatch_lines([f"ERROR: gpugauge: *{message}*"])


def test_names_and_params_are_the_same_in_every_process(run, pytester):
    pytester.makepyfile(
        test_sweep="""
        import enum, math, numpy as np, pytest
        from tests.simulated import Simulated

        Mode = enum.Enum("Mode", "FAST")
        CASES = [np.int64(3), (2, 3), Mode.FAST, math.sin, np.dtype("f2")]
        CASES += [lambda: 0, object(), np.ones(2), "\\x1b[2J"]
        on = Simulated()

        class TestCases:
            @pytest.mark.parametrize("case", CASES)
            def test_one(self, gauge, case):
                gauge(lambda: on.launch(1000), on=on)

        def test_twice(gauge):
            gauge(lambda: on.launch(1000), on=on, name="own", params={"case": "mine"})
            with pytest.raises(ValueError, match="measured already"):
                gauge(lambda: on.launch(2000), on=on, name="own", params={"case": "mine"})
    """
    )
    done = run("--gauge-save=cases.gauge")
    assert (done.ret, "\x1b" in done.stdout.str()) == (0, False)
    found = gg.open(pytester.path / "cases.gauge").summary().measurements
    assert {m.name for m in found} == {"test_sweep.py::TestCases::test_one", "own"}
    plain = [3, [2, 3], "FAST", "sin", "float16", "<lambda>", "case6", "case7", "\x1b[2J", "mine"]
    assert [m.params["case"] for m in found] == plain


def test_workers_measure_in_turn(run, pytester):
    pytester.makepyfile(
        test_sweep="""
        import os, time, pytest
        from tests.simulated import Simulated

        @pytest.mark.parametrize("n", range(4))
        def test_alone(gauge, n):
            on = Simulated()

            def workload():
                os.mkdir("in-use")
                time.sleep(0.02)
                os.rmdir("in-use")
                on.launch(1000)

            gauge(workload, on=on, iterations=4)
    """
    )
    run("-n", "2").assert_outcomes(passed=4)


def test_guarding_a_shader_on_a_real_driver(run, pytester, monkeypatch):
    pytester.makepyfile(
        test_sweep="""
        import os, gpugauge as gg
        from gpugauge.backends.webgpu.backend import demo_workloads

        def test_stream(gauge):
            on = gg.WebGPU.create()
            with demo_workloads(on) as made:
                def workload(encoder):
                    for _ in range(int(os.environ["PASSES"])):
                        made["stream"](encoder)

                gauge(workload, on=on, precision=0.2, timeout=3)
    """
    )
    # A software device on a busy machine is noisy, so both the change and the limit are large.
    gate = ("--gauge-baseline=base.gauge", "--gauge-fail-above=100")
    for passes, options, status in ((4, ["--gauge-save=base.gauge"], 0), (1, gate, 0), (48, gate, 1)):
        monkeypatch.setenv("PASSES", str(passes))
        assert run(*options).ret == status
