"""The probe: one small C library for the places where a driver calls us and Python may not run.

Every C file in this folder is part of it. It needs no CUDA, Vulkan or Python headers to build.
"""

import ctypes
import functools
from pathlib import Path

from gpugauge.model.errors import UnavailableError
from gpugauge.probe.build import LIBRARY


def library_path() -> Path:
    """Where the built library is. Raises `UnavailableError` if this installation has none."""
    if not LIBRARY.is_file():
        raise UnavailableError(
            "gpugauge was installed without its probe, which recording and CUDA measurements need. "
            "Install a C compiler, and then gpugauge again. In a checkout, run: make probe"
        )
    return LIBRARY


@functools.cache
def library() -> ctypes.CDLL:
    """The library, loaded into this process."""
    return ctypes.CDLL(str(library_path()))
