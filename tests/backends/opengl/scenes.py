"""Work of known size for any current context, and a look at what is alive in it."""

import functools
from ctypes import byref, c_int, c_ubyte, c_uint, c_void_p

from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.backend import link
from gpugauge.backends.opengl.functions import Functions

GL_COMPUTE_SHADER = 0x91B9
GL_SHADER_STORAGE_BUFFER = 0x90D2
GL_DYNAMIC_COPY = 0x88EA

MORE_FUNCTIONS = {
    "glDispatchCompute": (None, c_uint, c_uint, c_uint),
    "glGenBuffers": (None, c_int, c_void_p),
    "glBindBufferBase": (None, c_uint, c_uint, c_uint),
    "glBufferData": (None, c_uint, c_void_p, c_void_p, c_uint),
    "glGetBufferSubData": (None, c_uint, c_void_p, c_void_p, c_void_p),
    "glViewport": (None, c_int, c_int, c_int, c_int),
    "glIsQuery": (c_ubyte, c_uint),
    "glDebugMessageCallback": (None, c_void_p, c_void_p),
    "glPopDebugGroup": (None,),
}

VERTEX = """
void main() {
    gl_Position = vec4(gl_VertexID % 3 == 1 ? 3.0 : -1.0, gl_VertexID % 3 == 2 ? 3.0 : -1.0, 0.0, 1.0);
}"""
FRAGMENT = "out vec4 colour; void main() { colour = sin(gl_FragCoord); }"
COMPUTE = """
layout(local_size_x = 64) in;
layout(std430, binding = 0) buffer Data { float values[]; };
void main() {
    float value = values[gl_GlobalInvocationID.x];
    for (int i = 0; i < 1000; i++) value = sin(value) + 1.0;
    values[gl_GlobalInvocationID.x] = value;
}"""


class Scene:
    def __init__(self, context, side=64, most_groups=1024):
        self.gl = gl = Functions(context.system.address, native.FUNCTIONS | MORE_FUNCTIONS)
        head = "#version 310 es\nprecision highp float;" if context.es else "#version 430\n"
        stages = {native.GL_VERTEX_SHADER: head + VERTEX, native.GL_FRAGMENT_SHADER: head + FRAGMENT}
        self.drawing = link(context, stages)
        self.computing = functools.cache(lambda: link(context, {GL_COMPUTE_SHADER: head + COMPUTE}))
        gl.glBindVertexArray(new_name(gl.glGenVertexArrays))
        gl.glBindBufferBase(GL_SHADER_STORAGE_BUFFER, 0, new_name(gl.glGenBuffers))
        gl.glBufferData(
            GL_SHADER_STORAGE_BUFFER, most_groups * 256, bytes(most_groups * 256), GL_DYNAMIC_COPY
        )
        gl.glViewport(0, 0, side, side)

    def draw(self, triangles=10):
        """Each triangle covers the viewport."""
        self.gl.glUseProgram(self.drawing)
        self.gl.glDrawArrays(native.GL_TRIANGLES, 0, 3 * triangles)

    def compute(self, groups=10):
        self.gl.glUseProgram(self.computing())
        self.gl.glDispatchCompute(groups, 1, 1)

    def live_queries(self):
        return [name for name in range(1, 1000) if self.gl.glIsQuery(name)]


def new_name(generate):
    name = c_uint()
    generate(1, byref(name))
    return name.value


def run_round(collector, work):
    """What the counter engine does for one round."""
    for index in range(collector.passes):
        collector.begin(index)
        collector.start()
        work()
        collector.stop()
    return collector.read()


def submit(timer, work):
    timer.begin()
    timer.mark()
    work()
    timer.mark()
    timer.submit()


def time_once(gl, work):
    with gl.timer() as timer:
        submit(timer, work)
        timings = timer.poll(wait=True)
    assert not timings.disjoint
    return timings.times_ns[1] - timings.times_ns[0]
