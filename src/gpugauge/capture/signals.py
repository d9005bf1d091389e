"""Lets clean-ups run when a process is told to end, so that it leaves no partial files."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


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
