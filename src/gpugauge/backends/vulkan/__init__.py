"""Vulkan, and a class for the direct use of each kind of query.

Those come from `backend` on first use, so that the Vulkan layer can use a part of this package without numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpugauge.backends.vulkan.backend import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if not name[0].isupper() and name not in ("opened", "diagnose", "demo_workloads"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.backend"), name)


def current() -> None:
    """Always None, since Vulkan has no current context."""
