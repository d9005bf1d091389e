"""Makes the feed that a program without a graphics device gets."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.calls import Detail
from gpugauge.backends.cuda.tracer import tracing
from gpugauge.recording.reasons import NO_CUDA_WORK, NO_DRIVER
from gpugauge.recording.traced_feed import TracedFeed


def cuda_feed(api: bool, frame_on: str | None, light: bool) -> TracedFeed:
    if not driver.is_installed():
        return host_feed(frame_on, NO_DRIVER, light)
    detail = Detail.WORK if light else Detail.EVERYTHING if api else Detail.LAUNCHES
    return TracedFeed(tracing(detail), frame_on, NO_CUDA_WORK, light)


def host_feed(frame_on: str | None, reason: str, light: bool) -> TracedFeed:
    return TracedFeed(nullcontext(), frame_on, reason, light)


@contextmanager
def torch_operators() -> Iterator[None]:
    """PyTorch puts an NVTX range around each operator and `record_function` of this thread and autograd's."""
    import torch

    emitter = torch.autograd.profiler.emit_nvtx()
    _without_synchronising(torch, emitter.__enter__)
    try:
        yield
    finally:
        _without_synchronising(torch, lambda: emitter.__exit__(None, None, None))


def _without_synchronising(torch: Any, call: Any) -> None:
    # emit_nvtx synchronises, which would make a context in a process that has none.
    synchronize, torch.cuda.synchronize = torch.cuda.synchronize, lambda *_: None
    try:
        call()
    finally:
        torch.cuda.synchronize = synchronize
