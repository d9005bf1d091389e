"""`gg.OpenGL`, the OpenGL back end as users pass it to `on=`.

Every `measure` imports this module to ask for the current context, so it imports the others only on use.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Self

from gpugauge.backends.opengl.context import DEADLINE_S, Context, describe

if TYPE_CHECKING:
    from gpugauge.backends.opengl.catalogue import Catalogue
    from gpugauge.backends.opengl.collector import Collector
    from gpugauge.backends.opengl.timestamps import Timer, Timestamps
    from gpugauge.model.measurement import Basis
    from gpugauge.model.source import Device


class OpenGL:
    """The OpenGL or OpenGL ES context that is current on this thread. The workload `fn()` draws in it.

    `deadline` is the longest wait for the GPU, in seconds. `extension` chooses between
    "GL_INTEL_performance_query" and "GL_AMD_performance_monitor" where a driver has both.
    """

    name = "opengl"
    basis: "Basis" = "timestamps"
    clears_cache = False

    def __init__(self, *, deadline: float = DEADLINE_S, extension: str | None = None) -> None:
        self.context = Context(deadline)
        self._extension = extension
        self._catalogue: Catalogue | None = None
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
        from gpugauge.backends.opengl.headless import make_current

        with make_current(device, es, size) as undo:
            made = cls(deadline=deadline, extension=extension)
            made._owned = undo.pop_all()
        made._owned.callback(made.context.forget)
        return made

    def close(self) -> None:
        """Destroys a headless context, and makes the one from before it current. The program's own stays."""
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<OpenGL: {self.context.renderer}, {self.context.version_text}>"

    def describe(self) -> "Device":
        return describe(self.context)

    def api(self) -> tuple[str, str | None]:
        return "OpenGL ES" if self.context.es else "OpenGL", "{}.{}".format(*self.context.version)

    def marker(self) -> "Timestamps":
        from gpugauge.backends.opengl.timestamps import Timestamps

        return Timestamps(self.context)

    @contextmanager
    def timer(self, *, back_to_back: bool = False) -> Iterator["Timer"]:
        """Ignores `back_to_back`: submissions are flushed and never waited for, so they always are."""
        from gpugauge.backends.opengl.timestamps import Timer, Timestamps

        with Timestamps(self.context, may_stall=True) as timestamps:
            yield Timer(self.context, timestamps)

    def catalogue(self) -> "Catalogue":
        from gpugauge.backends.opengl.catalogue import Catalogue

        if self._catalogue is None:
            self._catalogue = Catalogue(self.context, self._extension)
        return self._catalogue

    def collector(self, names: Sequence[str]) -> "closing[Collector]":
        from gpugauge.backends.opengl.collector import Collector

        return closing(Collector(self.context, self.catalogue(), names))
