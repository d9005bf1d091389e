"""What a summary says of frames and steps. docs/analysis.md defines each figure."""

from typing import Literal

from msgspec import Struct

from gpugauge.analysis.distribution import Quantiles

# By gg.frame() or the trace's own marks, by --frame-on, or from the repetition in the work.
StepOrigin = Literal["marked", "pattern", "found"]
Cause = Literal["cpu", "gpu", "vsync", "unknown"]
# What sets the pace of frames. With "both", the CPU and the GPU wait for each other in turn.
Limit = Literal["gpu", "cpu", "sleep", "display", "both"]


class Contender(Struct, frozen=True, kw_only=True):
    """Another process that had the GPU during a frame."""

    pid: int | None
    name: str | None
    busy_ns: int


class Growth(Struct, frozen=True, kw_only=True):
    """The pass, label or command buffer that took longer in a stutter than in the frames around it."""

    kind: str
    name: str
    time_ns: int
    typical_ns: int


class Stutter(Struct, frozen=True, kw_only=True):
    frame: int  # `id` in the table `frames`
    start_ns: int
    time_ns: int
    typical_ns: int
    gpu_busy_ns: int | None
    cause: Cause
    others: list[Contender]
    grew: Growth | None = None


class FrameSummary(Struct, frozen=True, kw_only=True):
    """The frames of one swap chain, or the steps of one process."""

    pid: int | None
    process: str | None
    rank: int | None
    stream: str | None
    count: int
    time: Quantiles
    fps: float | None
    low_1_percent_fps: float | None
    gpu_busy: Quantiles | None
    dropped: int | None
    stutter_count: int
    stutter_ns: int  # by how much the stutters overran, together
    stutters: list[Stutter]  # the worst first
    origin: StepOrigin = "marked"
    steady_count: int | None = None  # of steps; frames of a swap chain have no start-up
    # Of the frames that reached the screen, with generated ones. The figures above are of rendered frames.
    displayed_count: int | None = None
    displayed_fps: float | None = None
    displayed_low_1_percent_fps: float | None = None
    cpu_busy_ns: int | None = None  # the median
    limit: Limit | None = None


class FrameCounter(Struct, frozen=True, kw_only=True):
    """A counter's mean over the frames in which it was read, with a 95% interval where there are two."""

    pid: int | None
    device: str
    scope: str | None  # with neither this nor `render_pass`, it is of the whole frame
    render_pass: str | None
    counter: str
    unit: str | None
    per: Literal["frame", "submission"]
    count: int
    value: float
    low: float | None
    high: float | None
