"""Keeps a session from one measurement to the next, and gives it back once the program is idle.

Opening one takes as long as four passes. But while it is open, no other process can read the GPU's counters.
A plain timer would not do: closing synchronises the context, which would ruin a CUDA graph that the program
is capturing at that moment. A program that uses no CPU is not in the middle of that.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

from gpugauge.backends.cuda.control import before_restart
from gpugauge.model.errors import InputError

_IDLE_S = 0.5
# Of one core. Heartbeats and the driver's own threads stay well below it.
_IDLE_SHARE = 0.1


class _Closes(Protocol):
    def close(self) -> None: ...


T = TypeVar("T", bound=_Closes)


class Keeper(Generic[T]):
    _kept: tuple[T, threading.Event] | None

    def __init__(self, idle_s: float = _IDLE_S) -> None:
        self._idle_s = idle_s
        self._forget()
        atexit.register(self.release)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def keep(self, session: T) -> None:
        taken = threading.Event()
        with self._lock:
            self._kept = (session, taken)
        threading.Thread(target=self._watch, args=(taken,), name="gpugauge counters", daemon=True).start()

    def peek(self) -> T | None:
        return pair[0] if (pair := self._kept) else None

    def take(self) -> T | None:
        with self._lock:
            if self._kept is None:
                return None
            (session, taken), self._kept = self._kept, None
            taken.set()
            return session

    def release(self) -> None:
        with self._lock:
            if (session := self.take()) is not None:
                session.close()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._kept = None

    def _watch(self, taken: threading.Event) -> None:
        while not taken.is_set():
            used_s = time.process_time()
            taken.wait(self._idle_s)
            with self._lock:
                if not taken.is_set() and time.process_time() - used_s < _IDLE_SHARE * self._idle_s:
                    self.release()


_keeper: Keeper[Any] = Keeper()
_in_use = threading.Lock()
release, kept = _keeper.release, _keeper.peek
before_restart.append(release)


@contextmanager
def holding(terms: object, make: Callable[[], T], keep: bool = True) -> Iterator[T]:
    """The kept session if it has these `terms`, or else a new one in its place."""
    if not _in_use.acquire(blocking=False):
        raise InputError("Another measurement in this process is collecting counters. Run them one by one.")
    try:
        held = _keeper.take()
        if held is not None and held.terms != terms:
            held.close()
            held = None
        held = held or make()
        try:
            yield held
        except BaseException:
            held.close()  # it may be in mid-pass
            raise
        if keep:
            _keeper.keep(held)
        else:
            held.close()
    finally:
        _in_use.release()
