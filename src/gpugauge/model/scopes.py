"""The one scope stack. `scope` and `frame` cost next to nothing until something listens."""

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, ParamSpec, TypeVar, cast

from gpugauge.model.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M")

_logs: tuple["Listener", ...] = ()
_logs_lock = threading.Lock()
# A scope has no state of its own, so one object for each name saves making it on every use.
_by_name: dict[str, "Scope"] = {}
_MOST_NAMES_KEPT = 4096
_blank = object.__new__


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
            for log in _logs:
                log.enter(self)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if _logs:
            for log in _logs:
                log.exit(self)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        from inspect import iscoroutinefunction  # it would triple the time to import gpugauge

        if iscoroutinefunction(function):

            @functools.wraps(function)
            async def awaited(*args: P.args, **kwargs: P.kwargs) -> Any:
                with self:
                    return await function(*args, **kwargs)

            return cast(Callable[P, R], awaited)

        @functools.wraps(function)
        def scoped(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return scoped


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

    @abstractmethod
    def enter(self, entered: Scope) -> None: ...

    @abstractmethod
    def exit(self, left: Scope) -> None: ...

    def start(self) -> None:
        global _logs
        with _logs_lock:
            _logs = (*_logs, self)

    def stop(self) -> None:
        global _logs
        with _logs_lock:
            _logs = tuple(log for log in _logs if log is not self)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()


def place_in(stack: Sequence[tuple[Any, ...]], left: Scope) -> int | None:
    """Generators and coroutines can leave scopes out of order, and a scope may be older than its listener."""
    return next((at for at in reversed(range(len(stack))) if stack[at][0] is left), None)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()


class ScopeLog(Listener, Generic[M]):
    """Collects the scopes that are entered and left while it listens.

    `mark(commands)` gives the present position: a host time, or the number of a device mark.
    Paths start at the first scope entered since listening began, with "/" between levels. A `flat` log keeps
    each scope's own name instead.
    """

    def __init__(
        self, mark: Callable[[object], M], on_frame: Callable[[], None] | None = None, flat: bool = False
    ) -> None:
        self.on_frame = on_frame
        self.closed: deque[tuple[str, int, M, M]] = deque()  # path, thread, begin, end
        self._mark = mark
        self._flat = flat
        self._local = _Thread()
        self._stacks: dict[int, list[tuple[Scope, str, M]]] = {}  # only threads with an open scope

    def enter(self, entered: Scope) -> None:
        thread = self._local.id
        stacks = self._stacks
        if thread in stacks:
            stack = stacks[thread]
            path = entered.name if self._flat else f"{stack[-1][1]}/{entered.name}"
            stack.append((entered, path, self._mark(entered.commands)))
            return
        stacks[thread] = [(entered, entered.name, self._mark(entered.commands))]

    def exit(self, left: Scope) -> None:
        thread = self._local.id
        stack = self._stacks.get(thread)
        if stack is None:
            return
        at = -1 if stack[-1][0] is left else place_in(stack, left)
        if at is None:
            return
        _, path, begin = stack[at]
        try:
            self.closed.append((path, thread, begin, self._mark(left.commands)))
        finally:
            if len(stack) == 1:
                del self._stacks[thread]
            else:
                del stack[at]

    def still_open(self) -> list[tuple[str, int, M]]:
        """Path, thread and begin of each open scope. Any thread may ask."""
        stacks = self._stacks.copy()
        return [(path, thread, begin) for thread, stack in stacks.items() for _, path, begin in stack.copy()]

    def take_closed(self) -> list[tuple[str, int, M, M]]:
        """Remove and return the closed scopes. Any thread may ask."""
        return [self.closed.popleft() for _ in range(len(self.closed))]


def _stop_listening() -> None:
    # A forked child has its parent's logs, but nobody there who would ever empty them.
    global _logs, _logs_lock
    _logs, _logs_lock = (), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_listening)
