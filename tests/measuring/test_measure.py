import asyncio
import itertools
import pickle
import threading
import time

import numpy as np
import pytest

import gpugauge as gg
from gpugauge.backends.protocols import ClockReading
from gpugauge.capture.measurements import read_measurements


def test_time_is_the_union_and_span_counts_the_gaps(gpu):
    def workload():
        gpu.launch(1000, "a")
        gpu.launch(1000, "b", gap_ns=-400)
        gpu.launch(500, "a", gap_ns=300)

    m = gg.measure(workload, on=gpu, flops=4200, bytes=2100)
    assert (m.time.value, m.span.value, m.converged) == (2100, 2400, True)
    assert [(d.index, d.name, d.time.value) for d in m.dispatches] == [
        (0, "a", 1000),
        (1, "b", 1000),
        (2, "a", 500),
    ]
    assert (m.flops_per_second.value, m.bytes_per_second.value) == (2e9, 1e9)
    assert (m.name, m.conditions.cache, m.conditions.clock_mhz) == ("workload", "cold", 1000)


def test_noise_is_sampled_until_the_precision_is_reached(gpu):
    rng = np.random.default_rng(0)
    loose, tight = (
        gg.measure(lambda: gpu.launch(rng.normal(1e6, 1e5)), on=gpu, precision=precision, timeout=60).time
        for precision in (0.05, 0.01)
    )
    assert loose.count < tight.count
    assert tight.converged
    assert tight.half_width <= 1e4
    assert tight.value == pytest.approx(1e6, rel=0.015)


def test_scopes_nest_and_those_of_one_name_coalesce(gpu):
    @gg.scope("layer")
    def layer():
        gpu.launch(100, "norm")
        with gg.scope("attention"):
            gpu.launch(200, "qk")
            gpu.launch(300, "softmax", gap_ns=50)

    def model():
        layer()
        gpu.launch(7, "between", gap_ns=1000)
        layer()

    with gg.scope("around the measurement"):
        m = gg.measure(model, on=gpu, setup=gg.scope("setup")(lambda: gpu.launch(9999)))
    found = {path: (s.calls, s.time.value, s.span.value) for path, s in m.scopes.items()}
    assert found == {"layer": (2, 1200, 1300), "layer/attention": (2, 1000, 1100)}
    assert m.scopes["attention"].path == "layer/attention"
    assert [d.path for d in m.dispatches[:4]] == ["layer", "layer/attention", "layer/attention", None]
    with pytest.raises(KeyError, match="layer/attention"):
        m.scopes["mlp"]


def test_tasks_that_take_turns_keep_their_own_work_and_a_slash_invents_no_scope(gpu):
    async def request(name, ns):
        with gg.scope(name):
            gpu.launch(ns)
            await asyncio.sleep(0)
            gpu.launch(ns)

    async def main():
        await asyncio.gather(request("GET /a", 100), request("b", 7))

    m = gg.measure(lambda: asyncio.run(main()), on=gpu, iterations=2)
    assert {path: (s.calls, s.time.value) for path, s in m.scopes.items()} == {
        "GET /a": (1, 200),
        "b": (1, 14),
    }


def test_a_thread_without_a_scope_inherits_the_only_open_one(gpu):
    def workload():
        with gg.scope("backward"):
            worker = threading.Thread(target=gpu.launch, args=(100,))
            worker.start()
            worker.join()

    assert gg.measure(workload, on=gpu, iterations=2).scopes["backward"].time.value == 100


def test_each_call_is_setup_clear_run_even_with_repeats(gpu):
    m = gg.measure(
        lambda: gpu.launch(10, "run"), on=gpu, setup=lambda: gpu.launch(99, "setup"), repeats=3, iterations=2
    )
    assert gpu.events == ["setup", "clear", "run"] * 9
    assert (m.time.value, m.time.count, m.conditions.cache) == (10, 2, "cold")


def test_warm_repeats_share_a_submission_and_are_given_for_one_call(gpu):
    def workload():
        gpu.launch(10, "a")
        gpu.launch(30, "a")

    m = gg.measure(workload, on=gpu, cache="warm", repeats=5, iterations=4)
    assert "clear" not in gpu.events
    assert (m.time.value, [(d.time.value, d.calls) for d in m.dispatches]) == (40, [(10, 1), (30, 1)])


@pytest.mark.parametrize(
    ("options", "ns"),
    [
        ({}, 111),
        ({"copies": False}, 11),
        *(({"kernels": k}, 10) for k in ("gemm", "*gemm*", "^s.*<f", "gemm<float>(")),
    ],
)
def test_only_the_chosen_dispatches_count(gpu, options, ns):
    def workload():
        gpu.launch(1, "fill")
        gpu.launch(10, "sgemm<float>(int)")
        gpu.launch(100, "Memcpy DtoH", kind="copy")

    assert gg.measure(workload, on=gpu, iterations=2, **options).time.value == ns


def test_calls_that_differ_are_told_of_and_the_first_does_not_count(gpu):
    calls = itertools.count()

    def workload():
        call = next(calls)
        gpu.launch(100, "always" if call else "tuning")
        if call % 2:
            gpu.launch(50, "sometimes")

    m = gg.measure(workload, on=gpu, iterations=16)
    assert [(d.name, d.time.value, d.calls) for d in m.dispatches] == [
        ("always", 100, 1),
        ("sometimes", 50, 0.5),
    ]
    assert m.time.value == 125
    assert "did not all run the same" in str(m)


def test_the_timeout_ends_an_unsteady_workload_with_its_interval(gpu):
    calls = itertools.count(100)
    m = gg.measure(lambda: gpu.launch(next(calls) ** 2), on=gpu, timeout=0.3)
    assert not m.converged
    assert m.time.low < m.time.value < m.time.high
    assert "NOT CONVERGED" in str(m)


def test_a_slow_workload_needs_few_samples(gpu):
    rng = np.random.default_rng(0)
    m = gg.measure(lambda: (time.sleep(0.02), gpu.launch(rng.normal(2e8, 2e5))), on=gpu)
    assert (m.converged, m.time.count) == (True, 8)


def test_a_burst_rests_while_throttled_and_keeps_the_reason(gpu):
    gpu.clock = ClockReading(700, ("power cap",))
    began = time.perf_counter()
    m = gg.measure(lambda: gpu.launch(10), on=gpu, iterations=1, timeout=1)
    assert time.perf_counter() - began >= 0.1
    assert (m.conditions.clock_mhz, m.conditions.throttle) == (700, "power cap")


def test_sustained_runs_on_past_an_early_plateau(gpu):
    began = time.perf_counter()

    def heating():
        time.sleep(0.001)
        gpu.launch(170 if time.perf_counter() - began < 0.9 else 188)

    assert gg.measure(heating, on=gpu).time.value == 170
    began = time.perf_counter()
    assert gg.measure(heating, on=gpu, regime="sustained").time.value == 188


def test_a_collective_asks_for_iterations_which_fix_the_count_of_calls(gpu):
    with pytest.raises(gg.InputError, match="iterations=N"):
        gg.measure(lambda: gpu.launch(10, "ncclDevKernel_AllReduce"), on=gpu)
    assert gpu.events.count("clear") == 1
    for ns in (10, 1e9):
        gpu.events.clear()
        gg.measure(
            lambda ns=ns: gpu.launch(ns, "ncclDevKernel_AllReduce"), on=gpu, iterations=20, timeout=1e-3
        )
        assert gpu.events.count("clear") == 26


def test_no_work_and_lost_records_give_no_number(gpu):
    with pytest.raises(gg.NoWorkError, match="launched nothing"):
        gg.measure(lambda: None, on=gpu)
    with pytest.raises(gg.NoWorkError, match="These ran: fill"):
        gg.measure(lambda: gpu.launch(1, "fill"), on=gpu, kernels="gemm")
    once = iter([1])
    with pytest.raises(gg.NoWorkError, match="first call only"):
        gg.measure(lambda: [gpu.launch(ns) for ns in once], on=gpu)
    gpu.lost = 3
    with pytest.raises(gg.DeviceError, match="dropped 3 records"):
        gg.measure(lambda: gpu.launch(1), on=gpu)


def test_a_round_in_which_the_clock_jumped_is_taken_again(gpu):
    gpu.disjoint_polls = 2
    assert gg.measure(lambda: gpu.launch(10), on=gpu, iterations=1).time.value == 10
    gpu.disjoint_polls = 99
    with pytest.raises(gg.DeviceError, match="clock jumped"):
        gg.measure(lambda: gpu.launch(10), on=gpu)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OverflowError()])
def test_the_workloads_error_passes_through_and_nothing_stays_open(gpu, error):
    @gg.scope("failing")
    def failing():
        raise error

    with pytest.raises(type(error)) as raised:
        gg.measure(failing, on=gpu)
    assert (raised.value, gpu.open_timers) == (error, 0)
    assert not gg.measure(lambda: gpu.launch(1), on=gpu).scopes


@pytest.mark.parametrize(
    "bad",
    [
        {"precision": 5},
        {"timeout": 0},
        {"iterations": 0},
        {"repeats": 1.5},
        {"cache": "hot"},
        {"regime": "x"},
        {"flops": -1},
    ],
)
def test_a_bad_option_is_named_before_anything_runs(gpu, bad):
    with pytest.raises(gg.InputError, match=next(iter(bad))):
        gg.measure(lambda: gpu.launch(1), on=gpu, **bad)
    assert not gpu.events


def test_without_a_context_or_a_function_the_error_says_what_to_do(python):
    code = """
import gpugauge as gg
for workload in (lambda: 1, lambda encoder: 1, 3):
    try: gg.measure(workload)
    except gg.InputError as error: print(error)
"""
    lines = python("-c", code).out.splitlines()
    assert [word in line for word, line in zip(("doctor", "on=gg.WebGPU", "lambda"), lines, strict=True)] == [
        True
    ] * 3


def test_a_sweep_is_stored_whole_and_nothing_is_overwritten(gpu, tmp_path):
    path, rng = tmp_path / "sweep.gauge", np.random.default_rng(0)
    sweep = [
        gg.measure(
            gg.scope("[b]\x1b")(lambda n=n: gpu.launch(rng.normal(n, 5))),
            on=gpu,
            name="fill",
            params={"n": n},
            iterations=6,
        )
        for n in (100, 200)
    ]
    for m in sweep:
        m.save(path, append=True)
    with pytest.raises(gg.InputError, match="append=True"):
        sweep[0].save(path)
    capture = gg.open(path)
    assert [stored.figures for stored in read_measurements(capture.reader)] == [m.figures for m in sweep]
    means = capture.sql(
        "select avg(value) v from samples where scored and level = 'workload' and counter = 'time' "
        "group by source order by 1"
    )
    assert means["v"].to_pylist() == pytest.approx([m.time.value for m in sweep])
    assert "[b]\\x1b" in str(pickle.loads(pickle.dumps(sweep[0])))
