"""As much of PyTorch as `--memory` touches. `empty(bytes)` gives an address, and `free` takes it back."""

import ctypes
import itertools
from pathlib import Path
from types import SimpleNamespace

CAPACITY = 1 << 30
__version__, version = "2.0", SimpleNamespace(cuda="13.0")
_blocks, _observers, _queued, _addresses = {}, [], [], itertools.count(1 << 40, CAPACITY)
_C = SimpleNamespace(
    __file__=str(Path(__file__).with_name("libc10_cuda.so")),
    _cuda_attach_out_of_memory_observer=_observers.append,
)
_library = ctypes.CDLL(_C.__file__)
_library.report.argtypes = [ctypes.c_long] * 3


def _used(_device=0):
    return sum(_blocks.values())


def empty(size):
    while _queued:
        _queued.pop()()
    if size > CAPACITY - _used():
        for observer in _observers:
            observer(0, size, CAPACITY, CAPACITY - _used())
        raise MemoryError
    _blocks[address := next(_addresses)] = size
    _library.report(address, size, _used())
    return address


def free(address):
    _library.report(address, -_blocks.pop(address), _used())


def reports():
    """How many reports PyTorch's own profiler has had."""
    return ctypes.c_int.in_dll(_library, "reports").value


cuda = SimpleNamespace(
    _lazy_call=lambda call: call() if _blocks else _queued.append(call),
    is_initialized=lambda: bool(_blocks),
    device_count=lambda: 1,
    get_allocator_backend=lambda: "native",
    memory_allocated=_used,
    memory_reserved=_used,
)
