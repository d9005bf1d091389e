"""`gg.record`."""

import atexit
import sys
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self

from gpugauge.backends.protocols import Backend, Marking
from gpugauge.capture.outputs import Output, Target, live_capture, target_of
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.probe.build import LIBRARY
from gpugauge.recording.settings import Options, parse_keep

if TYPE_CHECKING:
    from gpugauge.api.capture import Capture
    from gpugauge.api.summary import Summary


class _Recorder(Protocol):
    def prepared(self) -> AbstractContextManager[None]:
        """Raises whatever keeps a recording from starting, before there is a capture to leave behind."""

    def recording_into(self, root: Path) -> AbstractContextManager[None]: ...


class Recording:
    """A context manager that records while it is entered. Afterwards it gives its capture."""

    def __init__(self, target: Target, recorder: _Recorder) -> None:
        self._target, self._recorder = target, recorder
        self._output: Output | None = None
        self._running = ExitStack()
        self._used = False

    @property
    def path(self) -> Path:
        """The capture. A name that was left to gpugauge is chosen when the block is entered."""
        return (self._output or self._target).path

    def __enter__(self) -> Self:
        if self._used:
            raise InputError("A recording can be entered once. Call gg.record again, with append=True.")
        self._used = True
        with ExitStack() as running:
            running.enter_context(self._recorder.prepared())
            self._output = running.enter_context(live_capture(self._target))
            running.enter_context(self._recorder.recording_into(self._output.stage))
            self._running = running.pop_all()
        atexit.register(self.__exit__)  # a block that is never left, as in a daemon thread, ends in order too
        return self

    def __exit__(self, *_: object) -> None:
        atexit.unregister(self.__exit__)
        self._running.close()
        if self._output and self._output.note:
            print(f"gpugauge: {self._output.note}", file=sys.stderr)

    def open(self) -> "Capture":
        from gpugauge.api.capture import open

        if self._output and self._output.discarded:
            raise NoWorkError(self._output.note)
        return open(self.path)

    def summary(self) -> "Summary":
        return self.open().summary()


def record(
    path: str | PathLike[str] | None = None,
    on: Backend | None = None,
    *,
    api: bool = False,
    torch: bool = False,
    frame_on: str | None = None,
    light: bool = False,
    counters: bool = False,
    memory: bool = False,
    keep: str | timedelta | None = None,
    append: bool = False,
    force: bool = False,
) -> Recording:
    """Stream this process's GPU work, scopes and frames into a capture: `with gg.record("train.gauge"):`.

    on: a graphics device. Without one, all CUDA work is traced.
    api: keep every host call into CUDA. torch: give work its PyTorch operator, shapes and dtypes.
    frame_on: a pattern for the kernel or scope that ends a frame, instead of `gg.frame()`.
    light: cost a little less, and go without submit times, stacks, scopes, frames and waits.
    counters: sample the GPU's main counters. memory: record allocations of GPU memory, with their lines.
    keep: hold only the latest window, such as "10min".
    append: add to an existing capture, as ranks do to share one. force: replace it.
    """
    target = target_of(path, "recording.gauge", force=force, append=append)
    keep_ns = parse_keep("keep=", keep)
    if isinstance(on, Marking) and (api or torch or frame_on or light or counters or memory):
        raise InputError(
            "api, torch, frame_on, light, counters and memory are for CUDA. On a graphics device, call "
            "gg.frame(), or read counters with `gpugauge run --counters`."
        )
    options = Options(api, torch, frame_on, light, counters, (), keep_ns, memory)
    return Recording(target, _recorder(on, options))


def _recorder(on: Backend | None, options: Options) -> _Recorder:
    """Each is imported only here: a program whose collector does the writing has no need of Parquet."""
    if isinstance(on, Marking):
        from gpugauge.recording.scope_recorder import GraphicsRecorder

        return GraphicsRecorder(on, options)
    if on is not None and getattr(on, "name", None) != "cuda":
        raise InputError(f"on= takes gg.CUDA(), gg.OpenGL(), gg.Vulkan(...) or gg.WebGPU(...); got {on!r}.")
    if not LIBRARY.is_file():
        from gpugauge.backends.cuda import driver
        from gpugauge.recording.scope_recorder import ScopeRecorder

        if not driver.is_installed():
            return ScopeRecorder(options)
    from gpugauge.recording.attaching import ProbeRecorder

    return ProbeRecorder(options)
