"""Switches the processes of a `gpugauge run` on and off, through files in its capture.

Files reach every process, on every host that shares the capture. Each run has a folder, which holds `on`
while it should record, and a file for each process that says whether it does.
"""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from gpugauge.capture.outputs import live_root
from gpugauge.model.errors import InputError

POLL_S = 0.05
_RUNS = ".runs"
# A process may first have to load CUPTI, or to wait for the work that it has launched.
_PATIENCE_S = 15.0


class Switch:
    def __init__(self, root: Path, run: str) -> None:
        self._folder = root / _RUNS / run

    def create(self, on: bool) -> None:
        self._folder.mkdir(parents=True)
        self.turn(on)

    def remove(self) -> None:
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

    def report(self, process: str, on: bool | None) -> None:
        """Say whether a process records, or with None that it is ending."""
        with suppress(OSError):
            if on is not None:
                (self._folder / f"{process}.{_state(on)}").touch()
            for other in {True, False} - {on}:
                (self._folder / f"{process}.{_state(other)}").unlink(missing_ok=True)

    def lagging(self, on: bool) -> int:
        return len(list(self._folder.glob(f"*.{_state(not on)}")))


def _state(on: bool) -> str:
    return "recording" if on else "paused"


def turn_all(root: Path, on: bool) -> int:
    """Switch every run of a capture and wait for its processes. Gives the number that did not follow."""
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
    while (lagging := sum(switch.lagging(on) for switch in switches)) and time.monotonic() < deadline:
        time.sleep(POLL_S / 2)
    return lagging
