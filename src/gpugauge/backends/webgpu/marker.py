"""Timestamps in encoders that the user makes and submits.

A timestamp spoils an encoder that has a pass open, and wgpu does not say whether it has. So for as long as a
recording lasts, wgpu's own methods are wrapped. That also reaches encoders that were made before it began.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter_ns
from typing import Any

import numpy as np

from gpugauge.backends.protocols import PassListener, Timings
from gpugauge.backends.webgpu import native, timestamps
from gpugauge.backends.webgpu.timestamps import BLOCK, SLOTS_IN_SET, Readback
from gpugauge.model.errors import InputError, UnavailableError
from gpugauge.model.source import ClockPair
from gpugauge.timeline.clocks import read_pair

Call = functools.partial[Any]  # one of wgpu's own methods, with the program's arguments

_PROBES = 3
_serials = itertools.count()


class _EncoderMarks:
    """The marks of one encoder. A scope may name it or any of its passes: marks go to the open one."""

    def __init__(self, encoder: Any) -> None:
        self.encoder = weakref.ref(encoder)  # it holds this state
        self.open_pass: Any = None
        self.blocks: list[int] = []  # the first slot of each
        self.slot = self.block_end = 0
        self.final_mark: int | None = None
        # Of an open pass that has a label: whom to tell, and its marks as far as they are known.
        self.labelled: tuple[Callable[[int, int], None], int, int | None] | None = None
        # Of each open debug group: the labels down to it, whom to tell, and its first mark.
        self.groups: list[tuple[tuple[str, ...], Callable[[int, int], None], int]] = []
        self.early_marks: list[int] = []  # where only passes can be timed: those before the first
        # The bare call, while the next mark needs nothing more.
        self.write: Any = None
        self.target: Any = None
        self.queries: Any = None

    def inside(self, label: str) -> tuple[str, ...]:
        """The labels of the open debug groups, and then this one."""
        return (*self.groups[-1][0], label) if self.groups else (label,)


class WebGPUMarker:
    """Writes a recording's marks into the program's encoders and passes.

    On Metal, only passes can be timed. There a mark shares the timestamp at the end of the pass before it, or
    else the one at the beginning of the encoder's first pass.
    """

    def __init__(self, device: Any) -> None:
        self._device = device
        self._writer = timestamps.Writer(device)
        self._axis = timestamps.tick_axis(device)
        self._probes = timestamps.Slots(device, _PROBES)
        self._readback = Readback(device)
        self._marks, self._numbers = self._readback.marks.data, itertools.count()
        self._lost = 0
        self.on_pass: PassListener | None = None
        # The attribute under which encoders and passes hold their state. An earlier recording's is not ours.
        self._key = f"_gpugauge_marks_{next(_serials)}"
        self._pair = self._read_clocks()
        self._held = ExitStack()
        self._held.enter_context(_watching(device, self))

    def close(self) -> None:
        # Nothing is destroyed, because the program may yet submit commands that use it.
        self._held.close()

    def mark(self, commands: object = None) -> int:
        if commands is None:
            return -1
        state = getattr(commands, self._key, None) or self._adopt(commands)
        if state is None:
            return -1
        slot = state.slot
        if state.write is None or slot == state.block_end:
            return self._mark_slow_path(state)
        state.write(state.target, state.queries, slot % SLOTS_IN_SET)
        state.slot = slot + 1
        self._marks[slot] = number = next(self._numbers)
        return number

    def _mark_slow_path(self, state: _EncoderMarks) -> int:
        if state.final_mark is not None:
            return state.final_mark
        if self._writer.needs_passes and state.open_pass is None:
            more = self._readback.more_marks
            shared = more.setdefault(state.slot - 1, []) if state.blocks else state.early_marks
            shared.append(number := next(self._numbers))
            return number
        if not self._has_room(state):
            return -1
        commands, slot = state.open_pass or state.encoder(), state.slot
        query_set = self._readback.query_set(slot)
        self._writer.write(commands, (query_set, slot % SLOTS_IN_SET))
        if self._writer.needs_one_call(commands):
            state.write, state.target = native.bare_writer(commands)
            state.queries = native.handle(query_set)
        state.slot = slot + 1
        self._marks[slot] = number = next(self._numbers)
        return number

    def _has_room(self, state: _EncoderMarks) -> bool:
        if state.slot == state.block_end:
            if (first := self._readback.claim(state)) is None:
                self._lost += 1
                return False
            state.blocks.append(first)
            state.slot, state.block_end = first, first + BLOCK
        return True

    def _adopt(self, commands: Any) -> _EncoderMarks | None:
        if not timestamps.is_encoder(commands) and not hasattr(commands, "end"):
            raise InputError(f"commands= takes a wgpu command encoder or pass; got {commands!r}.")
        if native.device_of(commands) is not self._device:
            return None
        if not timestamps.is_encoder(commands):
            raise InputError("commands= names a pass that began before the recording did.")
        return self._state_of(commands)

    def _state_of(self, encoder: Any) -> _EncoderMarks:
        if not hasattr(encoder, self._key):
            setattr(encoder, self._key, _EncoderMarks(encoder))
        state: _EncoderMarks = getattr(encoder, self._key)
        return state

    def begin_pass(self, encoder: Any, begin: Call) -> Any:
        state, label = self._state_of(encoder), begin.keywords.get("label")
        if state.open_pass is not None or state.final_mark is not None or encoder.label == native.OUR_LABEL:
            return begin()  # wgpu will refuse it, or it is one of our own
        named = label and isinstance(label, str)
        listener = self.on_pass(state.inside(str(label)), True) if named and self.on_pass else None
        if self._writer.needs_passes:
            opened, first, last = self._begin_stamped(state, begin)
        else:
            first, last = self.mark(encoder) if listener else -1, None
            opened = begin()
        state.open_pass, state.write = opened, None
        if listener:
            state.labelled = listener, first, last
        setattr(opened, self._key, state)
        opened._gpugauge_keeps = encoder  # a scope that names the pass may end after it, in the encoder
        return opened

    def _begin_stamped(self, state: _EncoderMarks, begin: Call) -> tuple[Any, int, int]:
        """Begins a pass that writes two timestamps of its own. Gives it, and their marks."""
        if begin.keywords.get("timestamp_writes") is not None:
            self._lost += 1
            return begin(), -1, -1
        if not self._has_room(state):
            return begin(), -1, -1
        slot = state.slot
        opened = begin(
            timestamp_writes=timestamps.pass_writes(self._readback.query_set(slot), slot % SLOTS_IN_SET)
        )
        self._marks[slot] = first = next(self._numbers)
        self._marks[slot + 1] = last = next(self._numbers)
        self._readback.more_marks[slot], state.early_marks, state.slot = state.early_marks, [], slot + 2
        return opened, first, last

    def end_pass(self, ended: Any, end: Call) -> None:
        try:
            end()
        finally:
            state = getattr(ended, self._key, None)
            if state is not None and state.open_pass is ended:
                labelled, state.open_pass, state.write, state.labelled = state.labelled, None, None, None
                if labelled:
                    listener, first, last = labelled
                    listener(first, self.mark(ended) if last is None else last)

    def push_group(self, commands: Any, push: Call) -> None:
        push()
        state = (
            self._state_of(commands)
            if timestamps.is_encoder(commands)
            else getattr(commands, self._key, None)
        )
        if state and self.on_pass:
            labels = state.inside((*push.args[1:], *push.keywords.values())[0] or "(unnamed)")
            state.groups.append((labels, self.on_pass(labels, False), self._mark_group(commands)))

    def pop_group(self, commands: Any, pop: Call) -> None:
        if (state := getattr(commands, self._key, None)) and state.groups:
            _, listener, first = state.groups.pop()
            listener(first, self._mark_group(commands) if first >= 0 else -1)
        pop()

    def _mark_group(self, commands: Any) -> int:
        try:
            return self.mark(commands)
        except UnavailableError:  # this device has no timestamps inside passes
            self._lost += 1
            return -1

    def finish(self, encoder: Any, finish: Call) -> Any:
        state, final_mark = self._state_of(encoder), -1
        if state.blocks and state.final_mark is None and state.open_pass is None:
            final_mark = self.mark(encoder)  # the end of any scope that is still open
            for first in state.blocks:
                if count := state.slot - first if first == state.blocks[-1] else BLOCK:
                    self._readback.resolve(encoder, first, count)
        state.final_mark, state.write = final_mark, None
        buffer = finish()
        buffer._gpugauge_keeps = state  # its slots are lent for as long as the command buffer lives
        return buffer

    def poll(self, wait: bool) -> Timings:
        native.check_alive(self._device)
        nothing = np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.int64)
        marks, ticks, sent_after_ns = map(
            np.concatenate, zip(nothing, *self._readback.poll(wait), strict=True)
        )
        lost, self._lost = self._lost, 0
        times_ns = self._axis.to_ns(ticks, sent_after_ns, perf_counter_ns())
        return Timings(marks, times_ns, lost=lost, sent_after_ns=sent_after_ns)

    def calibrate(self) -> ClockPair:
        """Compares the clocks by running a timestamp. If the device is busy, it gives the last pair again."""
        native.check_alive(self._device)
        if native.is_idle(self._device):
            self._pair = self._read_clocks()
        return self._pair

    def _read_clocks(self) -> ClockPair:
        probes = []
        for _ in range(_PROBES):
            encoder = self._device.create_command_encoder(label=native.OUR_LABEL)
            self._writer.write(encoder, self._probes.take())
            probes.append(encoder.finish())
        unused = iter(range(_PROBES))

        def run_probe() -> int:
            self._device.queue.submit([probes[index := next(unused)]])
            native.wait(self._device)
            return index

        best = read_pair(run_probe, _PROBES)  # with the probe's index in place of its time
        tick = int(self._probes.read()[best.device_ns])
        return self._axis.pair_in_ns(ClockPair(best.host_ns, tick, best.error_ns))


_markers: dict[Any, WebGPUMarker] = {}  # by device
_wrapped = ExitStack()
_changing = threading.Lock()


@contextmanager
def _watching(device: Any, marker: WebGPUMarker) -> Iterator[None]:
    with _changing:
        if device in _markers:
            raise InputError("This wgpu device is being recorded already. End that recording first.")
        if not _markers:
            _wrap_methods()
        _markers[device] = marker
    try:
        yield
    finally:
        with _changing:
            del _markers[device]
            if not _markers:
                _wrapped.close()


def _wrap_methods() -> None:
    from wgpu.backends.wgpu_native import GPUCommandEncoder, GPUComputePassEncoder, GPURenderPassEncoder

    for method in native.PASSES:
        _wrap(GPUCommandEncoder, method, WebGPUMarker.begin_pass)
    _wrap(GPUCommandEncoder, "finish", WebGPUMarker.finish)
    _wrap(GPUComputePassEncoder, "end", WebGPUMarker.end_pass)
    _wrap(GPURenderPassEncoder, "end", WebGPUMarker.end_pass)
    for owner in (GPUCommandEncoder, GPUComputePassEncoder, GPURenderPassEncoder):
        _wrap(owner, "push_debug_group", WebGPUMarker.push_group)
        _wrap(owner, "pop_debug_group", WebGPUMarker.pop_group)


def _wrap(owner: type, name: str, handler: Callable[[WebGPUMarker, Any, Call], Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        call = functools.partial(original, self, *arguments, **options)
        marker = _markers.get(native.device_of(self))
        return call() if marker is None else handler(marker, self, call)

    if name in vars(owner):
        _wrapped.callback(setattr, owner, name, original)
    else:
        _wrapped.callback(delattr, owner, name)
    setattr(owner, name, method)
