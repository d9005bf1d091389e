"""Logs the scopes of a graphics recording, with the host's time and a mark at each end.

A mark is the number of a timestamp that the back end has written into the program's commands.
"""

import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from gpugauge.model.scopes import Listener, Scope, place_in

# Of a closed scope: its names from the outermost, its thread, and then the host's time and the mark (or -1)
# of each edge. For its last time, a stretch that ended because its task paused has PAUSED. A labelled pass
# has PASS there, and its label as its last name.
FIELDS = 6
PAUSED, PASS = -1, -2
_Stack = list[tuple[Scope, tuple[str, ...], int, int]]


class _Thread(threading.local):
    def __init__(self, stacks: dict[threading.Thread, tuple[int, _Stack]]) -> None:
        self.own: tuple[int, _Stack] = threading.get_native_id(), []
        stacks[threading.current_thread()] = self.own


class MarkLog(Listener):
    """Listens to scopes on the program's threads, and calls `mark` at both ends of each.

    If `mark` raises, `refuse` gets the error and the program does not. `catch_up` is called once
    `scopes_left` has run out, before a scope begins, so that its time counts only against the scopes around
    it. The fields are kept in one flat list, since objects for each scope would cost more.
    """

    def __init__(
        self,
        mark: Callable[[object], int],
        refuse: Callable[[Exception], None],
        on_frame: Callable[[], None],
        catch_up: Callable[[], None],
    ) -> None:
        self.mark, self.on_frame, self.scopes_left = mark, on_frame, 0
        self._refuse, self._catch_up = refuse, catch_up
        self._stacks: dict[threading.Thread, tuple[int, _Stack]] = {}
        self._local = _Thread(self._stacks)
        self._closed: list[Any] = []

    def enter(self, entered: Scope) -> None:
        self.scopes_left = left = self.scopes_left - 1
        if left < 0:
            self._catch_up()
        stack = self._local.own[1]
        path = (*stack[-1][1], entered.name) if stack else (entered.name,)
        try:
            stack.append((entered, path, perf_counter_ns(), self.mark(entered.commands)))
        except Exception as error:
            stack.append((entered, path, perf_counter_ns(), -1))
            self._refuse(error)

    def exit(self, left: Scope) -> None:
        thread, stack = self._local.own
        at = -1 if stack and stack[-1][0] is left else place_in(stack, left)
        if at is None:
            return
        _, path, start_ns, first = stack[at]
        try:
            self._closed.extend((path, thread, start_ns, first, perf_counter_ns(), self.mark(left.commands)))
        except Exception as error:
            self._closed.extend((path, thread, start_ns, first, perf_counter_ns(), -1))
            self._refuse(error)
        finally:
            del stack[at]

    def begin_pass(self, label: str) -> Callable[[int, int], None]:
        """Notes a pass under the scopes that are open now. Gives the function to call with its two marks."""
        self.scopes_left = left = self.scopes_left - 1
        if left < 0:
            self._catch_up()
        (thread, stack), start_ns = self._local.own, perf_counter_ns()
        path = (*stack[-1][1], label) if stack else (label,)
        return lambda first, last: self._closed.extend((path, thread, start_ns, first, PASS, last))

    def suspend(self, paused: Scope) -> tuple[int, int] | None:
        """Ends a stretch of a scope when its task pauses.

        A scope with a command buffer of its own needs no mark for that, and may not be given one.
        """
        thread, stack = self._local.own
        if (at := place_in(stack, paused)) is None:
            return None
        _, path, start_ns, first = stack.pop(at)
        if paused.commands is None:
            self._closed.extend((path, thread, start_ns, first, PAUSED, self._mark_if_possible()))
        return start_ns, first

    def resume(self, resumed: Scope, state: tuple[int, int] | None) -> None:
        stack = self._local.own[1]
        start_ns, first = state or (perf_counter_ns(), -1)
        path = (*stack[-1][1], resumed.name) if stack else (resumed.name,)
        stack.append(
            (resumed, path, start_ns, self._mark_if_possible() if resumed.commands is None else first)
        )

    def _mark_if_possible(self) -> int:
        try:
            return self.mark(None)
        except Exception as error:
            self._refuse(error)
            return -1

    def still_open(self) -> list[tuple[tuple[str, ...], int, int, int]]:
        """The first four fields of each open scope. Any one thread may ask."""
        opened, stacks, alive = [], self._stacks.copy(), set(threading.enumerate())
        for owner, (thread, stack) in stacks.items():
            if owner not in alive and not stack:
                del self._stacks[owner]
            opened += [(path, thread, start_ns, first) for _, path, start_ns, first in stack.copy()]
        return opened

    def take_closed(self) -> list[Any]:
        """The fields of the closed scopes, one scope after another. Any one thread may ask."""
        closed = self._closed.copy()
        del self._closed[: len(closed)]
        return closed
