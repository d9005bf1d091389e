"""Pipeline statistics, such as counts of vertices, and the use of one to notice compute work on Intel."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_int
from time import perf_counter_ns

from gpugauge.backends.graphics.counters import STATISTICS
from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.backends.opengl.queries import RangeQuery
from gpugauge.model.counters import Counter
from gpugauge.model.errors import DeviceError, InputError, UnavailableError

DISPATCHED = "compute_shader_invocations"
_GROUP = STATISTICS["vertices_submitted"].group
COUNTERS = STATISTICS | {
    name: Counter(name, _GROUP, description, unit, "uint64")
    for name, unit, description in (
        ("samples_passed", "samples", "Samples that passed the depth and stencil tests"),
        ("primitives_generated", "primitives", "Primitives that left the last vertex-processing stage"),
    )
}

# The extension or version that a stage needs, by how the names of its statistics begin.
_STAGES = {
    "geometry": ("GL_ARB_geometry_shader4", (3, 2)),
    "tessellation": ("GL_ARB_tessellation_shader", (4, 0)),
    "compute": ("GL_ARB_compute_shader", (4, 3)),
}
_ONE_AT_A_TIME = (
    "OpenGL runs one query of each kind at a time. End the program's own, or leave this counter out."
)


def targets(context: Context) -> dict[str, int]:
    """The statistics that a context offers, with their query targets."""
    context.require_current()
    offered = {}
    if context.has("GL_ARB_pipeline_statistics_query", (4, 6)):
        lacking = tuple(stage for stage, needs in _STAGES.items() if not context.has(*needs))
        every = zip(STATISTICS, native.STATISTICS.values(), strict=True)
        offered = {name: target for name, target in every if not name.startswith(lacking)}
    if not context.es:
        offered["samples_passed"] = native.GL_SAMPLES_PASSED
    if context.has("GL_EXT_transform_feedback", (3, 0), (3, 2)):
        offered["primitives_generated"] = native.GL_PRIMITIVES_GENERATED
    if context.es:
        # There, the call that reads 64-bit results comes with the timers.
        return offered if context.has("GL_EXT_disjoint_timer_query") else {}
    # A counter without bits is legal, and counts nothing.
    return {name: t for name, t in offered.items() if context.target_state(t, native.GL_QUERY_COUNTER_BITS)}


class Statistics(RangeQuery[str]):
    """The statistics with these names, or all that the context offers."""

    def __init__(self, names: Iterable[str] | None = None, context: Context | None = None) -> None:
        super().__init__(context)
        offered = targets(self.context)
        wanted = list(offered if names is None else dict.fromkeys(names))
        for name in wanted:
            if name not in COUNTERS:
                raise InputError(f"There is no statistic {name!r}. Choose from: {', '.join(offered)}.")
            if name not in offered:
                raise UnavailableError(
                    f"{self.context.renderer} ({self.context.version_text}) does not count {name}, which "
                    f"needs GL_ARB_pipeline_statistics_query. It offers: {', '.join(offered) or 'none'}."
                )
        self._targets = {name: offered[name] for name in wanted}
        self._queries = dict(zip(wanted, self.context.new_queries(len(wanted)), strict=True))

    def _begin(self) -> None:
        if DISPATCHED in self._targets and self.context.handle in _watches:
            _watches[self.context.handle].pause()  # until its next mark
        try:
            for name, target in self._targets.items():
                with self.context.checked(f"glBeginQuery for {name}", _ONE_AT_A_TIME):
                    self.context.gl.glBeginQuery(target, self._queries[name])
        except BaseException:
            self._end_ours()
            raise

    def _end(self) -> None:
        ended = self._end_ours()
        if taken := [name for name in self._targets if name not in ended]:
            raise DeviceError(f"The workload ended gpugauge's query of {', '.join(taken)}. {_ONE_AT_A_TIME}")

    def _end_ours(self) -> list[str]:
        ours = [
            name
            for name, target in self._targets.items()
            if self.context.target_state(target, native.GL_CURRENT_QUERY) == self._queries[name]
        ]
        for name in ours:
            self.context.gl.glEndQuery(self._targets[name])
        return ours

    def _available(self) -> bool:
        return all(map(self.context.query_available, self._queries.values()))

    def _values(self) -> dict[str, int]:
        results = self.context.query_results(list(self._queries.values()))
        return dict(zip(self._queries, results, strict=True))

    def _delete(self) -> None:
        self.context.delete_queries(list(self._queries.values()))


_TARGET = native.STATISTICS["GL_COMPUTE_SHADER_INVOCATIONS"]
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


class ComputeWatch:
    """Finds out whether a context has run a compute shader, which Mesa's Intel driver would leave untimed.

    iris queues dispatches in a batch of their own, and writes timestamps and counter reports in the batch of
    the draws. Two timestamps around a dispatch then read 0, unless each is put in order with a flush. That
    would add to the time of draws, so it is done only once compute work has been seen.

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
