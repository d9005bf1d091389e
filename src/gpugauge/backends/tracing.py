"""What a graphics back end gives a recording: marks in the user's own commands."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

from gpugauge.backends.protocols import Timings
from gpugauge.model.source import ClockPair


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


# Is given a pass's label as it begins, and gives the function to call with its two marks when it has ended.
PassListener = Callable[[str], Callable[[int, int], None]]


@runtime_checkable
class SeesPasses(Protocol):
    """A marker that times the program's labelled passes by itself, once it has a listener."""

    on_pass: PassListener | None


@runtime_checkable
class Marking(Protocol):
    def marker(self) -> AbstractContextManager[Marker]: ...
