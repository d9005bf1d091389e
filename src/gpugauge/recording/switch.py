"""Switches the processes of a `gpugauge run` on and off, through files in its capture.

Files reach every host that shares the capture. Each run has a folder, which holds `on` while it should
record, and `recording` or `paused` once all its processes do that.
"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpugauge.capture.outputs import live_root
from gpugauge.model.errors import InputError

_POLL_S = 0.025
_RUNS, _STATES = ".runs", ("paused", "recording")
# A process may first have to wait for the work that it has launched.
_PATIENCE_S = 15.0


class Switch:
    def __init__(self, root: Path, run: str) -> None:
        self._folder = root / _RUNS / run

    @contextmanager
    def created(self, on: bool) -> Iterator["Switch"]:
        self._folder.mkdir(parents=True)
        try:
            self.turn(on)
            self.report(on)
            yield self
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
            with suppress(OSError):  # another host's run is still going
                self._folder.parent.rmdir()

    def turn(self, on: bool) -> None:
        if on:
            (self._folder / "on").touch()
        else:
            (self._folder / "on").unlink(missing_ok=True)

    def is_on(self) -> bool:
        return (self._folder / "on").exists()

    def report(self, on: bool) -> None:
        """Say that the run's processes have followed the switch."""
        with suppress(OSError):
            (self._folder / _STATES[on]).touch()
            (self._folder / _STATES[not on]).unlink(missing_ok=True)

    def lags(self, on: bool) -> bool:
        """Whether its processes have yet to follow the switch."""
        return (self._folder / _STATES[not on]).exists()


def turn_all(root: Path, on: bool) -> int:
    """Switch every run of a capture and wait for its processes. Gives how many runs did not follow."""
    switches = [
        Switch(live, run.name) for live in {root, live_root(root)} for run in (live / _RUNS).glob("*")
    ]
    if not switches:
        raise InputError(
            f"Nothing is running for {root}. "
            f"Start the program with: gpugauge run --paused -o {root} -- COMMAND"
        )
    for switch in switches:
        switch.turn(on)
    deadline = time.monotonic() + _PATIENCE_S
    while (lagging := sum(switch.lags(on) for switch in switches)) and time.monotonic() < deadline:
        time.sleep(_POLL_S)
    return lagging
