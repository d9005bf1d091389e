"""One small program for each graphics API, which submits its own commands and has two frames in flight."""

from contextlib import ExitStack, contextmanager
from time import perf_counter_ns

import gpugauge as gg
from gpugauge.backends.vulkan.demo import Scramble
from gpugauge.backends.vulkan.device import CommandBuffer
from tests.backends.opengl.scenes import Scene
from tests.backends.webgpu.jobs import Jobs


class OpenGLProgram(ExitStack):
    def __init__(self):
        super().__init__()
        self.on = self.enter_context(gg.OpenGL.headless())
        self._scene = Scene(self.on.context)
        self.wait = self._scene.gl.glFinish

    @contextmanager
    def submission(self):
        yield None
        self._scene.gl.glFlush()

    def job(self, commands):
        self._scene.draw(1)


class VulkanProgram(ExitStack):
    def __init__(self):
        super().__init__()
        self.on = self.enter_context(gg.Vulkan.create())
        owned = self.enter_context(self.on.holding())
        self._scramble = Scramble(self.on, owned, groups=10, steps=200)
        self._buffers = [CommandBuffer(self.on, owned) for _ in range(2)]
        self._submitted = 0
        self.wait = self.on.finish

    @contextmanager
    def submission(self):
        buffer = self._current = self._buffers[self._submitted % 2]
        if self._submitted >= 2:
            buffer.wait()
        buffer.begin()
        yield buffer.handle
        buffer.submit()
        self._submitted += 1

    def job(self, commands):
        self._scramble(commands)
        self._current.barrier()


class WebGPUProgram(ExitStack):
    def __init__(self):
        super().__init__()
        self._jobs = Jobs(steps=200)
        self.on, self.job, self.wait = self._jobs.on, self._jobs.compute, self._jobs.wait

    @contextmanager
    def submission(self):
        encoder = self._jobs.device.create_command_encoder()
        yield encoder
        self._jobs.submit(encoder)


PROGRAMS = {"opengl": OpenGLProgram, "vulkan": VulkanProgram, "webgpu": WebGPUProgram}


def draw_frame(program):
    with program.submission() as commands, gg.scope("frame", commands):
        with gg.scope("light", commands):
            program.job(commands)
        with gg.scope("heavy", commands):
            for _ in range(8):
                program.job(commands)


def awaited_frames(program, count, between=lambda: None):
    """Draws frames, and gives the host's times before each began and after it had waited for it."""
    bounds = []
    for _ in range(count):
        began_ns = perf_counter_ns()
        draw_frame(program)
        program.wait()
        bounds.append((began_ns, perf_counter_ns()))
        gg.frame()
        between()
    return bounds


def rows(capture, table="work"):
    return sorted(capture.table(table).to_pylist(), key=lambda row: (row["start_ns"], -row["end_ns"]))


def worst_overrun_ns(capture, bounds):
    """How far any range lies outside the time from its submission to the host's wait. Below 0 is inside."""
    origin_ns, work = capture.sources[0].clock.origin_ns, rows(capture)
    assert len(work) == 3 * len(bounds)
    assert all(bounds[row["frame"]][0] <= origin_ns + row["submit_ns"] for row in work)
    return max(
        max(row["submit_ns"] - row["start_ns"], origin_ns + row["end_ns"] - bounds[row["frame"]][1])
        for row in work
    )
