"""`gg.record`."""

import sys
from contextlib import ExitStack
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self

from gpugauge.backends.protocols import Backend, Marking
from gpugauge.capture.host import local_source
from gpugauge.capture.outputs import Output, Target, live_capture, target_of
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.probe.build import LIBRARY
from gpugauge.recording.settings import Options, parse_keep

if TYPE_CHECKING:
    from gpugauge.api.capture import Capture
    from gpugauge.api.summary import Summary
    from gpugauge.recording.recorder import Feed


class Recording:
    """A context manager that records while it is entered. Afterwards it gives its capture."""

    def __init__(self, target: Target, what: "Options | Feed", keep_ns: int | None = None) -> None:
        """`what` is the options of a CUDA recording, or a feed that is written from this process."""
        self._target = target
        self._output: Output | None = None
        self._what, self._keep_ns = what, keep_ns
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
            self._start(running)
            self._running = running.pop_all()
        return self

    def _start(self, running: ExitStack) -> None:
        # The device comes first, so that a recording that cannot start leaves nothing.
        if isinstance(self._what, Options):
            from gpugauge.recording.attaching import check_cuda, recording_into

            check_cuda()
            self._output = running.enter_context(live_capture(self._target))
            running.enter_context(recording_into(self._output.stage, self._what))
            return
        # These load Parquet, which a program whose collector does the writing has no need of.
        from gpugauge.recording.recorder import Recorder
        from gpugauge.recording.writer import LiveWriter

        source = local_source("recording")
        source.keep_ns = self._keep_ns
        with ExitStack() as starting:
            self._what.start()
            starting.callback(self._what.release)
            self._output = running.enter_context(live_capture(self._target))
            sink = LiveWriter(self._output.stage, source)
            starting.pop_all()
        running.enter_context(Recorder(self._what, sink))

    def __exit__(self, *_: object) -> None:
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
    if isinstance(on, Marking):
        if api or torch or frame_on or light or counters or memory:
            raise InputError(
                "api, torch, frame_on, light, counters and memory are for CUDA. On a graphics device, call "
                "gg.frame(), or read counters with `gpugauge run --counters`."
            )
        from gpugauge.recording.marked_feed import MarkedFeed

        return Recording(target, MarkedFeed(on), keep_ns)
    if on is not None and getattr(on, "name", None) != "cuda":
        raise InputError(f"on= takes gg.CUDA(), gg.OpenGL(), gg.Vulkan(...) or gg.WebGPU(...); got {on!r}.")
    options = Options(api, torch, frame_on, light, counters, (), keep_ns, memory)
    if not LIBRARY.is_file():
        from gpugauge.backends.cuda import driver
        from gpugauge.recording.host_feed import HostFeed

        if not driver.is_installed():
            return Recording(target, HostFeed(options), keep_ns)
    return Recording(target, options)
