"""Python's half of probe/graphics.c: puts Python functions around a driver's functions."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_long, c_uint32, c_uint64, c_void_p, py_object
from enum import IntEnum
from typing import Any, NamedTuple

from gpugauge.layers.records import PROBE_VARIABLE

Function = Callable[..., Any]
_SLOTS = 1024


class When(IntEnum):
    """When a hook's functions run. At other times the call is only counted, and never reaches Python."""

    ALWAYS = 0
    WHILE_LABELS = 1  # while `shared.labels_on` is set
    UNLESS_MUTED = 2  # unless this thread has called `mute(1)`
    NEVER = 3


class Hook(NamedTuple):
    """What to do around one of the driver's functions, which is called whatever these two do.

    `arguments` has a letter for each leading argument that they take: "p" for 64 bits and "u" for 32.
    `before(*arguments)` gives a state. With `rewrites`, that is None, or a tuple that begins with the bytes
    of other arguments to call the driver with, 8 for each.
    `after(result, state, *arguments)` may give another result. Without `before`, its state is the time at
    which the call began.
    """

    arguments: str = ""
    before: Function | None = None
    after: Function | None = None
    when: When = When.ALWAYS
    rewrites: bool = False
    counted: bool = True  # whether it is among the calls that the source counts


COUNT_ONLY = Hook(when=When.NEVER)


class _Slot(ctypes.Structure):
    _fields_ = (
        ("next", c_void_p),
        ("before", py_object),
        ("after", py_object),
        *((name, c_uint32) for name in ("count", "narrow", "when", "rewrites", "counted")),
    )


class _Shared(ctypes.Structure):
    _fields_ = (("labels_on", c_uint64), ("label_ns", c_uint64), ("calls", c_uint64))


def load(library: str) -> ctypes.CDLL:
    """Opens a library among the program's own. `ctypes.CDLL` would open a copy beside the private Python."""
    dlmopen = ctypes.CFUNCTYPE(c_void_p, c_long, c_char_p, c_int)(("dlmopen", _libdl))
    if not (handle := dlmopen(0, os.fsencode(library), os.RTLD_LAZY)):
        raise OSError(f"{library} could not be loaded")
    return ctypes.CDLL(library, handle=handle)


_libdl = ctypes.CDLL("libdl.so.2")
_probe = load(os.environ[PROBE_VARIABLE])
_slots = (_Slot * _SLOTS).in_dll(_probe, "gpugauge_hooks")
_entries = (c_void_p * _SLOTS).in_dll(_probe, "gpugauge_entries")
_unused = list(range(_SLOTS))[::-1]
shared = _Shared.in_dll(_probe, "gpugauge_shared")
mute = ctypes.PYFUNCTYPE(None, c_int)(("gpugauge_mute", _probe))


@functools.cache
def install(hook: Hook, driver_function: int | None = None) -> int:
    """Gives the address to hand out in place of `driver_function`. Without one, `after` stands in for it."""
    index = _unused.pop()
    slot = _slots[index]
    slot.next, slot.when, slot.rewrites = driver_function, hook.when, hook.rewrites
    slot.count, slot.counted = len(hook.arguments), hook.counted
    slot.narrow = sum(1 << at for at, letter in enumerate(hook.arguments) if letter == "u")
    if hook.before:
        slot.before = hook.before
    if hook.after:
        slot.after = hook.after
    return _entries[index] or 0


def stand_in(arguments: str, function: Function) -> int:
    """Gives the address of a C function that calls `function`, and gives 0 if that raises."""
    return install(Hook(arguments, after=lambda _result, _began_ns, *words: function(*words), counted=False))


def has_room(hooks: int) -> bool:
    """Slots are never freed, and a driver that is loaded again at another address takes new ones."""
    return len(_unused) >= hooks


# For `Struct.unpack_from(MEMORY, address)`, which reads several fields in a quarter of ctypes' time.
MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0))


def word(address: int) -> int:
    """The 64 bits at an address, such as a pointer or a handle."""
    return c_uint64.from_address(address).value


def set_word(address: int, value: int) -> None:
    c_uint64.from_address(address).value = value
