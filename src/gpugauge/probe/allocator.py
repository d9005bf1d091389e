"""Follows PyTorch's caching allocator, and leaves snapshots of it in the collector's folder.

PyTorch calls no Python while it allocates, and none may run under its lock. So it keeps the history itself,
with the cheapest stacks that it has, and a thread passes that on now and then. Like `guest`, this runs inside
recorded programs, and imports only the standard library.
"""

from __future__ import annotations

import gc
import inspect
import marshal
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import methodcaller
from typing import Any

# A snapshot is in a file named by this, its process and its time, with dashes between.
SNAPSHOT = "memory"
# Should more happen between two snapshots, PyTorch drops the oldest.
MOST_EVENTS = 2_000_000
# Each snapshot also lists every live block, so with many blocks they are taken less often.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S, _WAIT_FOR_A_BLOCK_S = 1.0, 5.0, 0.002
_followers: list[Follower] = []
_is_observing = False


class Follower:
    """Tells of out-of-memory errors, and with `history` of every allocation, from `start` until `stop`."""

    def __init__(self, torch: Any, folder: str, history: bool) -> None:
        self._torch, self._folder, self._history = torch, folder, history
        self._pid = self._sent_ns = 0
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._set_history: Any = None  # PyTorch's own function, while the history is ours

    def start(self) -> None:
        """This does not start CUDA, which would keep the program from forking."""
        _followers.append(self)
        if hasattr(getattr(self._torch, "cuda", None), "_lazy_call"):
            self._torch.cuda._lazy_call(self._begin)

    def stop(self) -> None:
        self._stopped.set()
        _followers.remove(self)
        self._give_back(declined=False)

    def send(self) -> int:
        """Pass on what has happened since the last time, and give the number of blocks."""
        if os.getpid() != self._pid:  # CUDA has not started, or this is a forked child
            return 0
        with self._lock:
            if self._set_history is None:
                return 0
            # The garbage collector would look through the many dictionaries, and find no garbage.
            collects = gc.isenabled()
            gc.disable()
            try:
                return self._send_snapshot()
            except (RuntimeError, OSError):  # CUDA has faulted, or the disk is full
                return 0
            finally:
                if collects:
                    gc.enable()

    def _begin(self) -> None:
        """An error in here would become the program's, as CUDA starts."""
        global _is_observing  # PyTorch cannot remove an observer, so one serves all
        native, self._pid, self._sent_ns = self._torch._C, os.getpid(), time.perf_counter_ns()
        try:
            if self._stopped.is_set():
                return
            if native._cuda_getAllocatorBackend() != "native":
                return  # each allocation then goes to the driver, where the probe hears of it
            if not _is_observing:
                _is_observing = True
                native._cuda_attach_out_of_memory_observer(_on_out_of_memory)
            if self._history and native._cuda_isHistoryEnabled():
                self._write({"declined": True})
            elif self._history:
                self._take_over()
        except Exception as error:
            if self._history:
                print(f"gpugauge: PyTorch's allocations are not recorded. {error}", file=sys.stderr)

    def _take_over(self) -> None:
        def set_history_for_program(*arguments: Any) -> Any:
            """There is one history, and a program that asks for it must get it whole."""
            self._give_back(declined=True)
            return original(*arguments)

        original = self._set_history = self._torch._C._cuda_record_memory_history
        _in_one_go(self._restarts("all"))
        self._torch._C._cuda_record_memory_history = set_history_for_program
        self.send()
        threading.Thread(target=self._keep_sending, name="gpugauge memory", daemon=True).start()

    def _give_back(self, declined: bool) -> None:
        self.send()
        if self._end_history() and declined:
            self._write({"declined": True})

    def _end_history(self) -> bool:
        """Gives whether it was ours."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if self._set_history is None:
                return False
            _in_one_go(self._restarts(None))
            self._torch._C._cuda_record_memory_history, self._set_history = self._set_history, None
            return True

    def _restarts(self, enabled: str | None) -> list[Callable[[], object]]:
        """The calls that empty the history. Its stacks are Python's only, and frees have none."""
        known = inspect.signature(self._torch.cuda.memory._record_memory_history_impl).parameters
        later = {"clear_history": True, "compile_context": False, "global_record_annotations": False}
        options = [value for name, value in {**later, "skip_actions": []}.items() if name in known]
        # In older releases, only switching it off empties it.
        modes = [enabled] if "clear_history" in known else [None, enabled]
        return [
            partial(self._set_history, on, on and "alloc", "python", MOST_EVENTS, *options) for on in modes
        ]

    def _send_snapshot(self) -> int:
        """It empties the history too, and gives the number of blocks."""
        native = self._torch._C._cuda_memorySnapshot
        with _without_imports(self._torch):
            try:
                snapshot, *_ = _in_one_go([partial(native, None), *self._restarts("all")])
            except TypeError:  # older releases take no pool
                snapshot, *_ = _in_one_go([native, *self._restarts("all")])
        self._write(snapshot)
        return sum(len(segment["blocks"]) for segment in snapshot["segments"])

    def _keep_sending(self) -> None:
        wait_s = _SHORTEST_WAIT_S
        while not self._stopped.wait(wait_s) and self._set_history is not None:
            wait_s = min(max(self.send() * _WAIT_FOR_A_BLOCK_S, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)

    def _tell_failure(self, device: int, size: int, free_bytes: int) -> None:
        """With the history, the error is in it. The program may be about to die, so it goes out at once."""
        if self._set_history is not None:
            self.send()
            return
        frames, frame = [], sys._getframe(1).f_back
        while frame is not None:
            code = frame.f_code
            frames.append({"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name})
            frame = frame.f_back
        event = {"action": "oom", "size": size, "device_free": free_bytes, "time_us": time.time_ns() // 1000}
        self._write({"device_traces": [*[[]] * device, [{**event, "frames": frames}]]})

    def _write(self, snapshot: dict[str, Any]) -> None:
        """Its history runs from `from_ns` to `taken_ns`, on the clock of the probe."""
        now_ns = time.perf_counter_ns()
        snapshot.update(clock_offset_ns=now_ns - time.time_ns(), from_ns=self._sent_ns, taken_ns=now_ns)
        name, self._sent_ns = f"{SNAPSHOT}-{self._pid}-{now_ns}", now_ns
        hidden = os.path.join(self._folder, f".{name}")  # noqa: PTH118
        try:
            with open(hidden, "wb") as file:  # noqa: PTH123
                file.write(marshal.dumps(snapshot, 4))  # in half the time of a pickle
            os.replace(hidden, os.path.join(self._folder, name))  # noqa: PTH105, PTH118
        except FileNotFoundError:  # the collector has gone
            self._stopped.set()
            self._end_history()


def _on_out_of_memory(device: int, size: int, _limit: int, free_bytes: int) -> None:
    for follower in _followers:
        with suppress(Exception):  # the program must get PyTorch's error, and none of ours
            follower._tell_failure(device, size, free_bytes)


def _in_one_go(calls: list[Callable[[], Any]]) -> list[Any]:
    """No bytecode runs between these calls, so no other thread gets the GIL there, and allocates."""
    return list(map(methodcaller("__call__"), calls))


@contextmanager
def _without_imports(torch: Any) -> Iterator[None]:
    """A snapshot would import `torch._inductor`, which breaks an import of it on another thread."""

    def unless_ours(name: str) -> Any:
        if threading.get_ident() == ours:
            raise AttributeError(name)
        return import_lazily(name)

    ours, import_lazily = threading.get_ident(), torch.__getattr__
    torch.__getattr__ = unless_ours
    try:
        yield
    finally:
        torch.__getattr__ = import_lazily
