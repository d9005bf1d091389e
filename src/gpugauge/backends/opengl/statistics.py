"""Pipeline statistics: counts of vertices, primitives and shader invocations."""

from collections.abc import Iterable

from gpugauge.backends.graphics.counters import STATISTICS
from gpugauge.backends.opengl import compute_watch, native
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

_GEOMETRY = ("GL_ARB_geometry_shader4", (3, 2))
_TESSELLATION = ("GL_ARB_tessellation_shader", (4, 0))
_COMPUTE = ("GL_ARB_compute_shader", (4, 3))
# Each statistic's target, and the extension or version that its stage needs.
_PIPELINE = {
    "vertices_submitted": (native.GL_VERTICES_SUBMITTED, None),
    "primitives_submitted": (native.GL_PRIMITIVES_SUBMITTED, None),
    "vertex_shader_invocations": (native.GL_VERTEX_SHADER_INVOCATIONS, None),
    "geometry_shader_invocations": (native.GL_GEOMETRY_SHADER_INVOCATIONS, _GEOMETRY),
    "geometry_shader_primitives": (native.GL_GEOMETRY_SHADER_PRIMITIVES_EMITTED, _GEOMETRY),
    "clipper_invocations": (native.GL_CLIPPING_INPUT_PRIMITIVES, None),
    "clipper_primitives_out": (native.GL_CLIPPING_OUTPUT_PRIMITIVES, None),
    "fragment_shader_invocations": (native.GL_FRAGMENT_SHADER_INVOCATIONS, None),
    "tessellation_control_patches": (native.GL_TESS_CONTROL_SHADER_PATCHES, _TESSELLATION),
    "tessellation_evaluation_invocations": (native.GL_TESS_EVALUATION_SHADER_INVOCATIONS, _TESSELLATION),
    "compute_shader_invocations": (native.GL_COMPUTE_SHADER_INVOCATIONS, _COMPUTE),
}

_ONE_AT_A_TIME = (
    "OpenGL runs one query of each kind at a time. End the program's own, or leave this counter out."
)


def targets(context: Context) -> dict[str, int]:
    """The statistics that a context offers, with their query targets."""
    context.require_current()
    offered = {}
    if context.has("GL_ARB_pipeline_statistics_query", (4, 6)):
        offered = {name: t for name, (t, stage) in _PIPELINE.items() if stage is None or context.has(*stage)}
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
        if DISPATCHED in self._targets:
            compute_watch.release_query(self.context)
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
