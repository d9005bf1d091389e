import os
import threading
import time
from ctypes import byref, c_uint
from unittest import mock

import numpy as np
import pytest

import gpugauge as gg
from gpugauge.backends.opengl import OpenGL, native, queries
from gpugauge.backends.opengl.timestamps import Timestamps
from tests.backends.opengl.scenes import Scene, new_name, time_once
from tests.mesa import INTEL_JOB_NS, IRIS, LLVMPIPE, under

ONE_JOB = pytest.approx(INTEL_JOB_NS, abs=1)


@pytest.mark.parametrize("es", [False, True])
@under(IRIS)
def test_each_draw_takes_its_thousand_ticks(es):
    with OpenGL.headless(es=es) as gl, Timestamps() as stamps:
        scene = Scene(gl.context)
        assert [stamps.mark(), scene.draw(), stamps.mark(), stamps.mark()] == [0, None, 1, 2]
        scene.draw()
        stamps.mark()
        timings = stamps.poll(wait=True)
        assert timings.marks.tolist() == [0, 1, 2, 3]
        assert np.diff(timings.times_ns).tolist() == [ONE_JOB, 0, ONE_JOB]
        assert not timings.disjoint


@pytest.mark.parametrize("es", [False, True])
@pytest.mark.parametrize("job", ["draw", "compute"])
@under(LLVMPIPE)
def test_llvmpipe_reports_the_work_and_not_its_last_tile(job, es):
    with OpenGL.headless(es=es, size=(1024, 1024)) as gl:
        work = getattr(Scene(gl.context, side=1024), job)
        time_once(gl, work)  # compiles
        shares = []
        for _ in range(3):
            began = time.perf_counter_ns()
            shares.append(time_once(gl, lambda: work(8)) / (time.perf_counter_ns() - began))
        assert 0.3 < max(shares) <= 1


@under(LLVMPIPE.but(GALLIUM_DRIVER="softpipe"))
def test_calibration_puts_real_timestamps_on_the_hosts_clock():
    with OpenGL.headless() as gl, gl.marker() as marker:
        pair = marker.calibrate()
        before = time.perf_counter_ns()
        marker.mark()
        after = time.perf_counter_ns()
        (device_ns,) = marker.poll(wait=True).times_ns
        assert before - pair.error_ns <= device_ns - pair.device_ns + pair.host_ns <= after + pair.error_ns


@under(IRIS.but(SIMULATED_I915_FIRST_TICK=str(int(2**36 * 0.0192) - 5500)))
def test_a_clock_of_36_bits_wraps_unseen():
    with OpenGL.headless() as gl, Timestamps() as stamps:
        scene = Scene(gl.context)
        for _ in range(10):
            stamps.mark()
            scene.draw()
        times_ns = stamps.poll(wait=True).times_ns
        assert times_ns[0] < 2**36 < times_ns[-1] < stamps.calibrate().device_ns < 2**36 + 10**6
        assert np.diff(times_ns).tolist() == [ONE_JOB] * 9


@under(IRIS)
def test_polling_gives_what_has_run_and_never_waits():
    with OpenGL.headless() as gl, gl.marker() as marker:
        scene, arrived = Scene(gl.context), []
        for frame in range(5):
            if frame == 3:
                os.environ["SIMULATED_I915_HUNG"] = "1"
            marker.mark()
            scene.draw()
            marker.mark()
            scene.gl.glFlush()
            with mock.patch.object(gl.context, "finish", side_effect=AssertionError("waited")):
                arrived += marker.poll(wait=False).marks.tolist()
                marker.calibrate()
        assert arrived in (list(range(4)), list(range(6)))  # the third frame may be a frame late
        del os.environ["SIMULATED_I915_HUNG"]


@under(IRIS)
def test_a_hung_gpu_is_an_error_within_the_deadline():
    with OpenGL.headless(deadline=0.2) as gl:
        scene = Scene(gl.context)
        os.environ["SIMULATED_I915_HUNG"] = "1"
        with pytest.raises(gg.DeviceError, match=r"within 0.2 s.*deadline=SECONDS"):
            time_once(gl, scene.draw)
        del os.environ["SIMULATED_I915_HUNG"]
        assert scene.live_queries() == []
        assert time_once(gl, scene.draw) == ONE_JOB


@under(IRIS)
def test_the_deadline_starts_again_while_work_keeps_finishing():
    with OpenGL.headless(deadline=0.01) as gl:
        steps = iter(range(1, 100))
        answers = [False] * 5 + [True]
        with mock.patch.object(gl.context, "_signalled", lambda _: time.sleep(0.02) or answers.pop(0)):
            gl.context.finish(lambda: next(steps))
        assert answers == []


@under(IRIS)
def test_disjoint_spoils_every_mark_that_was_in_flight():
    # Mesa never raises the flag, so the driver's answer is replaced.
    with OpenGL.headless(es=True) as gl, Timestamps(gl.context) as stamps:
        ask, flags = gl.context.integer, [1]
        stamps.mark()
        with mock.patch.object(stamps._queries, "_available", return_value=0):
            gl.context.integer = lambda name: (
                flags.pop() if name == native.GL_GPU_DISJOINT_EXT and flags else ask(name)
            )
            assert len(stamps.poll().marks) == 0
        assert stamps.poll(wait=True).disjoint
        stamps.mark()
        assert not stamps.poll(wait=True).disjoint


@under(IRIS)
def test_a_lost_context_gives_an_error_and_no_times():
    with OpenGL.headless() as gl:
        hot = gl.context.gl.hot
        gl.context.gl.hot = lambda name: (lambda *_: None) if "ui64v" in name else hot(name)
        with pytest.raises(gg.DeviceError, match="GPU reset"):
            time_once(gl, Scene(gl.context).draw)


@under(IRIS)
def test_a_bound_query_buffer_stays_bound_and_unwritten():
    with OpenGL.headless() as gl:
        scene = Scene(gl.context)
        buffer = new_name(scene.gl.glGenBuffers)
        scene.gl.glBindBuffer(native.GL_QUERY_BUFFER, buffer)
        assert time_once(gl, scene.draw) == ONE_JOB
        assert gl.context.integer(native.GL_QUERY_BUFFER_BINDING) == buffer
        assert scene.gl.glGetError() == 0


@under(IRIS)
def test_timing_works_inside_the_programs_own_timer_query():
    with OpenGL.headless() as gl:
        scene, elapsed, result = Scene(gl.context), 0x88BF, c_uint()
        (theirs,) = gl.context.new_queries(1)
        scene.gl.glBeginQuery(elapsed, theirs)
        assert time_once(gl, scene.draw) == ONE_JOB
        scene.gl.glEndQuery(elapsed)
        scene.gl.glGetQueryObjectuiv(theirs, native.GL_QUERY_RESULT, byref(result))
        assert result.value >= int(INTEL_JOB_NS)
        assert scene.live_queries() == [theirs]


@under(IRIS)
def test_marks_are_not_written_from_other_threads_or_into_other_contexts():
    with OpenGL.headless() as gl, gl.marker() as marker:
        marks = [marker.mark()]
        thread = threading.Thread(target=lambda: marks.append(marker.mark()))
        thread.start()
        thread.join()
        with OpenGL.headless() as other:
            marks.append(marker.mark())
            assert len(marker.poll(wait=False).marks) == 0
            assert Scene(other.context).live_queries() == []
            assert other.context.gl.glGetError() == 0
        assert [*marks, marker.mark()] == [0, -1, -1, 1]
        assert marker.poll(wait=True).marks.tolist() == [0, 1]


@under(IRIS)
def test_queries_are_reused_when_nobody_polls():
    queries._MANY_UNREAD = 128
    with OpenGL.headless() as gl, gl.marker() as marker:
        for _ in range(900):
            marker.mark()
        assert len(Scene(gl.context).live_queries()) < 300
        assert marker.poll(wait=True).marks.tolist() == list(range(900))


@under(LLVMPIPE.but(MESA_EXTENSION_OVERRIDE="-GL_EXT_disjoint_timer_query"))
def test_a_context_without_timestamps_names_the_extension():
    with OpenGL.headless(es=True) as gl, pytest.raises(gg.UnavailableError, match="disjoint_timer_query"):
        gl.marker()


@under(IRIS)
def test_a_clock_without_bits_is_refused():
    with OpenGL.headless() as gl:
        gl.context.gl.glGetQueryiv = lambda *_: None
        with pytest.raises(gg.UnavailableError, match="GL_QUERY_COUNTER_BITS is 0"):
            gl.marker()


@under(IRIS)
def test_marks_in_a_context_that_was_destroyed_count_as_lost():
    gl = OpenGL.headless()
    with gl.marker() as marker:
        marker.mark()
        marker.mark()
        gl.close()
        assert marker.poll(wait=True).lost == 2
        assert marker.calibrate().host_ns > 0
