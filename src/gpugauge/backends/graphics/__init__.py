"""What the OpenGL, Vulkan and WebGPU back ends share. The layers use it too, so it needs no numpy."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from ctypes import c_char_p, c_void_p
from typing import Any, Self, TypeVar

from gpugauge.model.errors import UnavailableError

T = TypeVar("T")

# The longest wait for a GPU. Operating systems reset one long before this, but a software driver can be slow.
DEADLINE_S = 120.0
# A sleep would take longer than a short wait does.
_SPIN_S = 5e-4


class Closing:
    """Leaving its `with` block closes it."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class WarmCache:
    """The base of the graphics timers and collectors."""

    def clear_cache(self) -> None:
        raise UnavailableError("OpenGL, Vulkan and WebGPU have no way to clear the GPU's caches.")


def wait_for(fetch: Callable[[], T | None], seconds: float) -> T | None:
    """Calls `fetch`, ever more slowly, until it gives neither None nor False. After `seconds`, gives None."""
    began = time.perf_counter()
    while (found := fetch()) is None or found is False:
        if (waited_s := time.perf_counter() - began) > seconds:
            return None
        if waited_s > _SPIN_S:
            time.sleep(min(waited_s / 50, 1e-3))
    return found


def library_at(function: Any) -> str:
    """The path of the loaded library that holds a ctypes function, or an address."""
    address = ctypes.cast(function, c_void_p)
    if sys.platform == "win32":
        module, path, by_address = c_void_p(), ctypes.create_unicode_buffer(32768), 4
        ctypes.windll.kernel32.GetModuleHandleExW(by_address, address, ctypes.byref(module))
        ctypes.windll.kernel32.GetModuleFileNameW(module, path, len(path))
        return path.value
    found = (c_char_p * 4)()  # a Dl_info, which begins with the path
    ctypes.CDLL(None).dladdr(address, found)
    return os.fsdecode(found[0] or b"")
