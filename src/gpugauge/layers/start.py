"""Where the private Python begins, and where the probe's events come in."""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from types import TracebackType

# Importing this module claims Ctrl+C if the program has not. That happens only once, so it is undone here.
if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

from gpugauge.layers import hooks
from gpugauge.layers.log import log

# The module that handles each event, in a function named as the event is.
_HANDLERS = {"vulkan": "vulkan.loader", "glx": "opengl.vendors", "egl": "opengl.vendors"}
at_exit: list[Callable[[], None]] = []  # these may not call a driver, which may be gone by then


def start() -> None:
    sys.excepthook = _hook_failed
    sys.unraisablehook = lambda unraisable: None  # stderr is the program's
    os.register_at_fork(after_in_child=_in_child)
    hooks.stand_in("ppppp", _handle)


def _handle(name_address: int, *words: int) -> bool:
    """Gives whether the layer has attached itself."""
    event = ctypes.string_at(name_address).decode()
    if event == "exit":
        for finish in at_exit:
            finish()
        return True
    try:
        return bool(getattr(import_module(f"gpugauge.layers.{_HANDLERS[event]}"), event)(*words))
    except Exception as error:
        log.fail(f"The program's {'Vulkan' if event == 'vulkan' else 'OpenGL'} calls are not recorded", error)
        return False


def _hook_failed(_kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    log.lost += 1
    with suppress(Exception):  # the ring itself may be what failed
        log.fail("Some calls went through unrecorded", error)


def _in_child() -> None:
    """The parent's devices and contexts are of no use here, but the child may make its own."""
    log.reset()
    at_exit.clear()
