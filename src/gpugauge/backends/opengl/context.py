"""One OpenGL context: its device, what it offers, whether it is current, and waits with a deadline."""

import re
import time
import uuid
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from ctypes import byref, c_int, c_uint, create_string_buffer
from functools import cached_property
from itertools import repeat

from gpugauge.backends.graphics import DEADLINE_S, wait_for
from gpugauge.backends.opengl import native
from gpugauge.backends.opengl.functions import Functions, WindowSystem, checked, current_window_system
from gpugauge.model.errors import DeviceError, InputError, UnavailableError
from gpugauge.model.source import VENDORS, Device

# Once the GPU has run everything, results are at most one sampling period of its counters away.
_GRACE_S = 3.0
# Ctrl+C is noticed between waits.
_LONGEST_WAIT_NS = 100_000_000
# A lost context answers that results are available, and then writes none.
_NOT_WRITTEN = 2**64 - 1

Version = tuple[int, int]

_SOFTWARE = re.compile(r"llvmpipe|softpipe|SwiftShader|Basic Render Driver|GDI Generic", re.IGNORECASE)
# OpenGL gives no PCI ids, only names.
_VENDOR_IDS = {name: number for number, name in VENDORS.items()} | {"ATI": 0x1002, "freedreno": 0x5143}


class Context:
    """The context that is current on this thread. `deadline` is the longest wait for the GPU, in seconds."""

    def __init__(self, deadline: float = DEADLINE_S, system: WindowSystem | None = None) -> None:
        if not isinstance(deadline, int | float) or not deadline > 0:
            raise InputError(f"deadline is a number of seconds above 0; got {deadline!r}.")
        system = system or current_window_system()
        if system is None:
            raise UnavailableError(
                "No OpenGL context is current on this thread (looked for EGL, GLX and WGL). Make yours "
                "current first, or use gg.OpenGL.headless()."
            )
        self.system = system
        self.handle = system.current_context()
        self.deadline = deadline
        self._put_off: list[Callable[[], None]] | None = None  # a list while the GPU is past its deadline
        self.gl = Functions(self._address, native.FUNCTIONS)
        self.vendor = self._string(native.GL_VENDOR)
        self.renderer = self._string(native.GL_RENDERER)
        self.version_text = self._string(native.GL_VERSION)
        self.es = self.version_text.startswith("OpenGL ES")
        numbers = re.search(r"(\d+)\.(\d+)", self.version_text)
        self.version = (int(numbers[1]), int(numbers[2])) if numbers else (0, 0)

    def _address(self, name: str) -> int | None:
        return self.system.address(f"{name}EXT" if name in native.SUFFIXED_IN_ES and self.es else name)

    def _string(self, name: int) -> str:
        return (self.gl.glGetString(name) or b"").decode(errors="replace")

    def api(self) -> tuple[str, str]:
        return "OpenGL ES" if self.es else "OpenGL", "{}.{}".format(*self.version)

    def integer(self, name: int) -> int:
        value = c_int()
        self.gl.glGetIntegerv(name, byref(value))
        return value.value

    @cached_property
    def extensions(self) -> frozenset[str]:
        self.require_current()
        if self.version < (3, 0):
            return frozenset(self._string(native.GL_EXTENSIONS).split())
        indices = range(self.integer(native.GL_NUM_EXTENSIONS))
        return frozenset(self.gl.glGetStringi(native.GL_EXTENSIONS, i).decode() for i in indices)

    def has(self, extension: str, gl: Version | None = None, es: Version | None = None) -> bool:
        """Whether it has the extension, or is of a version of OpenGL or OpenGL ES that includes it."""
        since = es if self.es else gl
        return (since is not None and self.version >= since) or extension in self.extensions

    def require(self, extension: str, gl: Version | None = None, es: Version | None = None) -> None:
        self.require_current()
        if not self.has(extension, gl, es):
            raise UnavailableError(
                f"{self.renderer} ({self.version_text}) lacks {extension}. `gpugauge doctor` shows what "
                "each device and API offers."
            )

    def is_current(self) -> bool:
        return self.system.current_context() == self.handle

    def forget(self) -> None:
        """Call it before the context is destroyed, since a later one may get the same handle."""
        self.handle = -1

    def require_current(self) -> None:
        if not self.is_current():
            raise UnavailableError(
                f"The OpenGL context on {self.renderer} is not current on this thread: it was closed or "
                "released, or belongs to another thread. Make it current, or take the one that is with "
                "gg.OpenGL()."
            )

    def checked(self, call: str, advice: str = "") -> AbstractContextManager[None]:
        """Turns a GL error of the calls inside into a GLError. Errors that were pending stay pending."""
        self.require_current()
        return checked(self.gl, self.has("GL_KHR_debug", (4, 3), (3, 2)), call, advice)

    def barrier(self) -> None:
        """Keeps the next dispatch from starting beside the last one, ahead of its own timestamp."""
        if self.has("GL_ARB_shader_image_load_store", (4, 2), (3, 1)):
            self.gl.glMemoryBarrier(native.GL_ALL_BARRIER_BITS)

    def finish(self, progress: Callable[[], int] = int) -> None:
        """glFinish with a deadline, which starts again whenever `progress` has grown."""
        self.require("GL_ARB_sync", (3, 2), (3, 0))
        fence = self.gl.glFenceSync(native.GL_SYNC_GPU_COMMANDS_COMPLETE, 0)
        try:
            reached, end = 0, time.monotonic() + self.deadline
            while not self._signalled(fence):
                if (now_reached := progress()) > reached:
                    reached, end = now_reached, time.monotonic() + self.deadline
                elif time.monotonic() > end:
                    self._put_off = self._put_off or []
                    raise DeviceError(
                        f"{self.renderer} did not finish its work within {self.deadline:g} s. If the work "
                        "really takes that long, pass gg.OpenGL(deadline=SECONDS); if not, the GPU has hung."
                    )
        finally:
            self.gl.glDeleteSync(fence)
        put_off, self._put_off = self._put_off or [], None
        for call in put_off:
            call()

    def call_when_responsive(self, call: Callable[[], None]) -> None:
        """Makes a call that blocks on the GPU. After a missed deadline, that waits until the GPU answers."""
        if self._put_off is None:
            call()
        else:
            self._put_off.append(call)

    def _signalled(self, fence: int) -> bool:
        status = self.gl.glClientWaitSync(fence, native.GL_SYNC_FLUSH_COMMANDS_BIT, _LONGEST_WAIT_NS)
        if status == native.GL_WAIT_FAILED:
            raise DeviceError(f"glClientWaitSync gave GL_WAIT_FAILED on {self.renderer}. Make a new context.")
        return bool(status != native.GL_TIMEOUT_EXPIRED)

    def wait_for(
        self,
        available: Callable[[], bool],
        what: str,
        advice: str = "The driver may have lost it.",
        progress: Callable[[], int] = int,
    ) -> None:
        """Waits for the GPU's work, and then a little longer for a result of it."""
        self.finish(progress)
        grace_s = min(self.deadline, _GRACE_S)
        if not wait_for(available, grace_s):
            raise DeviceError(
                f"{self.renderer} finished its work, but {what} did not arrive in {grace_s:g} s. {advice}"
            )

    def target_state(self, target: int, what: int) -> int:
        """Asks about one kind of query: how many bits it has, or which query is active."""
        answer = c_int()
        self.gl.glGetQueryiv(target, what, byref(answer))
        return answer.value

    def new_queries(self, count: int) -> list[int]:
        names = (c_uint * count)()
        self.gl.glGenQueries(count, names)
        return names[:]

    def delete_queries(self, names: Sequence[int]) -> None:
        self.gl.glDeleteQueries(len(names), (c_uint * len(names))(*names))

    def query_available(self, name: int) -> bool:
        return self.count_available([name]) == 1

    def count_available(self, names: Sequence[int]) -> int:
        """How many of some queries have results, where those arrive in order."""
        ask, answer = self.gl.unconverted("glGetQueryObjectuiv"), c_uint()
        where = byref(answer)

        def missing(name: int) -> bool:
            ask(name, native.GL_QUERY_RESULT_AVAILABLE, where)
            return not answer.value

        with self._without_query_buffer():
            if not names or not missing(names[-1]):
                return len(names)
            if len(names) == 1 or missing(names[0]):
                return 0
            return bisect_left(names, True, 1, len(names) - 1, key=missing)

    def query_results(self, names: Sequence[int]) -> list[int]:
        """The 64-bit results of some queries, all of which must be available."""
        results = array("Q", [_NOT_WRITTEN]) * len(names)
        places = self.gl.pointers(range(first := results.buffer_info()[0], first + 8 * len(names), 8))
        with self._without_query_buffer():
            list(map(self.gl.hot("glGetQueryObjectui64v"), names, repeat(native.GL_QUERY_RESULT), places))
        if _NOT_WRITTEN in (values := results.tolist()):
            raise DeviceError(
                f"glGetQueryObjectui64v gave no result on {self.renderer}, as happens when a GPU reset loses "
                "the context. Make a new context."
            )
        return values

    def _without_query_buffer(self) -> AbstractContextManager[object]:
        """Unbinds the query buffer for a while, or the driver would take an address for an offset in it."""
        undo, can_bind = ExitStack(), self.has("GL_ARB_query_buffer_object", (4, 4))
        if bound := can_bind and self.integer(native.GL_QUERY_BUFFER_BINDING):
            self.gl.glBindBuffer(native.GL_QUERY_BUFFER, 0)
            undo.callback(self.gl.glBindBuffer, native.GL_QUERY_BUFFER, bound)
        return undo


def describe(context: Context) -> Device:
    """The device and driver behind a context."""
    vendor_id = _vendor_id(context)
    # The version is followed by the profile, if any, and then by the driver's own name and number.
    driver = re.sub(r"^\D*[\d.]+\s*(\(\w+ Profile\))?[\s-]*", "", context.version_text)
    return Device(
        name=context.renderer,
        uuid=_uuid(context),
        vendor=VENDORS[vendor_id] if vendor_id else context.vendor,
        vendor_id=vendor_id,
        driver=driver or None,
        software=bool(_SOFTWARE.search(context.renderer)),
    )


def _vendor_id(context: Context) -> int | None:
    # The renderer comes first: a layer such as zink is its own vendor, and names the hardware there.
    for text in (context.renderer, context.vendor):
        words = set(re.findall(r"[a-z]+", text.lower()))
        named = [number for name, number in _VENDOR_IDS.items() if name.lower() in words]
        if named:
            return min(named, key=lambda number: VENDORS[number] == "Mesa")
    return None


def _uuid(context: Context) -> str | None:
    if context.version < (3, 0) or not context.has("GL_EXT_memory_object"):  # before 3.0, the call is lacking
        return None
    context.require_current()
    raw = create_string_buffer(16)
    context.gl.glGetUnsignedBytei_vEXT(native.GL_DEVICE_UUID_EXT, 0, raw)
    return str(uuid.UUID(bytes=raw.raw)) if any(raw.raw) else None
