"""Programs that others wrote, in a window or without."""

import sys
import textwrap

import pytest

import gpugauge as gg
from tests.mesa import LAVAPIPE, LLVMPIPE, run_python

WGPU = """
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    set_instance_extras(backends=["Vulkan"], flags=["Debug"])  # only Debug passes labels on
    device = wgpu.gpu.request_adapter_sync().request_device_sync()
    view = device.create_texture(size=(8, 8, 1), format="rgba8unorm", usage="RENDER_ATTACHMENT").create_view()
    data = device.create_buffer(size=4, usage="COPY_SRC")
    for _ in range(5):
        encoder = device.create_command_encoder()
        encoder.push_debug_group("scene")
        target = {"view": view, "load_op": "clear", "store_op": "store"}
        encoder.begin_render_pass(label="sky", color_attachments=[target]).end()
        encoder.pop_debug_group()
        device.queue.submit([encoder.finish()])
    device.queue.read_buffer(data)
"""


def test_vkcube_through_the_command_line(display, tmp_path):
    cube = ["vkcube", "--c", "30", "--width", "32", "--height", "24"]
    driver = LAVAPIPE.but(DISPLAY=display)
    done = run_python(
        driver, "-m", "gpugauge", "run", "--counters", "-o", "a.gauge", "--", *cube, cwd=tmp_path
    )
    assert "29 frames" in done.stderr
    assert "step" not in done.stderr.lower()
    assert "render pass 1 (32×24)" in done.stderr
    info = run_python(driver, "-m", "gpugauge", "info", "a.gauge", cwd=tmp_path).stdout
    assert all(fact in info for fact in ("vkcube", "Vulkan 1.", "llvmpipe", "32 × 24, 32 bits"))

    assert gg.open(tmp_path / "a.gauge").sources[0].devices[0].uuid  # although it asks for Vulkan 1.0
    (cube,) = [
        (one.value, one.low, one.high, one.count, one.per)
        for one in gg.open(tmp_path / "a.gauge").summary().frame_counters
        if one.counter == "vertices_submitted" and not one.render_pass
    ]
    assert cube == (36, 36, 36, 29, "frame")


@pytest.mark.parametrize(
    ("program", "api", "variables"),
    [
        ("glmark2", "OpenGL", {}),
        ("glmark2", "OpenGL", {"__GLX_VENDOR_LIBRARY_NAME": "mesa"}),
        ("glmark2", "OpenGL", {"LD_PRELOAD": "libjemalloc.so.2"}),  # as in browsers, `free` is not libc's
        ("glmark2-es2", "OpenGL ES", {}),
    ],
)
def test_glmark2(record, display, program, api, variables):
    command = [program, "--size", "32x24", "-b", "clear:nframes=10", "-b", "effect2d:nframes=10"]
    recorded = record(LLVMPIPE, command, DISPLAY=display, **variables)
    source = recorded.source
    assert "glmark2 Score" in recorded.output
    assert (source.api, source.resolution, source.frames, source.lost) == (api, (32, 24), 18, 0)
    assert recorded.sql("select count(distinct frame) from work where end_ns > start_ns") == [(18,)]


def test_a_context_of_opengl_es_2_gets_no_error_from_us(record, display):
    command = ["glmark2-es2", "--size", "8x8", "-b", "clear:nframes=5"]
    recorded = record(LLVMPIPE, command, DISPLAY=display, MESA_GLES_VERSION_OVERRIDE="2.0", MESA_DEBUG="1")
    assert "GL_INVALID" not in recorded.output
    assert (recorded.source.api_version, recorded.source.frames) == ("2.0", 4)


def test_ffmpegs_vulkan_filters_give_the_same_pictures(record):
    filters = "format=rgba,hwupload,gblur_vulkan,hwdownload,format=rgba"
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-init_hw_device",
        "vulkan",
        "-f",
        "lavfi",
        "-i",
        "testsrc=d=0.2:s=32x32",
    ]
    command += ["-vf", filters, "-f", "md5", "-"]
    recorded = record(LAVAPIPE, command)
    assert recorded.output.startswith("MD5=")
    assert recorded.output == record(LAVAPIPE, command, GPUGAUGE_LAYER_DISABLE_VULKAN="1").output
    assert (recorded.source.program, recorded.source.lost) == ("ffmpeg", 0)
    assert recorded.counts("submission")["submission"] >= 3 * 5  # up, filter and down for each picture


@pytest.mark.parametrize(
    "driver", [LLVMPIPE, pytest.param(None, marks=pytest.mark.gpu)], ids=["lavapipe", "gpu"]
)
def test_an_unmodified_wgpu_program(record, driver, tmp_path):
    (tmp_path / "draw.py").write_text(textwrap.dedent(WGPU))
    recorded = record(driver, [sys.executable, tmp_path / "draw.py"])
    assert recorded.counts("pass", "scope") == {"scene/sky": 5}
    assert (recorded.source.program, recorded.source.lost) == ("draw.py", 0)
