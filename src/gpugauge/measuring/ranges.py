"""Makes scopes of the ranges that a workload marks for other profilers: NVTX's and PyTorch's."""

import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from gpugauge.backends.protocols import NamedRange
from gpugauge.measuring.rounds import ClosedScope
from gpugauge.model.scopes import Scope, scope

_replaced = threading.Lock()


@contextmanager
def torch_ranges_as_scopes() -> Iterator[None]:
    """Inside, `record_function` and `torch.cuda.nvtx.range` open scopes.

    Neither would reach CUPTI: the first emits nothing without a profiler, and NVTX stays off for good in a
    library that has used it before a tool was there.
    """
    profiler = sys.modules.get("torch.autograd.profiler")
    if profiler is None or not _replaced.acquire(blocking=False):
        yield
        return
    open_scopes: dict[int, list[Scope]] = defaultdict(list)

    def push(name: str) -> int:
        stack = open_scopes[threading.get_ident()]
        stack.append(scope(name or "unnamed"))
        stack[-1].__enter__()
        return len(stack) - 1

    def pop() -> int:
        if stack := open_scopes[threading.get_ident()]:
            stack.pop().__exit__(None, None, None)
        return len(stack)

    def enter(function: Any) -> Any:
        scope(function.name or "unnamed").__enter__()
        return own_enter(function)

    def leave(function: Any, *error: Any) -> Any:
        scope(function.name or "unnamed").__exit__(*error)
        return own_exit(function, *error)

    own_enter, own_exit = profiler.record_function.__enter__, profiler.record_function.__exit__
    replacements: list[tuple[Any, dict[str, Any]]] = [
        (profiler.record_function, {"__enter__": enter, "__exit__": leave})
    ]
    if nvtx := getattr(sys.modules["torch"]._C, "_nvtx", None):
        replacements.append((nvtx, {"rangePushA": push, "rangePop": pop}))
    with ExitStack() as undo:
        undo.callback(_replaced.release)
        for owner, functions in replacements:
            for name, function in functions.items():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, function)
        yield


def with_ranges(
    scopes: Sequence[ClosedScope], parents: dict[str, str], ranges: Sequence[NamedRange]
) -> Sequence[ClosedScope]:
    """Scopes and ranges together, each with its path through both. It adds to the log's `parents`."""
    if not ranges:
        return scopes
    rows = [(row[0][len(parents[row[0]]) + 1 :], *row[1:]) if row[0] in parents else row for row in scopes]
    rows += [(name, thread, first, last, first) for name, thread, first, last in ranges]
    nested: list[ClosedScope] = []
    around: list[ClosedScope] = []
    for name, thread, first, last, entered in sorted(rows, key=lambda row: (row[1], row[2], -row[3])):
        while around and (around[-1][1] != thread or around[-1][3] < last):
            around.pop()
        path = f"{around[-1][0]}/{name}" if around else name
        if around:
            parents[path] = around[-1][0]
        around.append((path, thread, first, last, entered))
        nested.append(around[-1])
    return nested
