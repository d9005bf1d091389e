"""gpugauge: a GPU profiler for every vendor.

Names are imported on first use, so importing the package loads no driver and no heavy library.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from gpugauge.model.errors import DeviceError, GaugeError, InputError, NoWorkError, UnavailableError
from gpugauge.model.scopes import frame, scope
from gpugauge.model.version import VERSION

if TYPE_CHECKING:
    from gpugauge import stats
    from gpugauge.api.capture import Capture, open
    from gpugauge.api.comparing import Comparison, compare
    from gpugauge.api.diff import Diff, diff
    from gpugauge.api.explaining import explain
    from gpugauge.api.measurement import Measurement
    from gpugauge.api.measuring import measure
    from gpugauge.api.recording import record
    from gpugauge.backends.cuda import CUDA
    from gpugauge.backends.opengl import OpenGL
    from gpugauge.backends.vulkan import Vulkan
    from gpugauge.backends.webgpu import WebGPU
    from gpugauge.model.derived import Derived
    from gpugauge.model.measurement import Estimate

__version__ = VERSION
__all__ = [
    "CUDA",
    "Capture",
    "Comparison",
    "Derived",
    "DeviceError",
    "Diff",
    "Estimate",
    "GaugeError",
    "InputError",
    "Measurement",
    "NoWorkError",
    "OpenGL",
    "UnavailableError",
    "Vulkan",
    "WebGPU",
    "compare",
    "diff",
    "explain",
    "frame",
    "measure",
    "open",
    "record",
    "scope",
    "stats",
]

_HOMES = {
    "CUDA": "backends.cuda",
    "Capture": "api.capture",
    "Comparison": "api.comparing",
    "Derived": "model.derived",
    "Diff": "api.diff",
    "Estimate": "model.measurement",
    "Measurement": "api.measurement",
    "OpenGL": "backends.opengl",
    "Vulkan": "backends.vulkan",
    "WebGPU": "backends.webgpu",
    "compare": "api.comparing",
    "diff": "api.diff",
    "explain": "api.explaining",
    "measure": "api.measuring",
    "open": "api.capture",
    "record": "api.recording",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("stats", "triton"):
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


if "GPUGAUGE_COLLECTOR" in os.environ:  # under `gpugauge run`, which records this process's scopes
    import_module(f"{__name__}.probe.scope_listener").join_run()
