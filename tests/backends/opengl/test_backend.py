"""Finding, making and describing contexts."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p

import pytest

import gpugauge as gg
from gpugauge.backends import opengl
from gpugauge.backends.counting import Counting
from gpugauge.backends.opengl import OpenGL, functions
from gpugauge.backends.protocols import Backend, Marking
from tests.backends.opengl.scenes import Scene, run_round, time_once
from tests.mesa import IRIS, LLVMPIPE, RADEONSI, run_python, under


@pytest.fixture(scope="module")
def display():
    """An X server of our own, on a free display."""
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset", "-screen", "0", "320x240x24"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": LLVMPIPE.environment()}
    with subprocess.Popen(command, **options) as server:
        yield f":{int(server.stdout.readline())}"
        server.terminate()


def moderngl_egl():
    import moderngl

    return moderngl.create_context(standalone=True, backend="egl")


def moderngl_glx():
    import moderngl

    return moderngl.create_context(standalone=True)


def pyopengl_egl():
    os.environ["PYOPENGL_PLATFORM"] = "egl"
    from OpenGL import EGL

    display = EGL.eglGetPlatformDisplay(0x31DD, c_void_p(), None)  # surfaceless
    EGL.eglInitialize(display, None, None)
    EGL.eglBindAPI(EGL.EGL_OPENGL_API)
    context = EGL.eglCreateContext(display, EGL.EGLConfig(), EGL.EGL_NO_CONTEXT, None)
    EGL.eglMakeCurrent(display, EGL.EGL_NO_SURFACE, EGL.EGL_NO_SURFACE, context)


def pyopengl_glx():
    os.environ["PYOPENGL_PLATFORM"] = "glx"
    from OpenGL import GLX
    from OpenGL.raw.GLX._types import Display

    display = ctypes.CFUNCTYPE(ctypes.POINTER(Display), c_void_p)(
        ("XOpenDisplay", ctypes.CDLL("libX11.so.6"))
    )(None)
    config = GLX.glXChooseFBConfig(display, 0, None, ctypes.byref(ctypes.c_int()))[0]
    context = GLX.glXCreateNewContext(display, config, GLX.GLX_RGBA_TYPE, None, True)
    GLX.glXMakeContextCurrent(display, 0, 0, context)


def glfw_window():
    import glfw

    assert glfw.init()
    glfw.make_context_current(glfw.create_window(64, 64, "test", None, None))


MAKERS = {"moderngl_egl": "EGL", "moderngl_glx": "GLX", "pyopengl_egl": "EGL"}
MAKERS |= {"pyopengl_glx": "GLX", "glfw_window": "GLX"}


@pytest.mark.parametrize("maker", MAKERS)
@under(LLVMPIPE)
def test_the_programs_own_context_is_found_timed_and_counted(maker, display):
    os.environ["DISPLAY"] = display
    os.environ.pop("WAYLAND_DISPLAY", None)
    assert opengl.current() is None
    kept = globals()[maker]()
    gl = opengl.current()
    assert gl.context.system.name == MAKERS[maker]
    scene = Scene(gl.context)
    assert time_once(gl, scene.compute) > 0
    with gl.collector(["compute_shader_invocations"]) as collector:
        assert run_round(collector, scene.compute).values["compute_shader_invocations"].tolist() == [640]
    if MAKERS[maker] == "GLX":
        with pytest.raises(gg.UnavailableError, match="while a GLX context is current"):
            OpenGL.headless()
    gl.close()
    assert gl.context.is_current()
    del kept


@under(LLVMPIPE)
def test_moderngl_draws_in_a_headless_context():
    import moderngl

    with OpenGL.headless(size=(8, 4)) as gl:
        context = moderngl.get_context()
        assert time_once(gl, lambda: context.clear(1.0, 0.0, 0.0)) > 0
        assert context.screen.read() == b"\xff\0\0" * 32


def test_asking_for_the_current_context_loads_no_library():
    code = """
import sys
from gpugauge.backends import opengl
assert opengl.current() is None
assert not {"numpy", "pyarrow"} & set(sys.modules)
print(open("/proc/self/maps").read())
"""
    assert "GL" not in run_python(LLVMPIPE, "-c", code).stdout


@under(LLVMPIPE)
def test_without_a_current_context_the_error_says_what_to_do():
    with pytest.raises(gg.UnavailableError, match=r"No OpenGL context is current.*headless"):
        OpenGL()
    with OpenGL.headless() as gl:
        assert all(isinstance(gl, protocol) for protocol in (Backend, Counting, Marking))
        with ThreadPoolExecutor() as threads, pytest.raises(gg.UnavailableError, match="another thread"):
            threads.submit(gl.marker).result()
    with OpenGL.headless(), pytest.raises(gg.UnavailableError, match="it was closed"):
        gl.marker()


@under(LLVMPIPE)
def test_closing_brings_back_the_context_from_before():
    with OpenGL.headless() as outer:
        with OpenGL.headless(es=True) as inner:
            assert inner.api()[0] == "OpenGL ES" and not outer.context.is_current()
        assert outer.context.is_current() and outer.api()[0] == "OpenGL"
        inner = OpenGL.headless()
    inner.close()
    inner.close()
    assert opengl.current() is None


@pytest.mark.parametrize(
    "options", [{"device": 99}, {"size": (0, 1)}, {"size": 64}, {"deadline": 0}], ids=str
)
@under(LLVMPIPE)
def test_bad_options_are_refused_and_leave_no_context(options):
    with pytest.raises(gg.InputError, match=next(iter(options))):
        OpenGL.headless(**options)
    assert opengl.current() is None


@under(LLVMPIPE.but(__EGL_VENDOR_LIBRARY_FILENAMES="/nonexistent"))
def test_a_missing_driver_or_library_is_an_error_and_a_failed_check():
    with pytest.raises(gg.UnavailableError, match="libegl-mesa0"):
        opengl.opened()
    assert [check.ok for check in opengl.diagnose()] == [True, False]
    functions.EGL_LIBRARY = "libnonexistent.so"
    (check,) = opengl.diagnose()
    assert not check.ok and "libegl1" in check.found


@pytest.mark.parametrize(
    ("driver", "vendor_id", "counters"),
    [
        (LLVMPIPE, 0x10005, "the driver has neither"),
        (IRIS, 0x8086, "202 through GL_AMD_performance_monitor"),
        (RADEONSI, 0x1002, "15,735 through GL_AMD_performance_monitor"),
    ],
    ids=["llvmpipe", "iris", "radeonsi"],
)
@under("driver")
def test_each_device_is_described_diagnosed_and_runs_the_demo(driver, vendor_id, counters):
    assert any(counters in check.found and check.ok for check in opengl.diagnose())
    with opengl.opened() as gl, opengl.demo_workloads(gl) as workloads:
        device = gl.describe()
        assert (device.vendor_id, device.software) == (vendor_id, driver.name == "llvmpipe")
        assert device.driver.startswith("Mesa ")
        with gl.collector(["vertices_submitted"]) as collector:
            counted = run_round(collector, workloads["frame"]).values["vertices_submitted"].tolist()
        assert counted == ([0] if driver.name == "radeonsi" else [6])  # the shim runs nothing
        assert gl.context.gl.glGetError() == 0


@under(IRIS)
def test_doctor_says_how_to_get_intels_hidden_counters(tmp_path):
    os.environ["SIMULATED_I915_SYSFS"] = str(tmp_path)  # without its files, iris offers no metric set
    (failed,) = [check for check in opengl.diagnose() if not check.ok]
    assert "perf_stream_paranoid=0" in failed.remedy


@under(LLVMPIPE)
def test_an_egl_that_cannot_list_devices_still_gives_a_context():
    from gpugauge.backends.opengl import headless

    offers = headless._offers
    headless._offers = lambda egl, name: not name.startswith(b"EGL_EXT_device_") and offers(egl, name)
    assert headless.devices() == []
    with OpenGL.headless() as gl:
        assert gl.describe().software
