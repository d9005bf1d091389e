"""iris keeps dispatches out of the batch that holds timestamps and counter reports."""

import numpy as np
import pytest

from gpugauge.backends.opengl import OpenGL, native
from tests.backends.opengl.scenes import Scene, run_round, submit, time_once
from tests.mesa import INTEL_JOB_NS, IRIS, under

# Putting a timestamp in order takes a few more batches, of 10 ticks each.
ONE_DISPATCH = pytest.approx(INTEL_JOB_NS, rel=0.04)


@pytest.mark.parametrize("es", [False, True])
@pytest.mark.parametrize("holder", ["timer", "marker"])
@under(IRIS)
def test_times_that_missed_a_dispatch_are_withdrawn_and_the_next_are_right(holder, es):
    with OpenGL.headless(es=es) as gl, getattr(gl, holder)() as stamps:
        scene, polls = Scene(gl.context), []
        for work in (scene.draw, scene.compute, scene.compute):
            stamps.mark()
            work()
            scene.gl.glUseProgram(0)
            stamps.mark()
            polls.append(stamps.poll(wait=True))
        assert [timings.disjoint for timings in polls] == [False, True, False]
        assert np.diff(polls[0].times_ns)[0] == pytest.approx(INTEL_JOB_NS, abs=1)
        assert np.diff(polls[2].times_ns)[0] == ONE_DISPATCH
        assert scene.gl.glGetError() == 0


@under(IRIS)
def test_the_programs_own_query_of_dispatches_is_left_running():
    with OpenGL.headless() as gl:
        scene, target = Scene(gl.context), native.STATISTICS["GL_COMPUTE_SHADER_INVOCATIONS"]
        (theirs,) = gl.context.new_queries(1)
        scene.gl.glBeginQuery(target, theirs)
        assert time_once(gl, scene.compute) == ONE_DISPATCH
        assert gl.context.target_state(target, native.GL_CURRENT_QUERY) == theirs


@under(IRIS)
def test_a_recording_a_timer_and_counters_share_one_context():
    with OpenGL.headless() as gl:
        scene = Scene(gl.context)
        with gl.marker(), gl.timer() as timer, gl.collector(["compute_shader_invocations"]) as collector:
            assert run_round(collector, scene.draw).values["compute_shader_invocations"].tolist() == [0]
            submit(timer, scene.draw)
            assert np.diff(timer.poll(wait=True).times_ns)[0] == pytest.approx(INTEL_JOB_NS, abs=1)
        assert (scene.live_queries(), scene.gl.glGetError()) == ([], 0)


@under(IRIS)
def test_hardware_counters_of_a_range_with_a_dispatch_are_missing_and_not_zero():
    with OpenGL.headless() as gl, gl.collector(["GPU Core Clocks", "vertices_submitted"]) as collector:
        scene = Scene(gl.context)
        readings = run_round(collector, lambda: (scene.draw(), collector.mark(), scene.compute()))
    drawn, computed = readings.values["GPU Core Clocks"]
    assert drawn > 0 and np.isnan(computed)
    assert list(readings.missing) == ["GPU Core Clocks"] and "Vulkan" in readings.missing["GPU Core Clocks"]
    assert readings.values["vertices_submitted"].tolist() == [30, 0]
