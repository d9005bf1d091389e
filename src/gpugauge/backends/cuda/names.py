"""The names of kernels."""

import ctypes
import functools
from typing import Any

from gpugauge.probe.keys import Keys

# Those of this process's own records. A collector has one set for each process that it reads.
own_keys = Keys()


def text_at(key: int) -> str:
    """The text behind a key in this process's own records: a kernel's mangled name, or a function's name."""
    return own_keys.text(key)


@functools.lru_cache(maxsize=1 << 14)
def demangled(symbol: str) -> str:
    demangle = _demangler()
    address = demangle(symbol.encode(), None, None, None) if demangle and symbol.startswith("_Z") else None
    if not address:
        return symbol
    name = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name


@functools.cache
def _demangler() -> Any:
    """That of GNU's C++ library, or None on a system without it."""
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    demangle.restype = ctypes.c_void_p
    return demangle


def function_name(text: str) -> str:
    """A function of the driver or the runtime, without suffixes such as _v2 and _ptsz."""
    return text.lstrip("_").partition("_")[0]
