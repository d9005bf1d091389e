"""A hook passes on 16 integers or pointers, so no hooked function may take more, or any float."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpugauge.probe import library_path

LIST = """
import sys
from gpugauge.layers.{} import calls
print(*(name for name in sys.stdin.read().split() if calls.hook_for({}name.encode())))
"""
HEADERS = {
    "vulkan": ["vulkan/vulkan_core.h", "vulkan/vulkan_beta.h"],
    "opengl": [
        "GL/gl.h",
        "GL/glext.h",
        "GLES2/gl2ext.h",
        "GL/glx.h",
        "GL/glxext.h",
        "EGL/egl.h",
        "EGL/eglext.h",
    ],
}


@pytest.mark.parametrize(
    ("api", "expected"),
    [
        ("vulkan", {"vkCmdDraw", "vkCmdWaitEvents", "vkCmdBeginRenderingKHR", "vkQueueSubmit2"}),
        (
            "opengl",
            {"glClear", "glBlitNamedFramebuffer", "glMultiDrawElementsIndirect", "glXSwapIntervalEXT"},
        ),
    ],
)
def test_hooked_functions_take_only_what_a_hook_passes_on(api, expected, tmp_path):
    text = "".join(Path("/usr/include", header).read_text() for header in HEADERS[api])
    declared = dict(re.findall(r"\b((?:vk|gl|egl)[A-Z]\w*) ?\(([^()]*)\);", text))
    libpython = "libc.so.6"  # nothing of it is called
    settings = {"PROBE": library_path(), "FOLDER": tmp_path, "LIBPYTHON": libpython, "COUNTERS": "overview"}
    hooked = subprocess.run(
        [sys.executable, "-c", LIST.format(api, "None, " * (api == "opengl"))],
        input=" ".join(declared),
        env={f"GPUGAUGE_LAYER_{name}": str(value) for name, value in settings.items()},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.split()
    assert expected < set(hooked)
    assert len(hooked) < 256
    floats = re.compile(r"(float|double|clamp[fd]) \w+$")
    for name in hooked:
        parameters = [parameter.strip() for parameter in declared[name].split(",")]
        assert len(parameters) <= 16, name
        assert not any(map(floats.search, parameters)), name
