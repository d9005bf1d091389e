"""`gg.OpenGL`, the OpenGL back end as users pass it to `on=`, and what `gpugauge doctor` says of it."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Self

from gpugauge.backends.graphics import DEADLINE_S, Closing, library_at
from gpugauge.backends.graphics.counters import INTEL_CYCLES
from gpugauge.backends.opengl import headless, intel, statistics
from gpugauge.backends.opengl.catalogue import VENDORS, OpenGLCatalogue
from gpugauge.backends.opengl.collector import Collector
from gpugauge.backends.opengl.context import Context, describe
from gpugauge.backends.opengl.demo import demo_workloads
from gpugauge.backends.opengl.functions import EGL_LIBRARY, GLError
from gpugauge.backends.opengl.queries import timestamp_bits
from gpugauge.backends.opengl.timestamps import Timer, Timestamps
from gpugauge.backends.protocols import Check
from gpugauge.model.errors import UnavailableError
from gpugauge.model.measurement import Basis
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
        self._extension = extension
        self._catalogue: OpenGLCatalogue | None = None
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
        return "OpenGL ES" if self.context.es else "OpenGL", "{}.{}".format(*self.context.version)

    def marker(self) -> Timestamps:
        return Timestamps(self.context)

    @contextmanager
    def timer(self, *, back_to_back: bool = False) -> Iterator[Timer]:
        """Ignores `back_to_back`: submissions are flushed and never waited for, so they always are."""
        with Timestamps(self.context, may_stall=True) as timestamps:
            yield Timer(self.context, timestamps)

    def catalogue(self) -> OpenGLCatalogue:
        if self._catalogue is None:
            self._catalogue = OpenGLCatalogue(self.context, self._extension)
        return self._catalogue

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
