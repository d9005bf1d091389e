"""OpenGL and OpenGL ES. The modules `timestamps`, `statistics`, `amd` and `intel` are for direct use."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from gpugauge.backends.opengl.backend import OpenGL
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.functions import GLError, current_window_system

if TYPE_CHECKING:
    from gpugauge.backends.protocols import Check

__all__ = ["Context", "GLError", "OpenGL", "current", "demo_workloads", "diagnose", "opened"]


def current() -> OpenGL | None:
    return OpenGL() if current_window_system() else None


def opened() -> OpenGL:
    return OpenGL.headless()


def diagnose() -> list["Check"]:
    from gpugauge.backends.opengl.diagnosis import checks

    return checks()


def demo_workloads(on: OpenGL) -> AbstractContextManager[Mapping[str, Callable[..., object]]]:
    from gpugauge.backends.opengl.demo import workloads

    return workloads(on.context)
