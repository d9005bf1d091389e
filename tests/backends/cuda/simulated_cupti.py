"""Activity buffers in CUPTI's layout, for the code between the driver and the capture."""

import ctypes
import time

import numpy as np

from gpugauge.backends.cuda.calls import Detail
from gpugauge.backends.cuda.layouts import STRUCT_OF, Kind, layouts
from gpugauge.backends.cuda.records import decode, joined

RELEASE = "13.0"
_texts = {}


def address_of(text):
    return ctypes.addressof(_texts.setdefault(text, ctypes.create_string_buffer(text.encode())))


def records(kind, count=1, **fields):
    made = np.zeros(count, layouts(RELEASE)[STRUCT_OF[kind]])
    for name, value in fields.items():
        made[name] = address_of(value) if isinstance(value, str) else value
    words = made.view(np.uint64).reshape(count, -1)
    words[:, 0] |= np.uint64(kind)
    return words.ravel()


def kernels(count=1, name="kernel", **fields):
    return records(Kind.CONCURRENT_KERNEL, count, name=name, **fields)


class Listener:
    """Hands over the buffers that a test has put in `waiting`."""

    def __init__(self, detail=Detail.LAUNCHES):
        self.detail = detail
        self.waiting = []
        self.complete_until_ns = 0
        self.stuck_since_ns = None

    def unread_bytes(self):
        return sum(buffer.nbytes for buffer in self.waiting)

    def take(self, wait, patience_s):
        self.complete_until_ns = self.stuck_since_ns or time.perf_counter_ns()
        return joined([decode(self.waiting.pop(0), RELEASE) for _ in range(len(self.waiting))])
