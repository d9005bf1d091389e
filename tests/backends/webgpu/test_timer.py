"""`gg.measure` on WebGPU."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import gpugauge as gg
from gpugauge.backends.webgpu import native, timestamps
from tests.backends.webgpu.jobs import Jobs, live_objects, with_only
from tests.mesa import ANV, INTEL_JOB_NS, LAVAPIPE, run_python, under
from tests.mesa.drivers import ROOT


def measure(jobs, workload, **options):
    return gg.measure(workload, on=jobs.on, **({"iterations": 5} | options))


def names(measured):
    return [dispatch.name for dispatch in measured.dispatches]


@pytest.mark.parametrize("only_standard", [False, True])
@under(LAVAPIPE)
def test_passes_transfers_and_scopes_time_themselves(only_standard):
    jobs = Jobs(with_only(native.TIMESTAMPS) if only_standard else None)

    def workload(encoder):
        encoder.clear_buffer(jobs.buffer, 0, 256)
        with gg.scope("solve"):
            jobs.compute(encoder, 1, label="small")
            jobs.compute(encoder, 64, label="large")
        opened = jobs.begin_drawing(encoder)
        opened.draw(3)
        opened.end()

    measured = measure(jobs, workload)
    assert names(measured) == ["clear_buffer", "small", "large", "render pass"]
    _, small, large, drawn = (dispatch.time.value for dispatch in measured.dispatches)
    assert 0 < small < large
    assert large > measured.scopes["solve"].time.value / 2
    assert small + large <= measured.scopes["solve"].time.value <= measured.time.value - drawn


def test_a_pass_keeps_the_users_own_timestamps(jobs):
    queries = jobs.device.create_query_set(type="timestamp", count=2)
    resolved = jobs.device.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
    writes = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}

    def workload(encoder):
        jobs.compute(encoder, 4, timestamp_writes=writes)
        encoder.resolve_query_set(queries, 0, 2, resolved, 0)

    (timed,) = measure(jobs, workload, iterations=1).dispatches
    start, end = np.frombuffer(jobs.device.queue.read_buffer(resolved), np.uint64)
    assert 0 < (end - start) * native.timestamp_period_ns(jobs.device) <= timed.time.value + 1


@pytest.mark.parametrize("named", ["nothing", "encoder", "pass"])
def test_a_scope_may_stand_inside_a_pass(jobs, named):
    def workload(encoder):
        opened = jobs.begin(encoder)
        commands = {"nothing": None, "encoder": encoder, "pass": opened}[named]
        with gg.scope("inside", commands):
            opened.dispatch_workgroups(4)
        with gg.scope("past the end", commands):
            opened.end()

    measured = measure(jobs, workload)
    assert 0 < measured.scopes["inside"].time.value <= measured.dispatches[0].time.value
    assert "past the end" in measured.scopes


def test_a_scope_inside_a_pass_names_the_feature_that_it_lacks():
    jobs = Jobs(with_only(native.TIMESTAMPS))

    def workload(encoder):
        with gg.scope("inside", jobs.begin(encoder)):
            pass

    with pytest.raises(gg.UnavailableError, match=native.IN_PASSES):
        measure(jobs, workload)


def test_passes_may_fill_several_query_sets(jobs):
    def workload(encoder):
        for _ in range(600):
            encoder.begin_compute_pass().end()
        jobs.compute(encoder, label="last")

    measured = measure(jobs, workload, iterations=2)
    assert names(measured)[-1] == "last"
    assert 0 < measured.dispatches[-1].time.value < measured.time.value


def test_setup_and_other_threads_are_left_out(jobs):
    def workload(encoder):
        jobs.compute(encoder, label="work")
        thread = threading.Thread(target=gg.scope("loading")(lambda: None))
        thread.start()
        thread.join()

    measured = measure(jobs, workload, setup=lambda encoder: jobs.compute(encoder, label="setup"))
    assert (names(measured), list(measured.scopes)) == (["work"], [])


def test_a_workload_may_survive_a_pass_that_fails_to_begin(jobs):
    def workload(encoder):
        with pytest.raises(TypeError):
            encoder.begin_render_pass()
        jobs.compute(encoder)

    assert names(measure(jobs, workload)) == ["compute pass"]


def foreign_scope(jobs, encoder):
    with gg.scope("other", jobs.device.create_command_encoder()):
        jobs.compute(encoder)


@pytest.mark.parametrize(
    ("workload", "error", "words"),
    [
        (lambda jobs, encoder: None, gg.NoWorkError, "launched nothing"),
        (foreign_scope, gg.InputError, "only the encoder that the workload is given"),
        (Jobs.begin, gg.InputError, "left a pass open"),
        (Jobs.submit, gg.InputError, "gpugauge submits it"),
        (lambda jobs, encoder: (jobs.begin(encoder), 1 / 0), ZeroDivisionError, "zero"),
    ],
)
def test_a_bad_workload_gives_an_error_and_leaks_nothing(jobs, workload, error, words):
    before = live_objects()
    with pytest.raises(error, match=words):
        measure(jobs, lambda encoder: workload(jobs, encoder))
    assert measure(jobs, jobs.compute).time.value > 0
    assert live_objects() == before


def test_a_device_without_timestamps_or_a_destroyed_one_is_refused():
    with pytest.raises(gg.UnavailableError, match="required_features"):
        with_only()
    on = gg.WebGPU.create()
    on.device.destroy()
    with pytest.raises(gg.DeviceError, match="destroyed"):
        gg.measure(lambda encoder: None, on=on)


@under(replace(ANV, changes=()))  # the validation layer waits for semaphores that are not simulated
def test_ticks_are_scaled_by_the_real_period_and_zeros_are_no_time():
    on = gg.WebGPU.create()
    with pytest.raises(gg.DeviceError, match="gave 0 for"):  # the simulation cannot copy them to the host
        gg.measure(lambda encoder: encoder.begin_compute_pass().end(), on=on)
    ticks = np.array([2**35, 2**35 + 1000], np.uint64)
    assert timestamps.tick_axis(on.device).to_ns(ticks, 0, 0).tolist() == [0, round(INTEL_JOB_NS)]


def test_the_example_runs(tmp_path):
    printed = run_python(LAVAPIPE, ROOT / "examples" / "webgpu_compute.py", cwd=tmp_path).stdout
    assert "80 pieces of work" in printed
    assert printed.count("smooth") >= 2
