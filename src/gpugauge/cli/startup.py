"""Speeds up a process that runs one command and ends. Programs that it starts inherit none of this."""

import atexit
import ctypes
import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
# For glibc's `mallopt`: the size from which a block is mapped by itself, and how much free memory is kept.
_MALLOC_OPTIONS = {-3: 32 << 20, -1: 64 << 20}


class _WithoutPandas(PathFinder):
    """Arrow and DuckDB import pandas wherever they find it, which doubles the time of a small command."""

    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return None if fullname == "pandas" else super().find_spec(fullname, path, target)


def hasten() -> None:
    # Dask would warn that the client lacks a package that its workers have.
    if not any(word.startswith("--cluster") for word in sys.argv):
        sys.meta_path[:] = [_WithoutPandas if finder is PathFinder else finder for finder in sys.meta_path]
    # Importing makes many objects and no garbage, and what is left at the end needs no collecting.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # Otherwise the memory of one chunk's arrays goes back to the system, and is faulted in for the next.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, size in _MALLOC_OPTIONS.items():
            mallopt(option, size)
