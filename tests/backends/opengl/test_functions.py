import ctypes
import os
from ctypes import byref, c_uint

import pytest

import gpugauge as gg
from gpugauge.backends.opengl import GLError, OpenGL, native
from tests.backends.opengl.scenes import Scene, new_name, run_round, time_once
from tests.mesa import IRIS, under


def draw_into_nothing(gl):
    gl.glBindFramebuffer(native.GL_DRAW_FRAMEBUFFER, new_name(gl.glGenFramebuffers))
    gl.glClear(native.GL_COLOR_BUFFER_BIT)
    gl.glBindFramebuffer(native.GL_DRAW_FRAMEBUFFER, 0)


MISTAKES = {
    native.GL_NO_ERROR: lambda gl: None,
    native.GL_INVALID_ENUM: lambda gl: gl.glEnable(1),
    native.GL_INVALID_VALUE: lambda gl: gl.glViewport(0, 0, -1, -1),
    native.GL_INVALID_OPERATION: lambda gl: gl.glBindVertexArray(999),
    native.GL_INVALID_FRAMEBUFFER_OPERATION: draw_into_nothing,
}


@pytest.mark.parametrize("es", [False, True])
@pytest.mark.parametrize("extension", ["GL_INTEL_performance_query", "GL_AMD_performance_monitor"])
@under(IRIS)
def test_the_programs_pending_error_is_still_pending_afterwards(extension, es):
    with OpenGL.headless(es=es, extension=extension) as gl:
        scene = Scene(gl.context)
        for code, mistake in MISTAKES.items():
            mistake(scene.gl)
            gl.describe()
            time_once(gl, scene.draw)
            with gl.collector(["GPU Core Clocks", "primitives_generated"]) as collector:
                assert run_round(collector, scene.draw).values["GPU Core Clocks"][0] > 0
            assert [scene.gl.glGetError(), scene.gl.glGetError()] == [code, 0]
            assert gl.context.integer(native.GL_DRAW_FRAMEBUFFER_BINDING) == 0


@under(IRIS)
def test_an_error_of_the_workload_is_not_taken_for_ours():
    with OpenGL.headless() as gl, gl.collector(["GPU Core Clocks"]) as collector:
        scene = Scene(gl.context)
        run_round(collector, lambda: scene.gl.glEnable(1))
        assert scene.gl.glGetError() == native.GL_INVALID_ENUM


@under(IRIS)
def test_our_error_names_the_call_and_code_and_leaves_only_theirs():
    with OpenGL.headless() as gl:
        gl.context.gl.glEnable(1)
        expected = r"glEndPerfMonitorAMD failed with GL_INVALID_VALUE \(0x0501\)"
        with pytest.raises(GLError, match=expected) as raised, gl.context.checked("glEndPerfMonitorAMD"):
            gl.context.gl.glEndPerfMonitorAMD(c_uint(99))
        assert (raised.value.call, raised.value.code) == ("glEndPerfMonitorAMD", native.GL_INVALID_VALUE)
        assert [gl.context.gl.glGetError(), gl.context.gl.glGetError()] == [native.GL_INVALID_ENUM, 0]


@under(IRIS)
def test_the_debug_callback_hears_of_an_error_once():
    with OpenGL.headless() as gl:
        scene, heard = Scene(gl.context), []
        callback = ctypes.CFUNCTYPE(None, c_uint, c_uint)(lambda source, kind: heard.append(kind))
        scene.gl.glEnable(native.GL_DEBUG_OUTPUT)
        scene.gl.glDebugMessageCallback(callback, byref(c_uint()))
        scene.gl.glEnable(1)
        gl.catalogue()
        assert heard.count(0x824C) == 1  # GL_DEBUG_TYPE_ERROR
        assert scene.gl.glIsEnabled(native.GL_DEBUG_OUTPUT)


@under(IRIS)
def test_an_error_that_cannot_be_put_back_is_told():
    with OpenGL.headless() as gl:
        Scene(gl.context).gl.glPopDebugGroup()
        with pytest.raises(gg.DeviceError, match=r"GL_STACK_UNDERFLOW .* was pending"):
            gl.catalogue()


@under(IRIS)
def test_pyopengl_does_not_raise_our_error_as_the_programs():
    os.environ["PYOPENGL_PLATFORM"] = "egl"
    with OpenGL.headless() as gl:
        from OpenGL import GL

        GL.glFlush()
        with pytest.raises(GLError), gl.context.checked("glEndPerfMonitorAMD"):
            gl.context.gl.glEndPerfMonitorAMD(c_uint(99))
        GL.glFlush()
