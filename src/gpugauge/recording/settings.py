"""What `gpugauge run` tells the processes below it, through their environment."""

from typing import NamedTuple

from gpugauge.model.errors import InputError

VARIABLE = "GPUGAUGE_RUN"


class Settings(NamedTuple):
    capture: str
    run: str
    api: bool = False
    torch: bool = False
    frame_on: str | None = None
    light: bool = False


def check_options(api: bool, torch: bool, frame_on: str | None, light: bool) -> None:
    if light and (api or torch or frame_on):
        raise InputError(
            "A light recording traces no host calls, scopes or frames, so it cannot also keep API calls, "
            "PyTorch's operators or a pattern for frames. Choose one or the other."
        )
