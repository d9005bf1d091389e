"""`gpugauge stop`."""

from gpugauge.cli.commands.start import Running, turn


def command(capture: Running) -> None:
    """Switch off the recording of a `gpugauge run --paused`, in all its processes."""
    turn(capture, on=False)
