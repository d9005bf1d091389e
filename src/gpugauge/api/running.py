"""`gpugauge run`, apart from its printing."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpugauge.capture import layout
from gpugauge.capture.host import local_source
from gpugauge.capture.outputs import Output, Target, live_capture
from gpugauge.model.errors import InputError
from gpugauge.recording.launching import KILLED, Window, run_program
from gpugauge.recording.reasons import NOTHING_HEARD
from gpugauge.recording.settings import Settings, check_options


def run(
    command: Sequence[str],
    target: Target,
    window: Window,
    *,
    api: bool,
    torch: bool,
    frame_on: str | None,
    light: bool,
) -> tuple[int, Output]:
    """Gives the program's exit status, and what became of the capture."""
    if shutil.which(command[0]) is None:
        hint = f" Try: gpugauge run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]} is not a program that can be run.{hint}")
    if window.paused and window.delay_s:
        raise InputError("--paused waits for `gpugauge start`, and --delay for a time. Choose one.")
    check_options(api, torch, frame_on, light)
    with live_capture(target) as output:
        root = output.stage
        status = run_program(
            command, Settings(str(root), layout.new_id(), api, torch, frame_on, light), window
        )
        if not any((root / layout.SOURCES).glob("*.json")):
            _explain_silence(root, Path(command[0]).name, killed=status > KILLED)
    return status, output


def _explain_silence(root: Path, program: str, killed: bool) -> None:
    source = local_source("recording")
    source.id, source.program, source.pid, source.processes = layout.new_id(), program, None, []
    source.records, source.no_work_reason, source.complete = 0, NOTHING_HEARD, not killed
    with suppress(OSError):  # a full disk must not hide the program's status
        layout.write_source(root, source)
