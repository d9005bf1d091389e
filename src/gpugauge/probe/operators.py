"""Has PyTorch tell the probe of each operator, with its inputs, and of each `record_function`.

PyTorch offers that only to C++, through at::RecordFunction. The probe is built without its headers, so the
few offsets that it needs are found here, by looking for known values while known operators run. Like `guest`,
this runs inside recorded programs, and imports only the standard library.
"""

from __future__ import annotations

import ctypes
import platform
import sys
from ctypes import c_bool, c_char_p, c_double, c_uint64, c_void_p
from typing import Any, Callable  # noqa: UP035 - Python 3.8

from .protocol import TorchLayout

_ADD_FOR_ALL = "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE"
_ADD_FOR_THREAD = "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE"
_REMOVE = "_ZN2at14removeCallbackEm"
_NAME_OF, _THIS_THREAD = "_ZNK2at14RecordFunction4nameEv", "_ZN2at14RecordFunction15currentThreadIdEv"
_FUNCTION, _BACKWARD_FUNCTION, _USER_SCOPE = 0, 1, 7  # at::RecordScope
_NONE = 2**64 - 1  # the sequence number and the debug handle of a RecordFunction without one
_FUNCTION_WORDS, _TENSOR_BYTES = 56, 200  # how far to look into a RecordFunction and a TensorImpl
_SIZES = (2, 3, 7)


class _Callback(ctypes.Structure):
    """at::RecordFunctionCallback."""

    _fields_ = (
        ("start", c_void_p),
        ("end", c_void_p),
        ("sampling", c_double),
        ("scopes", c_bool * 10),
        ("needs_inputs", c_bool),
        ("needs_others", c_bool * 5),
    )


def follow_operators(torch: Any, probe: ctypes.CDLL, torch_facts: dict[str, str]) -> Callable[[], None]:
    """Gives the function that stops it, and adds to `torch_facts` what a reader of the rows must know.

    Where PyTorch is built in a way that we do not know, its NVTX ranges serve.
    """
    layout = TorchLayout.in_dll(probe, "gg_torch")
    if layout.is_followed:  # for a recording around this one
        return lambda: None
    try:
        if sys.platform != "linux" or platform.machine() != "x86_64":
            raise LookupError("its callbacks are known only on x86-64 Linux")
        library = ctypes.CDLL(torch._C.__file__)  # its symbols include those of libtorch_cpu
        found, dtypes = _find_layout(torch, library, probe)
    except (LookupError, AttributeError, OSError) as error:
        print(
            f"gpugauge: PyTorch's operators are recorded without shapes or forward lines: {error}.",
            file=sys.stderr,
        )
        return _follow_through_nvtx(torch)
    found.is_followed = True
    ctypes.memmove(ctypes.byref(layout), ctypes.byref(found), ctypes.sizeof(found))
    torch_facts["dtypes"] = " ".join(f"{number}:{name}" for number, name in dtypes.items())
    handles = [
        _add(
            library,
            _ADD_FOR_ALL,
            probe.gg_operator_starts,
            probe.gg_operator_ends,
            _FUNCTION,
            _BACKWARD_FUNCTION,
        ),
        _add(library, _ADD_FOR_ALL, probe.gg_range_starts, probe.gg_range_ends, _USER_SCOPE),
    ]

    def stop() -> None:
        for handle in handles:
            library[_REMOVE](handle)
        layout.is_followed = False

    return stop


def _add(library: ctypes.CDLL, how: str, start: Any, end: Any, *scopes: int) -> c_uint64:
    callback = _Callback(ctypes.cast(start, c_void_p), ctypes.cast(end, c_void_p), 1.0)
    callback.needs_inputs = _FUNCTION in scopes
    for scope in scopes:
        callback.scopes[scope] = True
    return c_uint64(ctypes.CFUNCTYPE(c_uint64, _Callback)((how, library))(callback))


def _find_layout(torch: Any, library: ctypes.CDLL, probe: ctypes.CDLL) -> tuple[TorchLayout, dict[int, str]]:
    """Raises `LookupError` if something is not where it can be found."""

    def read(address: int, size: int) -> bytes:
        content = ctypes.create_string_buffer(size)
        return content.raw if probe.gg_peek(content, c_void_p(address), ctypes.c_size_t(size)) else b""

    def words(address: int, count: int) -> list[int]:
        return memoryview(read(address, 8 * count)).cast("Q").tolist()

    first, second = (torch.empty(_SIZES, dtype=torch.float32, device="cpu") for _ in range(2))
    layout = TorchLayout(*(ctypes.cast(library[name], c_void_p) for name in (_NAME_OF, _THIS_THREAD)))
    name_of = ctypes.CFUNCTYPE(c_char_p, c_void_p)((_NAME_OF, library))

    @ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p)  # type: ignore[untyped-decorator]
    def look(context: int, function: int) -> int:
        held = words(function, _FUNCTION_WORDS) if name_of(function) == b"aten::maximum" else []
        # The inputs are an address and a count. Each is a value and a tag, and the sequence number is before.
        for at in range(1, len(held) - 2):
            inputs = words(held[at], 4) if held[at + 1] == 2 and held[at - 1] == _NONE else []
            if inputs[::2] == [first._cdata, second._cdata] and _NONE in held[at + 2 :]:
                layout.sequence, layout.inputs, layout.tensor_tag = 8 * at - 8, 8 * at, inputs[1] % 2**32
                # A handle and a flag lie between the forward thread and the debug handle.
                layout.forward_thread = 8 * (held.index(_NONE, at + 2) - 3)
        c_void_p.from_address(context).value = None
        return context

    handle = _add(library, _ADD_FOR_THREAD, look, None, _FUNCTION)
    try:
        with torch.no_grad():
            torch.maximum(first, second)
    finally:
        library[_REMOVE](handle)

    tensors = {
        str(dtype).rpartition(".")[2]: torch.empty(0, dtype=dtype, device="cpu")
        for dtype in _plain_dtypes(torch)
    }
    # A tensor holds its rank, five sizes and five strides, its offset and count, and then its dtype.
    held = words(first._cdata, _TENSOR_BYTES // 8)
    ranks = [at for at in range(len(held) - 13) if tuple(held[at : at + 4]) == (len(_SIZES), *_SIZES)]
    if not (layout.inputs and ranks and held[ranks[0] + 12] == first.numel()):
        raise LookupError(f"version {torch.__version__} keeps them in an unknown way")
    layout.sizes, layout.dtype = 8 * ranks[0], 8 * (ranks[0] + 13)
    return layout, {words(each._cdata + layout.dtype, 1)[0] % 2**16: name for name, each in tensors.items()}


def _plain_dtypes(torch: Any) -> set[Any]:
    """Without those that PyTorch warns of, or that need more than a size to make."""
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return {
        each for each in dtypes if not str(each).startswith(("torch.q", "torch.complex32", "torch.bcomplex"))
    }


def _follow_through_nvtx(torch: Any) -> Callable[[], None]:
    """A range for each operator and `record_function`, on this thread and on autograd's."""
    if torch.autograd._profiler_enabled():
        return lambda: None
    emitter = torch.autograd.profiler.emit_nvtx()

    def without_synchronising(call: Callable[..., Any], *arguments: object) -> None:
        # emit_nvtx synchronises, which would make a context in a process that has none.
        synchronize, torch.cuda.synchronize = torch.cuda.synchronize, lambda *_: None
        try:
            call(*arguments)
        finally:
            torch.cuda.synchronize = synchronize

    without_synchronising(emitter.__enter__)
    return lambda: without_synchronising(emitter.__exit__, None, None, None)
