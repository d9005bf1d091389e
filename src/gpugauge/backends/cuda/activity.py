"""The one stream of CUPTI activity records in a process, shared by all who listen.

A measurement inside another, or inside a recording, is simply one more listener.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import byref, c_size_t
from dataclasses import replace

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.buffers import Buffers
from gpugauge.backends.cuda.calls import Detail, change_detail
from gpugauge.backends.cuda.cupti_ownership import another_client, tenancy, traces_kernels
from gpugauge.backends.cuda.layouts import Kind, layouts
from gpugauge.backends.cuda.library import cupti
from gpugauge.backends.cuda.names import keep_texts
from gpugauge.backends.cuda.records import Records, decode, joined
from gpugauge.model.errors import DeviceError

_FORCED = 1
_POLL_S = 0.002
_RECENT_LOAN_NS = 400_000_000
_TRANSFERS = (Kind.MEMCPY, Kind.MEMSET, Kind.MEMCPY2)


class Listener:
    def __init__(self, hub: "_Hub", detail: Detail, nvtx: bool, serial: bool) -> None:
        self.detail = detail
        self.nvtx = nvtx
        self.serial = serial
        self.kernels = True
        self.inbox: list[Records] = []
        # Every record made before this time has been taken.
        self.complete_until_ns = 0
        self._hub = hub

    def want_kernels(self, wanted: bool) -> None:
        """Even serial tracing lengthens a kernel, so it is off while counters run."""
        with self._hub.lock:
            self.kernels = wanted
            self._hub.switch()

    def unread_bytes(self) -> int:
        return self._hub.buffers.unread_bytes()

    def take(self, wait: bool, patience_s: float = 0.0) -> Records:
        """What has ended, with times on the clock of `time.perf_counter_ns`.

        `wait` gives all that was launched. It synchronises for that, but only after `patience_s`.
        """
        with self._hub.lock:
            self.complete_until_ns = self._hub.deliver(wait, patience_s)
            taken, self.inbox = self.inbox, []
        return joined(taken)


class _Hub:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.buffers = Buffers()
        self._listeners: list[Listener] = []
        self._kinds: set[Kind] = set()
        self._detail = Detail.WORK
        self._tenancy = ExitStack()
        self._clock_offset_ns = 0

    def add(self, listener: Listener) -> None:
        with self.lock:
            if not self._listeners:
                self._move_in()
            elif listener.serial:
                self.deliver(wait=True)
            self._listeners.append(listener)
            self.switch()

    def remove(self, listener: Listener) -> None:
        with self.lock:
            if listener not in self._listeners:
                return
            if listener.serial:
                with suppress(DeviceError):
                    self.deliver(wait=True)
            self._listeners.remove(listener)
            self.switch()
            if not self._listeners:
                self._move_out()

    @contextmanager
    def forking(self) -> Iterator[None]:
        """A child can start CUDA if its parent has not. It can trace only if it inherits no running CUPTI."""
        with self.lock:
            if not self._listeners or driver.device_count():
                yield
                return
            self.deliver(wait=False)
            listeners, self._listeners = self._listeners, []
            for records in (each for listener in listeners for each in listener.inbox):
                keep_texts(records.markers["name"])
            self.switch()
            self._move_out()
            # This is known to crash beside live contexts, but here there are none.
            cupti().call("cuptiFinalize")
            yield
            self._listeners = listeners
            self._move_in()
            self.switch()

    def _move_in(self) -> None:
        layouts(cupti().release)
        self._clock_offset_ns = self._tenancy.enter_context(tenancy())
        cupti().call("cuptiActivityRegisterCallbacks", *self.buffers.callbacks)

    def _move_out(self) -> None:
        with self._tenancy:
            # Nothing may stay with CUPTI, which would call into Python even while that exits.
            cupti().functions.cuptiActivityFlushAll(_FORCED)
            for _ in self.buffers.full():
                pass
            self.buffers.abandon()
            _dropped()

    def switch(self) -> None:
        """Trace what the listeners want, and no more."""
        kinds = set()
        if self._listeners:
            serial = any(listener.serial for listener in self._listeners)
            kinds = {Kind.KERNEL if serial else Kind.CONCURRENT_KERNEL, *_TRANSFERS}
            kinds |= {Kind.MARKER for listener in self._listeners if listener.nvtx}
            kinds -= {Kind.KERNEL for listener in self._listeners if not listener.kernels}
        for kind in self._kinds - kinds:
            self._kinds.remove(kind)
            cupti().functions.cuptiActivityDisable(kind)
        # Calls are traced first and until last, so that no work comes without the record of its launch.
        detail = max((listener.detail for listener in self._listeners), default=Detail.WORK)
        change_detail(self._detail, detail)
        self._detail = detail
        for kind in kinds - self._kinds:
            cupti().call("cuptiActivityEnable", kind)
            self._kinds.add(kind)

    def deliver(self, wait: bool, patience_s: float = 0.0) -> int:
        """Hand finished records to the listeners, and give the time before which none is missing."""
        # A flush holds up the program. One that fills buffers has them come back unasked.
        recent = time.perf_counter_ns() - self.buffers.oldest_loan_ns() < _RECENT_LOAN_NS
        if wait or not (recent and self.buffers.any_back()):
            self._flush(wait, patience_s)
        complete_until_ns = self.buffers.oldest_loan_ns()
        release = cupti().release
        records = joined([decode(words, release) for words in self.buffers.full()])
        records = replace(records, lost=records.lost + _dropped())
        if self._clock_offset_ns:
            _shift(records, self._clock_offset_ns)
        # Kernels that were replayed one at a time for their counters are no part of anyone's timeline.
        for listener in [each for each in self._listeners if each.serial] or self._listeners:
            listener.inbox.append(records)
        return complete_until_ns

    def _flush(self, wait: bool, patience_s: float) -> None:
        # A plain flush closes the open buffers, and gives back those whose work has all ended.
        asked_ns = time.perf_counter_ns()
        cupti().call("cuptiActivityFlushAll", 0)
        deadline_ns = asked_ns + 1e9 * patience_s
        while wait and self.buffers.oldest_loan_ns() < asked_ns and time.perf_counter_ns() < deadline_ns:
            time.sleep(_POLL_S)
            cupti().call("cuptiActivityFlushAll", 0)
        for flag in (0, _FORCED):
            if wait and self.buffers.oldest_loan_ns() < asked_ns:
                driver.synchronise_all()
                cupti().call("cuptiActivityFlushAll", flag)
        stolen = wait and self.buffers.oldest_loan_ns() < asked_ns
        if stolen or (Kind.CONCURRENT_KERNEL in self._kinds and not traces_kernels()):
            raise another_client()


def _dropped() -> int:
    count = c_size_t()
    cupti().functions.cuptiActivityGetNumDroppedRecords(None, 0, byref(count))
    return count.value


def _shift(records: Records, offset_ns: int) -> None:
    work, calls = records.work, records.calls
    for times in (work["start"], work["end"], calls["start"], calls["end"]):
        times[times > 0] += offset_ns
    records.markers["time"] += offset_ns


_hub = _Hub()
_forks: list[ExitStack] = []


def _before_fork() -> None:
    fork = ExitStack()
    try:
        fork.enter_context(_hub.forking())
    finally:
        _forks.append(fork)


def _start_afresh() -> None:
    # The child has the parent's locks but not its threads. `_forks` keeps the old hub's callbacks alive.
    global _hub
    _hub = _Hub()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _forks.pop().close(), after_in_child=_start_afresh
    )


@contextmanager
def listen(
    detail: Detail = Detail.LAUNCHES, *, nvtx: bool = False, serial: bool = False
) -> Iterator[Listener]:
    """Trace kernels, copies and memsets inside the block.

    `serial` is for counter passes: kernels run one at a time, without the instructions that concurrent
    tracing adds to them, and only this listener hears of them.
    """
    hub = _hub
    listener = Listener(hub, detail, nvtx, serial)
    try:
        hub.add(listener)
        yield listener
    finally:
        if hub is _hub:
            hub.remove(listener)
