"""Notices compute work on Mesa's Intel drivers, where timestamps and counters would miss it.

iris queues dispatches in a batch of their own, and writes timestamps and counter reports in the batch of the
draws. Two timestamps around a dispatch then read 0, unless each is put in order with a flush. That would add
to the time of draws, so it is done only once compute work has been seen.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int
from time import perf_counter_ns

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context

_TARGET = native.GL_COMPUTE_SHADER_INVOCATIONS
# Mesa numbers programs and shaders from 1, so this many names in a row without a program is the end.
_LONGEST_GAP = 256

# A context can run one query of a kind, so all who time it share one watch.
_watches: dict[int | None, "ComputeWatch"] = {}


def runs_compute_apart(context: Context) -> bool:
    is_mesa_intel = context.renderer.startswith("Mesa Intel")
    return is_mesa_intel and context.has("GL_ARB_compute_shader", (4, 3), (3, 1))


@contextmanager
def watching(context: Context) -> Iterator["ComputeWatch"]:
    handle = context.handle
    watch = _watches[handle] = _watches.get(handle) or ComputeWatch(context)
    watch.users += 1
    try:
        yield watch
    finally:
        watch.users -= 1
        if not watch.users:
            del _watches[handle]
            watch.close()


def release_query(context: Context) -> None:
    """Pauses the watch until the next mark, so that its query of compute invocations is free."""
    if context.handle in _watches:
        _watches[context.handle].pause()


class ComputeWatch:
    """Finds out whether a context has run a compute shader.

    On the host's clock, no dispatch came before `clear_until_ns`, and one has been known since `seen_ns`.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._counts = context.has("GL_ARB_pipeline_statistics_query", (4, 6))
        self.active = 0  # the query that is counting dispatches
        self._ended: deque[tuple[int, int]] = deque()  # query, and when it ended
        self.users = 0
        self.clear_until_ns = 0
        self.seen_ns: int | None = None
        self.update()

    def resume(self) -> bool:
        """Watches again after a pause. Gives False once there is no need: compute work has been seen."""
        if self.active or self.seen_ns or not self._counts:
            return not self.seen_ns
        if self._context.target_state(_TARGET, native.GL_CURRENT_QUERY):
            self._see()  # the program is counting dispatches itself
        else:
            (self.active,) = self._context.new_queries(1)
            self._context.gl.glBeginQuery(_TARGET, self.active)
        return not self.seen_ns

    def pause(self) -> None:
        if not self.active:
            return
        query, self.active = self.active, 0
        self._ended.append((query, perf_counter_ns()))
        if self._context.target_state(_TARGET, native.GL_CURRENT_QUERY) == query:
            self._context.gl.glEndQuery(_TARGET)
        else:
            self._see()

    def update(self, wait: bool = False) -> None:
        if self.seen_ns:
            return
        if not self._counts:
            self._look_for_programs()
            return
        self.pause()
        if wait and self._ended:
            last = self._ended[-1][0]
            self._context.wait_for(lambda: self._context.query_available(last), "a statistic")
        while self._ended and not self.seen_ns and self._context.query_available(self._ended[0][0]):
            query, ended_ns = self._ended.popleft()
            if self._context.query_results([query]) == [0]:
                self.clear_until_ns = ended_ns
            else:
                self._see()
            self._context.delete_queries([query])
        self.resume()

    def close(self) -> None:
        if self._context.is_current():
            self.pause()
            self._context.delete_queries([query for query, _ in self._ended])

    def _see(self) -> None:
        self.seen_ns = perf_counter_ns()

    def _look_for_programs(self) -> None:
        """For OpenGL ES, which has no statistics: takes a linked program without outputs as compute work."""
        gl, linked, outputs = self._context.gl, c_int(), c_int()
        name = last_found = 0
        while (name := name + 1) < last_found + _LONGEST_GAP:
            if gl.glIsProgram(name):
                last_found = name
                gl.glGetProgramiv(name, native.GL_LINK_STATUS, byref(linked))
                gl.glGetProgramInterfaceiv(
                    name, native.GL_PROGRAM_OUTPUT, native.GL_ACTIVE_RESOURCES, byref(outputs)
                )
                if linked and not outputs:
                    self._see()
                    return
        self.clear_until_ns = perf_counter_ns()
