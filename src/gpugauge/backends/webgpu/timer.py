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

_TRANSFERS = {
    "clear_buffer": "memset",
    "copy_buffer_to_buffer": "copy",
    "copy_buffer_to_texture": "copy",
    "copy_texture_to_buffer": "copy",
    "copy_texture_to_texture": "copy",
}


class WebGPUTimer:
    """The timer of a measurement.

    On Metal, only passes can be timed. There a mark has the time at which the pass before it ended, or else
    that at which its submission's first pass began.
    """

    def __init__(self, device: Any, back_to_back: bool) -> None:
        self._device = device
        self._back_to_back = back_to_back
        self._writer = timestamps.Writer(device)
        self._transfers = {} if self._writer.needs_passes else _TRANSFERS
        self._slots = timestamps.Slots(device)
        self._axis = timestamps.tick_axis(device)
        self._submitted_ns: list[int] = []  # for each unread timestamp
        self._polled = 0  # marks
        self._mark_slots: list[int] = []  # of the marks since then
        self._encoder: Any = None
        self._open_pass: Any = None
        self._own: list[object] = []  # the encoder and its passes
        self._thread = get_ident()
        self._work: list[tuple[str, str]] = []  # name and kind
        self._work_marks: list[list[int]] = []  # the mark before it, and the slots of its start and its end

    def begin(self) -> tuple[object]:
        encoder = self._encoder = self._device.create_command_encoder()
        self._own = [encoder]
        # Set on this one object, so that it stays a GPUCommandEncoder for whatever it is passed to.
        for method, name in native.PASSES.items():
            setattr(encoder, method, functools.partial(self._timed_pass, getattr(encoder, method), name))
        for method, kind in self._transfers.items():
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
        if self._writer.needs_passes and self._open_pass is None:
            self._mark_slots.append(max(self._slots.used - 1, len(self._submitted_ns)))
        else:
            self._mark_slots.append(self._stamp(self._open_pass or self._encoder))
        return self._last_mark()

    def submit(self) -> None:
        if self._open_pass is not None:
            raise InputError("The workload left a pass open. Call its end() before returning.")
        encoder = self._encoder
        self.close()
        self._submitted_ns += [perf_counter_ns()] * (self._slots.used - len(self._submitted_ns))
        self._device.queue.submit([encoder.finish()])
        if not self._back_to_back:
            native.wait(self._device)

    def close(self) -> None:
        """Let go of the open submission. Its methods refer to it, so it would not be freed for a while."""
        if self._encoder is not None:
            for method in (*native.PASSES, *self._transfers, "finish"):
                delattr(self._encoder, method)
        if self._open_pass is not None:
            del self._open_pass.end
        self._encoder, self._open_pass, self._own = None, None, []

    def poll(self, wait: bool) -> Timings:
        times = self._axis.to_ns(self._slots.read(), np.array(self._submitted_ns), perf_counter_ns())
        marks = np.arange(len(self._mark_slots)) + self._polled
        # The marks of a last submission without any pass have no timestamp at all.
        marked_ns = np.append(times, times[-1] if len(times) else 0)[np.array(self._mark_slots, np.int64)]
        before, start, end = np.array(self._work_marks, np.int64).reshape(-1, 3).T
        each = np.arange(len(self._work))
        work = {
            "name": labels_by(each, lambda row: self._work[row][0]),
            "kind": labels_by(each, lambda row: self._work[row][1]),
            "start_ns": column(times[start]),
            "end_ns": column(times[end]),
            "mark": column(before),
        }
        self._polled += len(marks)
        self._work, self._work_marks, self._submitted_ns, self._mark_slots = [], [], [], []
        return Timings(marks, marked_ns, pa.table(work), disjoint=bool((times < times[:1]).any()))

    def _last_mark(self) -> int:
        return self._polled + len(self._mark_slots) - 1

    def _stamp(self, commands: Any) -> int:
        """Writes a timestamp, and gives the number of its slot."""
        self._writer.write(commands, self._slots.take())
        return self._slots.used - 1

    def _timed_pass(self, begin_pass: Callable[..., Any], name: str, **options: Any) -> Any:
        from_outside = self._writer.stamps_late or options.get("timestamp_writes") is not None
        if from_outside and self._writer.needs_passes:
            raise InputError(
                "On Metal a pass is timed by its timestamp_writes, so it cannot have your own too."
            )
        if not self._slots.fits_pair():
            self._stamp(self._encoder)
        marks = [self._last_mark(), self._slots.used, self._slots.used + 1]
        if from_outside:
            self._stamp(self._encoder)
        else:
            options["timestamp_writes"] = timestamps.pass_writes(*self._slots.take())
            self._slots.take()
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
        self._work_marks.append([self._last_mark(), start, self._stamp(self._encoder)])


def _refuse_finish(**_: object) -> None:
    raise InputError("The workload called finish() on its encoder. Only record into it: gpugauge submits it.")
