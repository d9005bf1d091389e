"""The buffers that CUPTI borrows and hands back full."""

import ctypes
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from ctypes import POINTER, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

# A small one holds about 4,800 kernels. CUPTI zeroes each on the launching thread, and each full one holds
# that thread up for a millisecond whatever its size. So only a program that fills them gets large ones.
_SMALL_BYTES, _LARGE_BYTES = 1 << 20, 4 << 20
_FILLED = 0.9
# Past this, CUPTI drops records and counts them, so that a stalled reader cannot use up the memory.
_MOST_BYTES = 1 << 30
_MOST_SPARE = 8
_READ_TOGETHER_BYTES = 16 << 20

_REQUEST = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_COMPLETE = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class Buffers:
    """CUPTI calls in from any thread while it holds its own locks, so the callbacks take none."""

    def __init__(self) -> None:
        self.callbacks = (_REQUEST(self._lend), _COMPLETE(self._receive))
        self._lent: dict[int, tuple[Words, int]] = {}
        self._full: deque[tuple[Words, int]] = deque()
        self._spare: defaultdict[int, deque[Words]] = defaultdict(lambda: deque(maxlen=_MOST_SPARE))
        self._filling = False
        self._abandoned: list[Words] = []

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        address[0], size[0], most_records[0] = None, 0, 0
        wanted_bytes = _LARGE_BYTES if self._filling else _SMALL_BYTES
        try:
            # Fresh pages would fault on the launching thread, which costs a tenth of the tracing itself.
            buffer = self._spare[wanted_bytes].pop()
        except IndexError:
            if self.unread_bytes() >= _MOST_BYTES:
                return
            buffer = np.empty(wanted_bytes // 8, np.uint64)
        start = buffer.ctypes.data
        self._lent[start] = (buffer, time.perf_counter_ns())
        address[0], size[0] = start, buffer.nbytes

    def _receive(self, context: int, stream: int, address: int, size: int, valid_bytes: int) -> None:
        if address in self._lent:
            self._full.append((self._lent[address][0], valid_bytes // 8))
            del self._lent[address]
            self._filling = valid_bytes > _FILLED * _SMALL_BYTES

    def full(self) -> Iterator[Words]:
        """The records of the buffers that have come back, several buffers at a time.

        Each numpy call on a reader's thread takes the GIL from the program anew, so calls should be few.
        """
        waiting = deque(self._full.popleft() for _ in range(len(self._full)))
        while waiting:
            taken, room_words = [], _READ_TOGETHER_BYTES // 8
            while waiting and room_words > 0:
                taken.append(waiting.popleft())
                room_words -= taken[-1][1]
            words = np.concatenate([buffer[:valid_words] for buffer, valid_words in taken])
            for buffer, _ in taken:
                self._spare[buffer.nbytes].append(buffer)
            yield words

    def any_back(self) -> bool:
        return bool(self._full)

    def unread_bytes(self) -> int:
        return sum(buffer.nbytes for buffer, _ in (*self._lent.copy().values(), *self._full.copy()))

    def oldest_loan_ns(self) -> int:
        """Every record made before this time has been handed back."""
        now = time.perf_counter_ns()
        return min((since for _, since in self._lent.copy().values()), default=now)

    def abandon(self) -> None:
        """Give up on buffers that went to another client. They stay allocated, as CUPTI may still write."""
        self._abandoned += [buffer for buffer, _ in self._lent.values()]
        self._lent.clear()
