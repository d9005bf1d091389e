"""OpenGL and OpenGL ES. The modules `timestamps`, `statistics`, `amd` and `intel` are for direct use.

Its other names come from `backend` on first use, so that the OpenGL layer can use a part of this package
without numpy, and `measure` can ask cheaply for the current context.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from gpugauge.backends.opengl.functions import current_window_system

if TYPE_CHECKING:
    from gpugauge.backends.opengl.backend import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if not name[0].isupper() and name not in ("opened", "diagnose", "demo_workloads"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.backend"), name)


def current() -> object:
    """A `gg.OpenGL` if this thread has a current context, and else None."""
    return import_module(f"{__name__}.backend").OpenGL() if current_window_system() else None
