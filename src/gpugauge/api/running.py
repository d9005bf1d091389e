"""`gpugauge run`, apart from its printing."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpugauge.capture import layout
from gpugauge.capture.host import local_source
from gpugauge.capture.outputs import Output, Target, live_capture
from gpugauge.model.errors import InputError
from gpugauge.recording.launching import KILLED, check_environment, run_program
from gpugauge.recording.settings import Options, Window
from gpugauge.recording.stretch import no_work_reason


def run(command: Sequence[str], target: Target, options: Options, window: Window) -> tuple[int, Output]:
    """Gives the program's exit status, and what became of the capture."""
    if shutil.which(command[0]) is None:
        hint = f" Try: gpugauge run -- python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]} is not a program that can be run.{hint}")
    check_environment()
    with live_capture(target) as output:
        root = output.stage
        status = run_program(command, root, options, window)
        if not any((root / layout.SOURCES).glob("*.json")):
            _explain_silence(root, Path(command[0]).name, killed=status > KILLED)
    return status, output


def _explain_silence(root: Path, program: str, killed: bool) -> None:
    source = local_source("recording")
    source.id, source.program, source.pid, source.processes = layout.new_id(), program, None, []
    source.records, source.no_work_reason, source.complete = 0, no_work_reason(), not killed
    with suppress(OSError):  # a full disk must not hide the program's status
        layout.write_source(root, source)
