"""The text behind CUPTI's pointers and function numbers."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.layouts import Kind
from gpugauge.backends.cuda.library import cupti

_CALLBACK_DOMAINS = {Kind.DRIVER: 1, Kind.RUNTIME: 2}
# CUPTI does not say how many functions it knows. Release 13.5 numbers fewer than 1,000 in each domain.
_MOST_FUNCTIONS = 1200
_kept: dict[str, Any] = {}


def text_at(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace") if address else "unnamed"


def keep_texts(addresses: NDArray[np.uint64]) -> None:
    """Point each address at a copy of its text that outlasts CUPTI's."""
    distinct, which = np.unique(addresses, return_inverse=True)
    texts = map(text_at, distinct.tolist())
    copies = (_kept.setdefault(text, ctypes.create_string_buffer(text.encode())) for text in texts)
    addresses[:] = np.array([ctypes.addressof(copy) for copy in copies], np.uint64)[which]


@functools.lru_cache(maxsize=1 << 14)
def demangled(symbol: str) -> str:
    demangle = cpp_function("__cxa_demangle")
    if demangle is None or not symbol.startswith("_Z"):
        return symbol
    demangle.restype = ctypes.c_void_p
    address = demangle(symbol.encode(), None, None, None)
    if not address:
        return symbol
    name = text_at(address)
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return name


@functools.cache
def cpp_function(symbol: str) -> Any:
    """A function of GNU's C++ library, or None on a system without it."""
    try:
        return getattr(ctypes.CDLL("libstdc++.so.6"), symbol)
    except OSError:
        return None


@functools.cache
def api_functions(kind: int) -> dict[int, str]:
    """The driver's or the runtime's functions by number, without suffixes such as _v3020 and _ptsz."""
    get_name, name = cupti().functions.cuptiGetCallbackName, ctypes.c_char_p()
    return {
        number: name.value.decode().lstrip("_").partition("_")[0]
        for number in range(1, _MOST_FUNCTIONS)
        if get_name(_CALLBACK_DOMAINS[Kind(kind)], number, ctypes.byref(name)) == 0 and name.value
    }
