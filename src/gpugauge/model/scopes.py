"""`gg.scope` and `gg.frame`, which cost next to nothing until something listens, and their listeners.

This runs inside recorded programs, so it needs only the standard library of Python 3.10.
"""

import functools
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar, cast

from gpugauge.model import task_scopes
from gpugauge.model.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M")

_logs: tuple["Listener", ...] = ()
_logs_lock = threading.Lock()
# A scope has no state of its own, so one object for each name saves making it on every use.
_by_name: dict[str, "Scope"] = {}
_MOST_NAMES_KEPT = 4096
_blank, _getframe = object.__new__, sys._getframe
_task_chain, _running_loop, _CAN_PAUSE = (
    task_scopes.chain.get,
    task_scopes.running_loop,
    task_scopes.CAN_PAUSE,
)


class Scope:
    """A named range of GPU work: a context manager and a decorator."""

    __slots__ = ("commands", "name")

    def __init__(self, name: str, commands: object = None) -> None:
        if not (name and isinstance(name, str)):
            raise InputError(f'A scope needs a name, as in gg.scope("forward"); got {name!r}.')
        self.name = name
        self.commands = commands

    def __enter__(self) -> None:
        if _logs:
            if _getframe(1).f_code.co_flags & _CAN_PAUSE or _task_chain() or _running_loop():
                task_scopes.enter(self, _logs, _getframe(1))
                return
            for log in _logs:
                log.enter(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _logs:
            if _task_chain():
                task_scopes.leave(self, _logs)
                return
            for log in _logs:
                log.exit(self)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        """Wrap a function. A generator is in the scope each time that it runs, and not while it is paused."""
        import inspect  # it would triple the time to import gpugauge

        call: Callable[..., Any] = function

        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return call(*args, **kwargs)

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await call(*args, **kwargs)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            inner = call(*args, **kwargs)
            resume, value = inner.send, None
            while True:
                try:
                    with self:
                        item = [resume(value)]
                except StopIteration as end:
                    return end.value
                try:
                    resume, value = inner.send, (yield item.pop())  # keeps no batch alive meanwhile
                except BaseException as error:
                    resume, value = inner.throw, error

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            inner = call(*args, **kwargs)
            resume, value = inner.asend, None
            while True:
                try:
                    with self:
                        item = [await resume(value)]
                except StopAsyncIteration:
                    return
                try:
                    resume, value = inner.asend, (yield item.pop())
                except BaseException as error:
                    resume, value = inner.athrow, error

        wrappers: dict[Callable[[Any], bool], Any] = {
            inspect.iscoroutinefunction: coroutine,
            inspect.isgeneratorfunction: generator,
            inspect.isasyncgenfunction: async_generator,
        }
        wrapper = next((made for fits, made in wrappers.items() if fits(function)), plain)
        return cast(Callable[P, R], functools.wraps(function)(wrapper))


def scope(name: str, commands: object = None) -> Scope:
    """Name the GPU work launched inside. `commands` is the command buffer or encoder being recorded."""
    if commands is not None:
        if type(name) is not str or not name:
            return Scope(name, commands)
        made = _blank(Scope)  # in half the time of calling the class
        made.name, made.commands = name, commands
        return made
    try:
        return _by_name[name]
    except KeyError:
        if len(_by_name) >= _MOST_NAMES_KEPT:
            _by_name.clear()
        made = _by_name[name] = Scope(name)
        return made


def frame() -> None:
    """End a frame or a training step."""
    for log in _logs:
        if log.on_frame is not None:
            log.on_frame()


class Listener(ABC):
    """Is told of every scope and frame between `start` and `stop`."""

    on_frame: Callable[[], None] | None
    active = False

    @abstractmethod
    def enter(self, entered: Scope) -> None: ...

    @abstractmethod
    def exit(self, left: Scope) -> None: ...

    @abstractmethod
    def suspend(self, paused: Scope) -> Any:
        """This thread's innermost scope stops running, as when its task waits. Gives a state for `resume`."""

    @abstractmethod
    def resume(self, resumed: Scope, state: Any) -> None:
        """A scope runs on. Without a state, it is lent to a task or thread that it started."""

    def start(self) -> None:
        global _logs
        with _logs_lock:
            self.active = True
            _logs = (*_logs, self)

    def stop(self) -> None:
        global _logs
        with _logs_lock:
            self.active = False
            _logs = tuple(log for log in _logs if log is not self)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()


def vulkan_address(handle: Any, kind: str = "VkCommandBuffer") -> int:
    """The integer behind a handle that is an int, or an object of ctypes or the vulkan package. Else 0."""
    if hasattr(handle, "__index__"):
        return int(handle.__index__())
    if type(handle).__module__ == "_cffi_backend":
        cffi = sys.modules["_cffi_backend"]
        fits = cffi.typeof(handle).cname in (f"struct {kind}_T *", "void *")
        return int(cffi.cast(cffi.new_primitive_type("uintptr_t"), handle)) if fits else 0
    ctypes = sys.modules.get("ctypes")
    if ctypes and isinstance(handle, ctypes.c_void_p | ctypes._Pointer):
        return ctypes.cast(handle, ctypes.c_void_p).value or 0
    return 0


def place_in(stack: Sequence[tuple[Any, ...]], left: Scope) -> int | None:
    """Where a scope is in a stack. It may be left out of order, or be older than its listener."""
    return next((at for at in reversed(range(len(stack))) if stack[at][0] is left), None)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.own: tuple[int, list[Any]] = threading.get_native_id(), []


class ScopeLog(Listener, Generic[M]):
    """Collects the scopes that are entered and left while it listens.

    `mark(commands)` gives the present position: the number of a mark on the device.

    A row is (path, thread, begin, end, entered): a stretch in which a scope ran without a pause, so the rows
    of a thread nest. `entered` is where the scope was entered if it was left at `end`, and else None.
    Paths start at the first scope entered since listening began.
    """

    on_frame = None

    def __init__(self, mark: Callable[[object], M]) -> None:
        self.closed: deque[tuple[str, int, M, M, M | None]] = deque()
        self.parents: dict[str, str] = {}  # for `path_in`
        self._mark = mark
        self._local = _Thread()  # its id, and (scope, path, begin, entered) of its running scopes

    def enter(self, entered: Scope) -> None:
        path = self._path(entered)
        begin = self._mark(entered.commands)
        self._local.own[1].append((entered, path, begin, begin))

    def exit(self, left: Scope) -> None:
        thread, stack = self._local.own
        at = -1 if stack and stack[-1][0] is left else place_in(stack, left)
        if at is not None:
            _, path, begin, entered = stack[at]
            try:
                self.closed.append((path, thread, begin, self._mark(left.commands), entered))
            finally:
                del stack[at]

    def suspend(self, paused: Scope) -> Any:
        """A scope with a command buffer of its own needs no marks at a pause, and may not be given any."""
        thread, stack = self._local.own
        if (at := place_in(stack, paused)) is None:
            return None
        _, path, begin, entered = stack[at]
        try:
            if paused.commands is None:
                self.closed.append((path, thread, begin, self._mark(paused.commands), None))
        finally:
            del stack[at]
        return entered

    def resume(self, resumed: Scope, state: Any) -> None:
        path = self._path(resumed)
        begin = self._mark(resumed.commands) if resumed.commands is None else state
        self._local.own[1].append((resumed, path, begin, state))

    def take_closed(self) -> list[tuple[str, int, M, M, M | None]]:
        """Remove and return the rows so far. Any thread may ask."""
        return [self.closed.popleft() for _ in range(len(self.closed))]

    def _path(self, inner: Scope) -> str:
        stack = self._local.own[1]
        return path_in(stack[-1][1] if stack else "", inner.name, self.parents)


def path_in(around: str, name: str, parents: dict[str, str]) -> str:
    """The path of a scope inside the path `around`, or "" for none. `parents` keeps that for each path.

    A scope "a/b" and a scope "b" inside "a" are two, so the later gets the path "a/b #2".
    """
    path = plain = f"{around}/{name}" if around else name
    count = 1
    while parents.setdefault(path, around) != around:
        path = f"{plain} #{(count := count + 1)}"
    return path


def _stop_listening() -> None:
    # A forked child has its parent's logs, but nobody there who would ever empty them.
    global _logs, _logs_lock
    for log in _logs:
        log.active = False
    _logs, _logs_lock = (), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)
