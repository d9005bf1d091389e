"""Where the private Python begins, and where the probe's events come in."""

import _signal  # type: ignore[import-not-found]
import ctypes
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType, TracebackType

# Importing this module claims Ctrl+C if the program has not. That happens only once, so it is undone here.
if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

from gpugauge.layers import hooks
from gpugauge.layers.hooks import python
from gpugauge.layers.log import log
from gpugauge.layers.records import LINK, forget_use

_layers: dict[str, ModuleType] = {}  # those that have started, by the name of their API


def start() -> None:
    sys.excepthook = _hook_failed
    sys.unraisablehook = lambda unraisable: None  # stderr is the program's
    # This Python's libc points into the program's environment, which moves when the program sets a variable.
    ctypes.CDLL("libc.so.6").clearenv()
    hooks.stand_in("sKKKK", _handle)  # the probe's EVENT_HOOK
    hooks.stand_in("", lambda: python.PyGILState_Release(0))  # and THREAD_END_HOOK, which drops its state
    ctypes.c_void_p.in_dll(hooks.probe, "gpugauge_on_scope").value = hooks.stand_in("yK", _pass_on_scope)
    # The probe holds Python's lock around these. The child may make devices and contexts of its own.
    at_fork = python.PyOS_BeforeFork, python.PyOS_AfterFork_Parent, python.PyOS_AfterFork_Child
    hooks.program["__register_atfork"](*at_fork, None)
    os.register_at_fork(after_in_child=log.reset)


def _handle(event: str, *words: int) -> bool:
    """Takes "exit", or a loader's first call: "vulkan", "glx" or "egl". Gives whether the layer joins in."""
    if event == "exit":
        for queue in log.queues[:]:
            queue.finish(call_driver=False)  # the driver may be gone by now
        return True
    api = "Vulkan" if event == "vulkan" else "OpenGL"
    try:
        forget_use(log.folder / LINK)
        _layers[api] = import_module(f"gpugauge.layers.{api.lower()}")
        gc.freeze()  # or a collection would go through all modules, and cause a stutter
        return bool(getattr(_layers[api], event)(*words))
    except Exception as error:
        log.fail(f"The program's {api} calls are not recorded", error)
        return False


def _pass_on_scope(name: bytes | None, commands: int) -> None:
    """Hears of a `gg.scope` in the program: its name, or None at its end, and its VkCommandBuffer or 0."""
    if layer := _layers.get("Vulkan" if commands else "OpenGL"):
        layer.calls.on_scope(name, commands)


def _hook_failed(_kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    log.lost += 1
    with suppress(Exception):  # the ring itself may be what failed
        log.fail("Some calls went through unrecorded", error)
