"""The timer and the counters of `gg.measure`. The workload gets a real encoder, whose passes are watched."""

import functools
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from time import perf_counter_ns
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.backends.counting import Readings
from gpugauge.backends.graphics import WarmCache
from gpugauge.backends.protocols import Timings
from gpugauge.backends.webgpu import native, timestamps
from gpugauge.columns.arrow import column, labels_by
from gpugauge.model.errors import InputError

_TRANSFERS = {
    "clear_buffer": "memset",
    "copy_buffer_to_buffer": "copy",
    "copy_buffer_to_texture": "copy",
    "copy_texture_to_buffer": "copy",
    "copy_texture_to_texture": "copy",
}
# The pipeline statistics of wgpu, in the order in which a query gives them.
OFFERED = (
    "vertex_shader_invocations", "clipper_invocations", "clipper_primitives_out",
    "fragment_shader_invocations", "compute_shader_invocations",
)  # fmt: skip
_QUERIES_IN_SET = 256


class _Submitter(WarmCache):
    """Makes the encoder of each submission, and replaces some of its methods for as long as it is open.

    They are set on that one object, so that it stays a GPUCommandEncoder for whatever it is passed to.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._thread = device, get_ident()
        self._encoder: Any = None
        self._open_pass: Any = None
        self._replaced: list[str] = []

    def _new_encoder(self) -> tuple[object]:
        self._encoder = self._device.create_command_encoder()
        self._replace({"finish": None}, _refuse_finish)
        return (self._encoder,)

    def _replace(self, methods: Mapping[str, object], by: Callable[..., Any]) -> None:
        """`by` is called with wgpu's own method, that method's value in `methods`, and the arguments."""
        for method, value in methods.items():
            setattr(self._encoder, method, functools.partial(by, getattr(self._encoder, method), value))
            self._replaced.append(method)

    def _watch_pass(self, opened: Any, end: Callable[[], None]) -> Any:
        """Notes that a pass is open. When the workload ends it, `end` is called to do so."""

        def on_end() -> None:
            del opened.end
            self._open_pass = None
            end()

        self._open_pass, opened.end = opened, on_end
        return opened

    def _is_foreign(self, commands: object) -> bool:
        """Whether a scope must not write into our encoder, since none is open or it is on another thread."""
        return self._encoder is None or (commands is None and get_ident() != self._thread)

    def _submit(self) -> None:
        if self._open_pass is not None:
            raise InputError("The workload left a pass open. Call its end() before returning.")
        encoder = self._encoder
        self.close()
        self._device.queue.submit([encoder.finish()])

    def close(self) -> None:
        """Lets go of the open submission. Its methods refer to it, so it would not be freed for a while."""
        while self._replaced:
            delattr(self._encoder, self._replaced.pop())
        if self._open_pass is not None:
            del self._open_pass.end
        self._encoder = self._open_pass = None


class WebGPUTimer(_Submitter):
    """The timer of a measurement.

    On Metal, only passes can be timed. There a mark has the time at which the pass before it ended, or else
    that at which its submission's first pass began.
    """

    def __init__(self, device: Any, back_to_back: bool) -> None:
        super().__init__(device)
        self._back_to_back = back_to_back
        self._writer = timestamps.Writer(device)
        self._slots = timestamps.Slots(device)
        self._axis = timestamps.tick_axis(device)
        self._submitted_ns: list[int] = []  # for each unread timestamp
        self._polled = 0  # marks
        self._mark_slots: list[int] = []  # of the marks since then
        self._passes: list[object] = []  # of the open submission
        self._work: list[tuple[str, str]] = []  # name and kind
        self._work_marks: list[list[int]] = []  # the mark before it, and the slots of its start and its end

    def begin(self) -> tuple[object]:
        given = self._new_encoder()
        self._replace(native.PASSES, self._timed_pass)
        self._replace({} if self._writer.needs_passes else _TRANSFERS, self._timed_transfer)
        return given

    def mark(self, commands: object = None) -> int:
        if self._is_foreign(commands):
            return -1
        if commands not in (None, self._encoder, self._open_pass) and commands not in self._passes:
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
        self._submitted_ns += [perf_counter_ns()] * (self._slots.used - len(self._submitted_ns))
        self._submit()
        if not self._back_to_back:
            native.wait(self._device)

    def close(self) -> None:
        super().close()
        self._passes = []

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
            opened = begin_pass(**options)
        except Exception:
            # The workload may go on, and reading a timestamp that nothing writes would never end.
            self._slots.used -= 0 if from_outside else 2
            raise
        self._passes.append(opened)
        self._work.append((options.get("label") or name, "pass"))
        self._work_marks.append(marks)

        def end() -> None:
            opened.end()
            if from_outside:
                marks[2] = self._stamp(self._encoder)

        return self._watch_pass(opened, end)

    def _timed_transfer(
        self, transfer: Callable[..., Any], kind: str, *arguments: Any, **options: Any
    ) -> None:
        start = self._stamp(self._encoder)
        transfer(*arguments, **options)
        self._work.append((transfer.__name__, kind))
        self._work_marks.append([self._last_mark(), start, self._stamp(self._encoder)])


def _refuse_finish(*_: object, **_options: object) -> None:
    raise InputError("The workload called finish() on its encoder. Only record into it: gpugauge submits it.")


class StatisticsCollector(_Submitter):
    """Queries live inside passes, so each pass is a range, which is split at its scopes."""

    passes = 1

    def __init__(self, device: Any, names: Sequence[str]) -> None:
        from wgpu.backends.wgpu_native import extras

        super().__init__(device)
        self._extras, self._names = extras, [name for name in OFFERED if name in names]
        self._query_sets: list[Any] = []
        self._mark = 0
        self._dispatches: list[str] = []
        self._ranges: list[tuple[int, int]] = []  # the mark before each, and its dispatch

    def begin(self, pass_index: int) -> tuple[object]:
        return self._new_encoder()

    def start(self) -> None:
        self._mark, self._dispatches, self._ranges = 0, [], []
        self._replace(native.PASSES, self._counted_pass)

    def mark(self, commands: object = None) -> int:
        if self._is_foreign(commands):
            return -1
        self._mark += 1
        if self._open_pass is not None:
            self._extras.end_pipeline_statistics_query(self._open_pass)
            self._begin_range()
        return self._mark

    stop = _Submitter._submit

    def read(self) -> Readings:
        count = len(self._ranges)
        raw = native.read_queries(self._device, self._query_sets, count, 8 * len(self._names))
        values = np.frombuffer(raw, np.uint64).reshape(count, len(self._names))
        marks, owners = np.array(self._ranges, np.int64).reshape(count, 2).T
        by_name = dict(zip(self._names, values.T, strict=True))
        return Readings(marks, by_name, dispatches=self._dispatches, owners=owners)

    def _counted_pass(self, begin_pass: Callable[..., Any], name: str, **options: Any) -> Any:
        def end() -> None:
            self._extras.end_pipeline_statistics_query(opened)
            opened.end()

        opened = self._watch_pass(begin_pass(**options), end)
        self._dispatches.append(options.get("label") or name)
        self._begin_range()
        return opened

    def _begin_range(self) -> None:
        which, index = divmod(len(self._ranges), _QUERIES_IN_SET)
        if which == len(self._query_sets):
            make = self._extras.create_statistics_query_set
            self._query_sets.append(make(self._device, count=_QUERIES_IN_SET, statistics=self._names))
        self._extras.begin_pipeline_statistics_query(self._open_pass, self._query_sets[which], index)
        self._ranges.append((self._mark, len(self._dispatches) - 1))
