"""The probe: one small C library for the places where a driver calls us and Python may not run.

It needs no CUDA, Vulkan or Python headers to build. This module, `guest` and `scope_listener` run inside
recorded programs, so they import only the standard library.
"""

import ctypes
import functools
import os
from pathlib import Path

from gpugauge.model.errors import UnavailableError
from gpugauge.probe.build import LIBRARY
from gpugauge.probe.guest import PROBE_VARIABLE
from gpugauge.probe.protocol import VERSION


def library_path() -> Path:
    """Where the built library is. Raises `UnavailableError` if this installation has none."""
    if not LIBRARY.is_file():
        raise UnavailableError(
            "gpugauge was installed without its probe, which `gpugauge run` and CUDA need. It builds on "
            "Linux and Windows: install a C compiler, and then gpugauge again. In a checkout, run: make probe"
        )
    return LIBRARY


@functools.cache
def library() -> ctypes.CDLL:
    """The library, loaded into this process. Under `gpugauge run` it is that one's, so that there is one."""
    theirs = os.environ.get(PROBE_VARIABLE, "")
    probe = ctypes.CDLL(theirs if Path(theirs).is_file() else str(library_path()))
    if ctypes.c_uint32.in_dll(probe, "gg_version").value != VERSION:
        raise UnavailableError(
            "The gpugauge that this program imports and the one that runs it are releases that cannot work "
            "together. Install the same release for both."
        )
    return probe
