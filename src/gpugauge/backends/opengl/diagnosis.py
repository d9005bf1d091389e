"""What `gpugauge doctor` says of OpenGL."""

import ctypes
from collections.abc import Iterator

from gpugauge.backends.graphics import library_at
from gpugauge.backends.graphics.counters import INTEL_CYCLES
from gpugauge.backends.opengl import headless, intel, statistics
from gpugauge.backends.opengl.backend import OpenGL
from gpugauge.backends.opengl.functions import EGL_LIBRARY
from gpugauge.backends.opengl.queries import timestamp_bits
from gpugauge.backends.opengl.vendors import VENDORS
from gpugauge.backends.protocols import Check
from gpugauge.model.errors import UnavailableError


def checks() -> list[Check]:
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
