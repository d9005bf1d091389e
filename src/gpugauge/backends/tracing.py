"""The protocols behind live recording: a stream of every dispatch, or marks in the user's own commands."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import pyarrow as pa

from gpugauge.backends.protocols import Timings
from gpugauge.columns.arrays import Ints
from gpugauge.model.source import ClockPair, Source


class Marker(Protocol):
    """Timestamps in commands that the user submits. Only the user's own threads call it."""

    def mark(self, commands: object = None) -> int:
        """Write a timestamp into `commands` (for OpenGL, the current context). Marks count up from 0.

        Gives -1, and writes nothing, where there is nothing to write into: that scope is the host's alone.
        """

    def poll(self, wait: bool) -> Timings:
        """The marks that have run since the last poll; called at each frame, and never stalls the device.

        A mark in a reused command buffer comes again for each run that is seen. Marks that were given up
        count as `lost`. With `wait`, at the end, it waits for what was submitted, up to a deadline.
        """

    def calibrate(self) -> ClockPair:
        """`time.perf_counter_ns` and the axis of `Timings.times_ns` at one moment.

        It is called at the start, at the end and about once a second. Where that would stall the device in
        mid-recording, it gives the last pair again.
        """


@runtime_checkable
class Marking(Protocol):
    def marker(self) -> AbstractContextManager[Marker]: ...


class Range(NamedTuple):
    """A named range on the host that the program told the driver of, as NVTX does."""

    name: str
    thread: int
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class Traced:
    """All times are on the clock of `time.perf_counter_ns`."""

    work: pa.Table
    launched_ns: Ints  # each row's submit time or, where that is unknown, the latest that it can be
    calls: pa.Table
    closed: Sequence[Range]
    still_open: Sequence[Range]
    # No work or range that is still to come was launched or opened before this.
    horizon_ns: int
    lost: int


class Tracer(Protocol):
    """Streams everything that the process launches."""

    def has_backlog(self) -> bool:
        """Whether so much waits that it should be drained before its time."""

    def drain(self, final: bool) -> Traced:
        """What has ended since the last call or, if `final`, all that was launched."""

    def readings(self) -> list[tuple[int, str, float]]:
        """Device, name and value of each present reading, for the `telemetry` table."""

    def describe(self, source: Source) -> None:
        """Fill in the API, and the devices that have been used."""
