"""Gives each asyncio task scopes of its own, and keeps a generator's scopes apart from its consumer's.

Listeners know only threads. So whenever a thread turns to another task, they are told that the first one's
scopes are suspended and the second one's resumed. A task begins inside the scopes of the code that made it.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

_GENERATOR, _COROUTINE, _ASYNC_GENERATOR = 0x20, 0x80, 0x200
CAN_PAUSE = _GENERATOR | _COROUTINE | _ASYNC_GENERATOR  # flags of a code object
# Through these, a scope is entered on behalf of their caller.
_ENTERING = ("__enter__", "__aenter__", "enter_context", "enter_async_context")
# These run a generator as a context manager: its scope is meant to hold what happens while it is paused.
_FIXTURES = ("_pytest.", "pluggy.")


class Entry:
    """One entering of a scope in a task or a generator."""

    __slots__ = ("__weakref__", "around", "generator", "hides", "left", "owner", "scope", "states")

    def __init__(self, scope: Any, listeners: Iterable[Any], generator: FrameType | None) -> None:
        self.scope, self.generator, self.left = scope, generator, False
        self.states = dict.fromkeys(listeners)  # what each listener gave when it was first suspended
        self.owner = generator and _owner()
        self.around: Chain = ()
        self.hides: Chain = ()  # the scopes of generators that were paused when it was entered

    def is_paused(self) -> bool:
        """Where generators cannot be watched, this is asked whenever a scope is entered or left."""
        return self.generator is not None and self.generator.f_back is None

    def is_over(self) -> bool:
        """A task outlives the scopes that it was made in and stays in them, but not in a generator's."""
        if not (self.left and self.generator):
            for listener in self.states:
                if listener.active:
                    return False
        return True


Chain = tuple[Entry, ...]


class _Thread(threading.local):
    running: Chain = ()  # as the listeners know it


# The present task's scopes, outermost first.
chain: ContextVar[Chain] = ContextVar("gpugauge scopes", default=())
_thread = _Thread()
_monitoring: Any = getattr(sys, "monitoring", None)
_yielded: dict[FrameType, Chain] = {}  # the scopes that watched generators have taken out of their chains
_suspended: "weakref.WeakSet[Entry]" = weakref.WeakSet()


def running_loop() -> Any:
    """The event loop that runs on this thread, or None. It never imports asyncio."""
    events = sys.modules.get("_asyncio")
    return events and events._get_running_loop()


def _owner() -> tuple[int, int]:
    """Tells the present thread and task from all others, and keeps neither alive."""
    loop = running_loop()
    return threading.get_ident(), id(loop and sys.modules["asyncio"].current_task(loop))


def enter(scope: Any, listeners: Iterable[Any], caller: FrameType) -> None:
    loop = running_loop()
    if loop and not hasattr(loop, "_gpugauge_watched"):
        _watch(loop)
    entry, held = Entry(scope, listeners, _holding_generator(caller)), chain.get()
    if entry.generator and _monitoring and (tool := _monitoring_tool()) is not None:
        events = _monitoring.events
        _monitoring.set_local_events(tool, entry.generator.f_code, events.PY_YIELD | events.PY_RESUME)
    if held:
        held = tuple([each for each in held if not each.is_over()])
        entry.hides = tuple([each for each in held if each.is_paused() and each.owner == _owner()])
        entry.around = _visible((*held, entry))[:-1]
    _switch_to(entry.around)
    for listener in listeners:
        listener.enter(scope)
    chain.set((*held, entry))
    _thread.running = (*entry.around, entry)


def leave(scope: Any, listeners: Iterable[Any]) -> None:
    held = chain.get()
    at = len(held) - 1
    while at >= 0 and (held[at].scope is not scope or held[at].left or held[at].is_paused()):
        at -= 1
    if at < 0 or held[at].is_over():  # it was entered outside every task, or before anything listened
        _switch_to(())
    else:
        entry = held[at]
        _switch_to(_visible(held[: at + 1]))
        held, listeners, entry.left = held[:at] + held[at + 1 :], entry.states, True
        chain.set(held)
        _thread.running = _thread.running[:-1]
    try:
        for listener in listeners:
            if listener.active:
                listener.exit(scope)
    finally:
        _switch_to(_visible(held))


def leave_suspended(listener: Any) -> None:
    """Tell a listener that has stopped of the end of each scope whose task is still waiting."""
    for entry in list(_suspended):
        if not entry.left and entry not in _thread.running and entry.states.get(listener) is not None:
            around = [each.scope for each in entry.around if listener in each.states]
            for scope in around:
                listener.resume(scope, None)
            listener.resume(entry.scope, entry.states[listener])
            listener.exit(entry.scope)
            for scope in reversed(around):
                listener.suspend(scope)
            entry.states[listener] = None


def _visible(held: Chain) -> Chain:
    if not held:
        return held
    hidden = [paused for entry in held for paused in entry.hides]
    return tuple([entry for entry in held if entry not in hidden and not entry.is_over()])


def _switch_to(wanted: Chain) -> None:
    running = _thread.running
    if running == wanted:
        return
    shared = 0
    while shared < min(len(running), len(wanted)) and running[shared] is wanted[shared]:
        shared += 1
    _thread.running = wanted
    for entry in reversed(running[shared:]):
        for listener, state in entry.states.items():
            if listener.active and (given := listener.suspend(entry.scope)) is not None and state is None:
                entry.states[listener] = given
                _suspended.add(entry)
    for entry in wanted[shared:]:
        for listener, state in entry.states.items():
            if listener.active:
                listener.resume(entry.scope, None if entry.left else state)


def _holding_generator(frame: FrameType | None) -> FrameType | None:
    """The generator whose `with` block is being entered, directly or through other context managers."""
    while frame is not None:
        driver = frame.f_back
        if frame.f_code.co_name not in _ENTERING:
            if not frame.f_code.co_flags & (_GENERATOR | _ASYNC_GENERATOR) or driver is None:
                return None
            if driver.f_code.co_name not in _ENTERING:
                return None if driver.f_globals.get("__name__", "").startswith(_FIXTURES) else frame
        frame = driver
    return None


@functools.cache
def _monitoring_tool() -> int | None:
    """From Python 3.12 on, a generator can be watched at no cost to other code. None if no id is free."""
    tool = next((number for number in (4, 3) if _monitoring.get_tool(number) is None), None)
    if tool is not None:
        events = _monitoring.events
        _monitoring.use_tool_id(tool, "gpugauge")
        _monitoring.register_callback(tool, events.PY_YIELD, _on_yield)
        _monitoring.register_callback(tool, events.PY_RESUME, _on_resume)
        _monitoring.register_callback(tool, events.PY_THROW, _on_resume)
        _monitoring.set_events(tool, events.PY_THROW)
    return tool


def _on_yield(code: CodeType, _offset: int, value: object) -> None:
    if code.co_flags & _ASYNC_GENERATOR and type(value).__name__ != "async_generator_wrapped_value":
        return  # it only awaits
    frame, held = sys._getframe(1), chain.get()
    if own := tuple([entry for entry in held if entry.generator is frame]):
        _yielded[frame] = own
        chain.set(tuple([entry for entry in held if entry not in own]))
        _switch_to(_visible(chain.get()))


def _on_resume(*_: object) -> None:
    if _yielded and (own := _yielded.pop(sys._getframe(1), None)):
        chain.set(chain.get() + own)
        _switch_to(_visible(chain.get()))


def _watch(loop: Any) -> None:
    """Every step of a task goes through its loop's `call_soon`, on uvloop too."""
    if not hasattr(loop, "__dict__"):
        return
    loop._gpugauge_watched = True
    loop.call_soon = functools.partial(_call_soon, loop.call_soon)
    loop.run_in_executor = functools.partial(_run_in_executor, loop.run_in_executor)
    for handle in list(getattr(loop, "_ready", ())):  # steps that asyncio's own loop has queued already
        if not handle.cancelled():
            handle._callback, handle._args = _step, (handle._callback, *handle._args)
    loop.call_soon(int)  # nothing else would tell that the present step has ended


def _call_soon(
    call_soon: Callable[..., Any], callback: Callable[..., Any], *args: Any, **options: Any
) -> Any:
    return call_soon(_step, callback, *args, **options)


def _step(callback: Callable[..., Any], *args: Any) -> Any:
    """Runs in the context of the callback's task."""
    try:
        _switch_to(_visible(chain.get()))
        return callback(*args)
    finally:
        _switch_to(())


def _run_in_executor(run: Callable[..., Any], executor: Any, func: Callable[..., Any], *args: Any) -> Any:
    """What a task hands to a thread, as `asyncio.to_thread` does, stays in the task's scopes."""
    pool = getattr(sys.modules.get("concurrent.futures.thread"), "ThreadPoolExecutor", ())
    if chain.get() and (executor is None or isinstance(executor, pool)):
        return run(executor, _step_in_thread, _visible(chain.get()), func, *args)
    return run(executor, func, *args)


def _step_in_thread(held: Chain, func: Callable[..., Any], *args: Any) -> Any:
    token = chain.set(held)
    try:
        return _step(func, *args)
    finally:
        chain.reset(token)
