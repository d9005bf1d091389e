"""Small real workloads for `gpugauge demo` and the self-test of `gpugauge doctor`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_uint
from typing import Any

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.context import Context
from gpugauge.model.errors import DeviceError
from gpugauge.model.scopes import scope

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
def demo_workloads(on: Any) -> Iterator[Mapping[str, Callable[..., object]]]:
    """Workloads by name. They draw into the framebuffer of the `gg.OpenGL`, so it should be headless."""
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
        raise DeviceError(
            f"glLinkProgram refused a built-in shader on {context.renderer}. Update the driver."
        )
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
