"""Runs a command, and collects from all its processes into one capture."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from gpugauge.backends.cuda.control import CUDA_INJECTION, NVTX_INJECTION, driver_major, has_other_injection
from gpugauge.backends.cuda.library import cupti_candidates
from gpugauge.capture import layout
from gpugauge.model.errors import InputError
from gpugauge.probe import guest, library_path
from gpugauge.probe.channel import private_folder
from gpugauge.recording.collector import Collector
from gpugauge.recording.graphics.collector import GraphicsCollector
from gpugauge.recording.settings import Options, Window
from gpugauge.recording.switch import Switch

_BOOTSTRAP = Path(__file__).with_name("bootstrap")
_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
# The switch lies in the capture, which may be on shared storage.
_LOOK_EVERY_S = 0.05
KILLED = 128


def run_program(command: Sequence[str], root: Path, options: Options, window: Window) -> int:
    """Gives the program's exit status, which for a signal is 128 plus its number, as in a shell."""
    on = not window.paused and not window.delay_s
    with (
        private_folder() as folder,
        Switch(root, layout.new_id()).created(on) as switch,
        Collector(root, options, folder, on) as collector,
        closing(GraphicsCollector(root, folder, on, options.keep_ns)) as graphics,
    ):
        collector.pollers.append(graphics.poll)
        environment = _environment(folder, options) | graphics.environment(options.graphics_counters)
        child = subprocess.Popen(command, env=environment, close_fds=False)
        with _forwarding_signals(child):
            _collect(child, collector, switch, window)
            collector.finish()
    return KILLED - child.returncode if child.returncode < 0 else child.returncode


def check_environment() -> None:
    """Raise now whatever would keep a run from recording."""
    library_path()
    if has_other_injection():
        raise InputError(
            f"Another tool has put itself into CUDA programs, through {CUDA_INJECTION} or the like, and "
            "CUPTI serves only one. Run gpugauge without Nsight or compute-sanitizer around it."
        )


def _environment(folder: Path, options: Options) -> dict[str, str]:
    probe, major = str(library_path()), driver_major()
    return os.environ | {
        CUDA_INJECTION: probe,
        NVTX_INJECTION: probe,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_BOOTSTRAP), os.environ.get("PYTHONPATH")))),
        guest.COLLECTOR_VARIABLE: str(folder),
        guest.PROBE_VARIABLE: probe,
        guest.CUPTI_VARIABLE: "\n".join(cupti_candidates(major)),
        guest.DRIVER_VARIABLE: str(major),
        guest.TORCH_VARIABLE: "1" if options.torch else "",
        guest.MEMORY_VARIABLE: "1" if options.memory else "",
    }


def _collect(child: subprocess.Popen[bytes], collector: Collector, switch: Switch, window: Window) -> None:
    """Until the program ends: collect, keep the window, and pass on `gpugauge start` and `stop`."""
    looked_at = time.monotonic()
    turn_at = looked_at + window.delay_s if window.delay_s else None
    if collector.on and window.duration_s is not None:
        turn_at = looked_at + window.duration_s
    reported = None
    while child.poll() is None:
        collector.poll()
        if (now := time.monotonic()) - looked_at < _LOOK_EVERY_S:
            continue
        looked_at = now
        if turn_at is not None and now >= turn_at:
            switch.turn(not collector.on)
        if (on := switch.is_on()) != collector.on:
            collector.turn(on)
            # With --paused, the duration counts from each `gpugauge start`.
            turn_at = now + window.duration_s if on and window.duration_s is not None else None
        elif on != reported and collector.has_followed():
            switch.report(reported := on)


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    def forward(number: int, _frame: object) -> None:
        # A terminal sends these to the program as well, and a second Ctrl+C would cut its clean-up short.
        if not (signal.Signals(number).name in _FROM_THE_KEYBOARD and _in_the_foreground()):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    before = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_the_foreground() -> bool:
    if not hasattr(os, "tcgetpgrp"):
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
