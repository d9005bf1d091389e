"""Tells a recording what becomes of the program's encoders.

A timestamp spoils an encoder that has a pass open, and wgpu does not say whether it has. So for as long as a
recording lasts, wgpu's own methods are wrapped. That also reaches encoders that were made before it began.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from gpugauge.backends.webgpu import native
from gpugauge.model.errors import InputError

Call = functools.partial[Any]  # one of wgpu's own methods, with the program's arguments


class Watcher(Protocol):
    def begin_pass(self, encoder: Any, begin: Callable[..., Any], options: dict[str, Any]) -> Any:
        """Calls `begin(**options)`, perhaps with other options, and gives the pass."""

    def ended_pass(self, ended: Any) -> None: ...

    def finishing(self, encoder: Any) -> object:
        """Called before an encoder's `finish`. What it gives is kept alive as long as the command buffer."""


_watchers: dict[Any, Watcher] = {}  # by device
_wrapped = ExitStack()
_changing = threading.Lock()


@contextmanager
def watching(device: Any, watcher: Watcher) -> Iterator[None]:
    with _changing:
        if device in _watchers:
            raise InputError("This wgpu device is being recorded already. End that recording first.")
        if not _watchers:
            _wrap_methods()
        _watchers[device] = watcher
    try:
        yield
    finally:
        with _changing:
            del _watchers[device]
            if not _watchers:
                _wrapped.close()


def _wrap_methods() -> None:
    from wgpu.backends.wgpu_native import GPUCommandEncoder, GPUComputePassEncoder, GPURenderPassEncoder

    for method in native.PASSES:
        _wrap(GPUCommandEncoder, method, _begin_pass)
    _wrap(GPUCommandEncoder, "finish", _finish)
    _wrap(GPUComputePassEncoder, "end", _end_pass)
    _wrap(GPURenderPassEncoder, "end", _end_pass)


def _wrap(owner: type, name: str, watched: Callable[[Watcher, Any, Call], Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        call = functools.partial(original, self, *arguments, **options)
        watcher = _watchers.get(native.device_of(self))
        return call() if watcher is None else watched(watcher, self, call)

    setattr(owner, name, method)
    _wrapped.callback(setattr, owner, name, original)


def _begin_pass(watcher: Watcher, encoder: Any, call: Call) -> Any:
    return watcher.begin_pass(encoder, call, call.keywords)


def _end_pass(watcher: Watcher, ended: Any, call: Call) -> None:
    try:
        call()
    finally:
        watcher.ended_pass(ended)


def _finish(watcher: Watcher, encoder: Any, call: Call) -> Any:
    kept = watcher.finishing(encoder)
    buffer = call()
    buffer._gpugauge_keeps = kept
    return buffer
