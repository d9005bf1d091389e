"""Guards for an output while it is written: locks against other writers, and clean-ups after a signal.

The system releases a lock when its process dies, so a killed writer blocks nobody.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# A process cannot test its own locks: it would be granted them, and lose them on closing the file.
_held_here: set[Path] = set()


@contextmanager
def holding(path: Path) -> Iterator[None]:
    """Keep a lock file that says that this process is writing."""
    owner = os.getpid()
    _held_here.add(path)
    try:
        with path.open("ab") as file:
            # Some shared file systems have no locks, and a recording must work on them all the same.
            with suppress(OSError):
                _lock(file, wait=True)
            yield
    finally:
        _held_here.discard(path)
        if os.getpid() == owner:
            path.unlink(missing_ok=True)


def is_held(path: Path) -> bool:
    """Whether a live writer holds this lock file. A killed writer's is removed."""
    if path.resolve() in _held_here:
        return True
    try:
        with path.open("r+b") as file:
            _lock(file, wait=False)
        path.unlink()
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


def _lock(file: BinaryIO, wait: bool) -> None:
    """On Windows, having a file open is enough: it cannot be removed."""
    if sys.platform != "win32":
        os.lockf(file.fileno(), os.F_LOCK if wait else os.F_TLOCK, 0)


def exit_on_signals() -> list[signal.Signals]:
    """Have SIGTERM and SIGHUP raise SystemExit, so that clean-ups run. Gives the signals that now do.

    A signal that the program handles or ignores itself is left alone.
    """
    if threading.current_thread() is not threading.main_thread():
        return []
    known = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in known if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, _terminate)
    return fatal


class _Terminated(SystemExit):
    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.number = number


def _terminate(number: int, _frame: object) -> None:
    raise _Terminated(number)


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Inside a user's program: clean up first, and then let the signal end it as it would have."""
    caught = exit_on_signals()
    try:
        try:
            yield
        finally:
            for number in caught:
                signal.signal(number, signal.SIG_DFL)
    except _Terminated as stop:
        if stop.number in caught:
            signal.raise_signal(stop.number)
        raise
