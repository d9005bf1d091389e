"""C programs to record. GPUGAUGE_TEST_PROGRAMS names a folder of built ones, where headers are lacking."""

import functools
import os
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path

HERE = Path(__file__).parent
_BUILDS = {
    "vulkan": ("vulkan.c", "-lvulkan"),
    "vulkan-window": ("vulkan.c", "-DWINDOW", "-lvulkan", "-lxcb"),
    "opengl": ("opengl.c", "-lEGL", "-lOpenGL"),
}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="graphics-programs-")


def built(name):
    path = Path(os.environ.get("GPUGAUGE_TEST_PROGRAMS") or _folder().name, name)
    if not path.exists():
        source, *flags = _BUILDS[name]
        subprocess.run(["cc", "-O1", "-Wall", HERE / source, "-o", path, "-pthread", *flags], check=True)
    return path


def vulkan(scene, *numbers, window=False):
    shader = HERE / "spin.spv" if scene == "spin" else files("gpugauge.backends.vulkan") / "scramble.spv"
    return [built("vulkan-window" if window else "vulkan"), shader, scene, *numbers]


def opengl(scene, *numbers, es=False):
    return [built("opengl"), "es" if es else "gl", scene, *numbers]
