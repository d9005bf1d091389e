"""`gpugauge start`, and what `gpugauge stop` shares with it."""

import sys
from pathlib import Path
from typing import Annotated

import typer

Running = Annotated[
    Path, typer.Argument(metavar="CAPTURE", help="The capture that `gpugauge run` is writing.")
]


def command(capture: Running) -> None:
    """Switch on the recording of a `gpugauge run --paused`, in all its processes."""
    turn(capture, on=True)


def turn(capture: Path, on: bool) -> None:
    from gpugauge.recording.switch import turn_all

    lagging = turn_all(capture, on)
    late = f" Runs that have not answered, and may have been killed: {lagging}." if lagging else ""
    print(f"Recording is {'on' if on else 'off'}.{late}", file=sys.stderr)
