"""WebGPU, through wgpu. It is the way to Metal and Direct3D 12."""

from contextlib import AbstractContextManager, nullcontext

from gpugauge.backends.protocols import Check
from gpugauge.backends.webgpu import native
from gpugauge.backends.webgpu.backend import WebGPU, current
from gpugauge.backends.webgpu.demo import demo_workloads
from gpugauge.model.errors import UnavailableError

__all__ = ["WebGPU", "current", "demo_workloads", "diagnose", "opened"]

_OFFERS = {
    native.TIMESTAMPS: "timestamps",
    native.IN_PASSES: "scopes inside passes",
    native.STATISTICS: "pipeline statistics",
}


def opened() -> AbstractContextManager[WebGPU]:
    return nullcontext(WebGPU.create())


def diagnose() -> list[Check]:
    try:
        wgpu = native.package()
    except UnavailableError as error:
        return [Check("wgpu", "none usable", False, str(error))]
    from wgpu.backends.wgpu_native import lib_path

    checks = [Check("wgpu", f"{wgpu.__version__} at {lib_path}")]
    try:
        adapters = native.adapters()
    except UnavailableError as error:
        return [*checks, Check("device", "none usable", False, str(error))]
    for index, adapter in enumerate(adapters):
        info = adapter.info
        software = " (software)" if info["adapter_type"] == "CPU" else ""
        offers = ", ".join(words for feature, words in _OFFERS.items() if feature in adapter.features)
        checks.append(
            Check(f"device {index}", f"{info['device']}{software} on {info['backend_type']}: {offers}")
        )
    return checks
