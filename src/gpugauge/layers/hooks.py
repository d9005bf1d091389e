"""Python's half of probe/graphics.c: puts Python functions around a driver's functions."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_long, c_void_p, cast, py_object
from typing import Any, NamedTuple

from gpugauge.layers.records import variable
from gpugauge.probe.protocol import Hooks, When

Function = Callable[..., Any]


class Hook(NamedTuple):
    """What to do around one of the driver's functions, which is called whatever these two do.

    `before(*arguments)` gives a state, and `after(result, state, *arguments)` takes it. Without `before`, the
    state is the time at which the call began. `arguments` names up to five leading arguments in the letters
    of Py_BuildValue: "K" for 64 bits, "I" for 32, "i" for 32 with a sign, and "y" for a C string.
    """

    arguments: str = ""
    before: Function | None = None
    after: Function | None = None
    when: When = When.ALWAYS
    rewrites: bool = False  # the state is a tuple, which begins with another third argument for the driver
    answers: bool = False  # `after` takes a result of 64 bits, and gives the one that the program gets


def load(library: str) -> ctypes.CDLL:
    """Opens a library among the program's own. `ctypes.CDLL` would open a copy beside the private Python."""
    dlmopen = ctypes.CFUNCTYPE(c_void_p, c_long, c_char_p, c_int)(("dlmopen", _libdl))
    if not (handle := dlmopen(0, os.fsencode(library), os.RTLD_LAZY)):
        raise OSError(f"{library} could not be loaded")
    return ctypes.CDLL(library, handle=handle)


_libdl = ctypes.CDLL("libdl.so.2")
probe = load(os.environ[variable("PROBE")])
program = load("")  # its functions as it finds them itself, such as the `free` of its own allocator
python = ctypes.PyDLL(os.environ[variable("LIBPYTHON")])
shared = Hooks.in_dll(probe, "gpugauge_hooks")
_entries = (c_void_p * len(shared.slots)).in_dll(probe, "gpugauge_entries")
_unused = list(range(len(_entries)))[::-1]
mute = ctypes.PYFUNCTYPE(None)(("gpugauge_mute", probe))
# A PyMethodDef: its name, its function, METH_FASTCALL, and no docstring.
_QUICK = (c_void_p * 4)(cast(c_char_p(b"quick"), c_void_p), cast(probe.gpugauge_call, c_void_p), 0x80)
_watched, _watch_counts = set[int](), memoryview(shared.watched).cast("B").cast("I")

# The program's memory, as bytes and as aligned words, which is quicker to read than with ctypes.
MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
WORDS = MEMORY.cast("Q")


def word(address: int) -> int:
    """The 64 bits at an address, such as a pointer or a handle."""
    return WORDS[address >> 3]


def words(address: int, count: int) -> list[int]:
    return WORDS[address >> 3 : (address >> 3) + count].tolist()


@functools.cache
def install(hook: Hook, driver_function: int | None = None) -> int:
    """Gives the address to hand out in place of `driver_function`. The cache keeps the hook alive."""
    index = _unused.pop()
    slot = shared.slots[index]
    slot.next, slot.when, slot.rewrites = driver_function, hook.when, hook.rewrites
    slot.answers, slot.counted = hook.answers, not hook.answers
    slot.before_format = hook.arguments.encode()
    slot.after_format = (
        f"{'K' if hook.answers else 'i'}{'N' if hook.before else 'K'}{hook.arguments}".encode()
    )
    slot.before, slot.after = hook.before and id(hook.before), hook.after and id(hook.after)
    return _entries[index] or 0


def stand_in(arguments: str, function: Function) -> int:
    """Gives the address of a C function that calls `function`. It gives 0 for None, or for an exception."""
    return install(Hook(arguments, after=lambda _result, _ns, *given: function(*given) or 0, answers=True))


def quick(driver_function: int | None) -> Function:
    """A function of the driver that takes up to four integers, for hot paths. It keeps Python's lock."""
    make = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(("PyCFunction_NewEx", python))
    return make(_QUICK, driver_function, None)  # type: ignore[no-any-return]


def has_room(hooks: int) -> bool:
    """Slots are never freed, and a driver that is loaded again at another address takes new ones."""
    return len(_unused) >= hooks


def watch(handle: int, on: bool) -> None:
    """Switches the hooks that run `IF_WATCHED` on or off, for calls whose first argument is `handle`."""
    if on != (handle in _watched):
        _watched.symmetric_difference_update((handle,))
        _watch_counts[handle % len(_watch_counts)] += 1 if on else -1
