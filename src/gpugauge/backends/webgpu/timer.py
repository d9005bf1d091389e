"""Timing on WebGPU. The workload gets a real encoder, whose passes and copies time themselves."""

import functools
from collections.abc import Callable
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.backends.protocols import Timings
from gpugauge.backends.webgpu import native, timestamps
from gpugauge.columns.arrow import column, labels_by
from gpugauge.model.errors import InputError, UnavailableError

PASSES = {"begin_compute_pass": "compute pass", "begin_render_pass": "render pass"}
_TRANSFERS = {
    "clear_buffer": "memset",
    "copy_buffer_to_buffer": "copy",
    "copy_buffer_to_texture": "copy",
    "copy_texture_to_buffer": "copy",
    "copy_texture_to_texture": "copy",
}


class WebGPUTimer:
    """A mark is the number of its timestamp, counted through the life of the timer."""

    def __init__(self, device: Any, back_to_back: bool) -> None:
        self._device = device
        self._back_to_back = back_to_back
        self._writer = timestamps.Writer(device)
        self._slots = timestamps.Slots(device)
        self._axis = timestamps.tick_axis(device)
        self._submitted_ns: list[int] = []  # for each unread timestamp
        self._polled = 0
        self._encoder: Any = None
        self._open_pass: Any = None
        self._own: list[object] = []  # the encoder and its passes
        self._thread = get_ident()
        self._last_mark = -1
        self._work: list[tuple[str, str]] = []  # name and kind
        self._work_marks: list[list[int]] = []  # the mark before it, its start and its end

    def begin(self) -> tuple[object]:
        encoder = self._encoder = self._device.create_command_encoder()
        self._own = [encoder]
        # Set on this one object, so that it stays a GPUCommandEncoder for whatever it is passed to.
        for method, name in PASSES.items():
            setattr(encoder, method, functools.partial(self._timed_pass, getattr(encoder, method), name))
        for method, kind in _TRANSFERS.items():
            setattr(encoder, method, functools.partial(self._timed_transfer, getattr(encoder, method), kind))
        encoder.finish = _refuse_finish
        return (encoder,)

    def clear_cache(self) -> None:
        raise UnavailableError("WebGPU has no way to clear the GPU's caches.")

    def mark(self, commands: object = None) -> int:
        if self._encoder is None or (commands is None and get_ident() != self._thread):
            return -1  # another thread must not write into our encoder
        if commands is not None and commands is not self._open_pass and commands not in self._own:
            raise InputError(
                f"A scope was given commands={commands!r}, but only the encoder that the workload is given "
                "is timed. Record into that one, and name it or one of its passes, or leave commands= out."
            )
        self._last_mark = self._stamp(self._open_pass or self._encoder)
        return self._last_mark

    def submit(self) -> None:
        if self._open_pass is not None:
            raise InputError("The workload left a pass open. Call its end() before returning.")
        encoder = self._encoder
        self.close()
        self._submitted_ns += [perf_counter_ns()] * (self._slots.used - len(self._submitted_ns))
        self._device.queue.submit([encoder.finish()])
        if not self._back_to_back:
            native.poll(self._device, wait=True)

    def close(self) -> None:
        """Let go of the open submission. Its methods refer to it, so it would not be freed for a while."""
        if self._encoder is not None:
            for method in (*PASSES, *_TRANSFERS, "finish"):
                delattr(self._encoder, method)
        if self._open_pass is not None:
            del self._open_pass.end
        self._encoder, self._open_pass, self._own = None, None, []

    def poll(self, wait: bool) -> Timings:
        times = self._axis.to_ns(self._slots.read(), np.array(self._submitted_ns), perf_counter_ns())
        marks = np.arange(len(times)) + self._polled
        before, start, end = np.array(self._work_marks, np.int64).reshape(-1, 3).T
        each = np.arange(len(self._work))
        work = {
            "name": labels_by(each, lambda row: self._work[row][0]),
            "kind": labels_by(each, lambda row: self._work[row][1]),
            "start_ns": column(times[start - self._polled]),
            "end_ns": column(times[end - self._polled]),
            "mark": column(before),
        }
        self._polled += len(times)
        self._work, self._work_marks, self._submitted_ns = [], [], []
        return Timings(marks, times, pa.table(work), disjoint=bool((times < times[:1]).any()))

    def _next_number(self) -> int:
        return self._polled + self._slots.used

    def _stamp(self, commands: Any) -> int:
        number = self._next_number()
        self._writer.write(commands, self._slots.take())
        return number

    def _timed_pass(self, begin_pass: Callable[..., Any], name: str, **options: Any) -> Any:
        if not self._slots.fits_pair():
            self._stamp(self._encoder)
        marks = [self._last_mark, self._next_number(), self._next_number() + 1]
        from_outside = self._writer.lags or options.get("timestamp_writes") is not None
        if from_outside:
            self._stamp(self._encoder)
        else:
            (query_set, first), (_, last) = self._slots.take(), self._slots.take()
            options["timestamp_writes"] = {
                "query_set": query_set,
                "beginning_of_pass_write_index": first,
                "end_of_pass_write_index": last,
            }
        try:
            opened = self._open_pass = begin_pass(**options)
        except Exception:
            # The workload may go on, and reading a timestamp that nothing writes would never end.
            self._slots.used -= 0 if from_outside else 2
            raise
        self._own.append(opened)
        self._work.append((options.get("label") or name, "pass"))
        self._work_marks.append(marks)

        def end() -> None:
            del opened.end
            self._open_pass = None
            opened.end()
            if from_outside:
                marks[2] = self._stamp(self._encoder)

        opened.end = end
        return opened

    def _timed_transfer(
        self, transfer: Callable[..., Any], kind: str, *arguments: Any, **options: Any
    ) -> None:
        start = self._stamp(self._encoder)
        transfer(*arguments, **options)
        self._work.append((transfer.__name__, kind))
        self._work_marks.append([self._last_mark, start, self._stamp(self._encoder)])


def _refuse_finish(**_: object) -> None:
    raise InputError("The workload called finish() on its encoder. Only record into it: gpugauge submits it.")
