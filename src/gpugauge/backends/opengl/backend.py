"""`gg.OpenGL`, the OpenGL back end as users pass it to `on=`, with its diagnosis and its demo."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from ctypes import byref, c_char_p, c_int, c_uint
from typing import Self

from gpugauge.backends.graphics import DEADLINE_S, Closing, library_at
from gpugauge.backends.graphics.counters import INTEL_CYCLES
from gpugauge.backends.opengl import headless, intel, native, statistics
from gpugauge.backends.opengl.catalogue import VENDORS, OpenGLCatalogue
from gpugauge.backends.opengl.collector import Collector
from gpugauge.backends.opengl.context import Context, describe
from gpugauge.backends.opengl.functions import EGL_LIBRARY, GLError
from gpugauge.backends.opengl.queries import timestamp_bits
from gpugauge.backends.opengl.timestamps import Timer, Timestamps
from gpugauge.backends.protocols import Check
from gpugauge.model.errors import DeviceError, UnavailableError
from gpugauge.model.measurement import Basis
from gpugauge.model.scopes import scope
from gpugauge.model.source import Device

__all__ = ["Context", "GLError", "OpenGL", "demo_workloads", "diagnose", "opened"]


class OpenGL(Closing):
    """The OpenGL or OpenGL ES context that is current on this thread. The workload `fn()` draws in it.

    `deadline` is the longest wait for the GPU, in seconds. `extension` chooses between
    "GL_INTEL_performance_query" and "GL_AMD_performance_monitor" where a driver has both.
    """

    name = "opengl"
    basis: Basis = "timestamps"
    clears_cache = False

    def __init__(self, *, deadline: float = DEADLINE_S, extension: str | None = None) -> None:
        self.context = Context(deadline)
        self.catalogue = functools.cache(functools.partial(OpenGLCatalogue, self.context, extension))
        self._owned = ExitStack()

    @classmethod
    def headless(
        cls,
        device: int | None = None,
        *,
        es: bool = False,
        size: tuple[int, int] = (256, 256),
        deadline: float = DEADLINE_S,
        extension: str | None = None,
    ) -> Self:
        """Makes a context with an off-screen framebuffer of `size`, which stays current until `close`.

        `device` counts EGL's devices as `gpugauge doctor` lists them. Left out, hardware comes first.
        """
        with headless.make_current(device, es, size) as undo:
            made = cls(deadline=deadline, extension=extension)
            made._owned = undo.pop_all()
        made._owned.callback(made.context.forget)
        return made

    def close(self) -> None:
        """Destroys a headless context, and makes the one from before it current. The program's own stays."""
        self._owned.close()

    def __repr__(self) -> str:
        return f"<OpenGL: {self.context.renderer}, {self.context.version_text}>"

    def describe(self) -> Device:
        return describe(self.context)

    def api(self) -> tuple[str, str | None]:
        return self.context.api()

    def marker(self) -> Timestamps:
        return Timestamps(self.context)

    @contextmanager
    def timer(self, *, back_to_back: bool = False) -> Iterator[Timer]:
        """Ignores `back_to_back`: submissions are flushed and never waited for, so they always are."""
        with Timestamps(self.context, may_stall=True) as timestamps:
            yield Timer(self.context, timestamps)

    def collector(self, names: Sequence[str]) -> "closing[Collector]":
        return closing(Collector(self.context, self.catalogue(), names))


opened = OpenGL.headless


def diagnose() -> list[Check]:
    try:
        count = len(headless.devices())
    except UnavailableError as error:
        return [Check("EGL", str(error), ok=False)]
    found = [Check("EGL", library_at(ctypes.CDLL(EGL_LIBRARY).eglGetError))]
    # Some drivers list no devices, and have only the default one.
    for device in range(count) or [None]:
        subject = f"device {device or 0}"
        try:
            with OpenGL.headless(device) as gl:
                found.extend(_device_checks(subject, gl))
        except UnavailableError as error:
            found.append(Check(subject, str(error), ok=False))
    return found


def _device_checks(subject: str, gl: OpenGL) -> Iterator[Check]:
    context = gl.context
    kind = ", in software on the CPU" if gl.describe().software else ""
    yield Check(subject, f"{context.renderer}, OpenGL {context.version_text}{kind}")
    yield Check(f"{subject} timestamps", f"{timestamp_bits(context)} bits")
    yield Check(f"{subject} statistics", f"{len(statistics.targets(context))} pipeline statistics")
    offered = [extension for extension in VENDORS if extension in context.extensions]
    if not offered:
        yield Check(f"{subject} counters", f"none: the driver has neither {' nor '.join(VENDORS)}")
    for extension in offered:
        names = VENDORS[extension](context).named
        found = f"{len(names):,} through {extension}"
        if extension == intel.EXTENSION and "Mesa" in context.version_text and INTEL_CYCLES not in names:
            remedy = "Run as root, or ask for: sysctl dev.i915.perf_stream_paranoid=0"
            yield Check(f"{subject} counters", f"{found}; the hardware's are hidden", ok=False, remedy=remedy)
        else:
            yield Check(f"{subject} counters", found)


_COVER_SCREEN = """
out vec2 at;
void main() {
    at = vec2(gl_VertexID % 3 == 1 ? 3.0 : -1.0, gl_VertexID % 3 == 2 ? 3.0 : -1.0);
    gl_Position = vec4(at, 0.0, 1.0);
}"""
_GRADIENT = """
in vec2 at;
out vec4 colour;
void main() { colour = vec4(0.5 + 0.5 * at, 0.5, 1.0); }"""
_MANDELBROT = """
in vec2 at;
out vec4 colour;
void main() {
    vec2 c = 1.5 * at - vec2(0.5, 0.0), z = c;
    int steps = 0;
    for (; steps < 100 && dot(z, z) < 4.0; steps++) z = vec2(z.x * z.x - z.y * z.y, 2.0 * z.x * z.y) + c;
    colour = vec4(vec3(steps) / 100.0, 1.0);
}"""


@contextmanager
def demo_workloads(on: OpenGL) -> Iterator[Mapping[str, Callable[..., object]]]:
    """Workloads by name. They draw into the context's framebuffer, so it should be a headless one."""
    context, gl, vertices = on.context, on.context.gl, c_uint()
    with ExitStack() as made:
        gl.glGenVertexArrays(1, byref(vertices))
        made.callback(gl.glDeleteVertexArrays, 1, byref(vertices))
        gl.glBindVertexArray(vertices)
        made.callback(gl.glUseProgram, 0)
        gradient, mandelbrot = (_drawing(context, made, shader) for shader in (_GRADIENT, _MANDELBROT))

        def frame() -> None:
            with scope("background"):
                gradient()
            with scope("fractal"):
                mandelbrot()

        yield {"gradient": gradient, "mandelbrot": mandelbrot, "frame": frame}


def link(context: Context, sources: Mapping[int, str]) -> int:
    """Compiles a shader for each stage, and links them into a program."""
    gl, linked = context.gl, c_int()
    program: int = gl.glCreateProgram()
    for stage, source in sources.items():
        shader = gl.glCreateShader(stage)
        gl.glShaderSource(shader, 1, byref(c_char_p(source.encode())), None)
        gl.glCompileShader(shader)
        gl.glAttachShader(program, shader)
        gl.glDeleteShader(shader)
    gl.glLinkProgram(program)
    gl.glGetProgramiv(program, native.GL_LINK_STATUS, byref(linked))
    if not linked:
        gl.glDeleteProgram(program)
        raise DeviceError(f"{context.renderer} refused to link a built-in shader. Update the driver.")
    return program


def _drawing(context: Context, made: ExitStack, fragment: str) -> Callable[[], None]:
    head = "#version 300 es\nprecision highp float;" if context.es else "#version 330"
    stages = {native.GL_VERTEX_SHADER: head + _COVER_SCREEN, native.GL_FRAGMENT_SHADER: head + fragment}
    program = link(context, stages)
    made.callback(context.gl.glDeleteProgram, program)

    def draw() -> None:
        context.gl.glUseProgram(program)
        context.gl.glDrawArrays(native.GL_TRIANGLES, 0, 3)

    return draw
