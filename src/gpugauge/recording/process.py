"""One process of `gpugauge run`: follows the switch, and sees its recording through forks and exits."""

import atexit
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from gpugauge.backends.cuda import driver, nvtx
from gpugauge.capture.host import local_source
from gpugauge.capture.layout import new_id
from gpugauge.model.errors import GaugeError
from gpugauge.recording.cuda import cuda_feed, host_feed, torch_operators
from gpugauge.recording.reasons import FORKED
from gpugauge.recording.recorder import Recorder, tell
from gpugauge.recording.settings import Settings
from gpugauge.recording.sink import Sink
from gpugauge.recording.switch import POLL_S, Switch

# Work that waits for a dead rank never ends, and must not keep the process from exiting.
_PATIENCE_AT_EXIT_S = 10.0


class RecordedProcess:
    """Each stretch for which the switch is on becomes a source, so that a pause is never counted as idle."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._root = Path(settings.capture)
        self._switch = Switch(self._root, settings.run)
        self._cuda_is_usable = True
        self._started_cuda = False
        self._inherited: list[Recorder | None] = []
        self._torch = ExitStack()
        if driver.is_installed():
            nvtx.route_to_cupti()
        self._begin()
        atexit.register(self._end)
        self._exit, os._exit = os._exit, self._exit_at_once
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child
            )

    def follow_torch(self) -> None:
        if driver.is_installed():
            self._torch.enter_context(torch_operators())

    def _begin(self) -> None:
        self._name = new_id()
        self._lock = threading.RLock()
        self._forking = ExitStack()
        self._ending = threading.Event()
        self._recorder: Recorder | None = None
        self._on: bool | None = None
        self._follow()
        threading.Thread(target=self._watch, name="gpugauge switch", daemon=True).start()

    def _watch(self) -> None:
        while not self._ending.wait(POLL_S):
            self._follow()

    def _follow(self) -> None:
        with self._lock:
            on = self._switch.is_on()
            if on != self._on and not self._ending.is_set():
                self._on = on
                self._start() if on else self._stop()
                # A child that cannot use CUDA is often killed, and `start` would then wait for its answer.
                if self._cuda_is_usable:
                    self._switch.report(self._name, on)

    def _start(self) -> None:
        api, frame_on, light = self._settings.api, self._settings.frame_on, self._settings.light
        source = local_source("recording")
        feed = cuda_feed(api, frame_on, light) if self._cuda_is_usable else host_feed(frame_on, FORKED, light)
        try:
            feed.start()
        except GaugeError as error:
            tell(f"this process is not traced. {error}")
        else:
            self._recorder = Recorder(feed, Sink(self._root, source, lazy=True)).__enter__()

    def _stop(self, patience_s: float | None = None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            recorder.stop(patience_s)

    def _end(self) -> None:
        self._ending.set()
        if self._lock.acquire(timeout=_PATIENCE_AT_EXIT_S):
            try:
                self._stop(_PATIENCE_AT_EXIT_S)
                self._switch.report(self._name, None)
            finally:
                self._lock.release()

    def _exit_at_once(self, status: int) -> NoReturn:
        """multiprocessing ends its workers through `os._exit`, which skips every exit handler."""
        try:
            self._end()
        finally:
            self._exit(status)

    def _before_fork(self) -> None:
        self._forking.enter_context(self._lock)
        if self._recorder is not None:
            self._forking.enter_context(self._recorder.working)
        self._started_cuda = self._started_cuda or (driver.is_loaded() and driver.device_count() > 0)

    def _after_fork(self) -> None:
        self._forking.pop_all().close()

    def _in_child(self) -> None:
        self._cuda_is_usable = not self._started_cuda
        # Were the parent's recorder freed in here, it would call into a CUPTI that this process cannot use.
        self._inherited.append(self._recorder)
        self._begin()
