"""`gg.WebGPU`, the WebGPU back end as users pass it to `on=`, with its diagnosis and its demo."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, Self

from gpugauge.backends.counting import Collector
from gpugauge.backends.graphics.counters import STATISTICS, Catalogue
from gpugauge.backends.protocols import Check, Marker, Timer
from gpugauge.backends.webgpu import native
from gpugauge.backends.webgpu.marker import WebGPUMarker
from gpugauge.backends.webgpu.measuring import OFFERED, StatisticsCollector, WebGPUTimer
from gpugauge.model.errors import InputError, UnavailableError
from gpugauge.model.measurement import Basis
from gpugauge.model.scopes import scope
from gpugauge.model.source import VENDORS, Device

_USEFUL_FEATURES = (native.TIMESTAMPS, native.IN_ENCODERS, native.IN_PASSES, native.STATISTICS)
_live: "weakref.WeakSet[WebGPU]" = weakref.WeakSet()


class WebGPU:
    """A wgpu device. Workloads get a command encoder to record into, and gpugauge submits it."""

    name = "webgpu"
    basis: Basis = "timestamps"
    clears_cache = False

    def __init__(self, device: Any) -> None:
        native.package()
        if not hasattr(device, "create_command_encoder"):
            raise InputError(f"gg.WebGPU takes a wgpu device; got {device!r}. gg.WebGPU.create() makes one.")
        if native.TIMESTAMPS not in device.features:
            raise UnavailableError(
                "This wgpu device cannot write timestamps. Request it with "
                "required_features=gg.WebGPU.features(adapter), or let gg.WebGPU.create() make one."
            )
        self.device = device
        _live.add(self)

    @staticmethod
    def features(adapter: Any) -> list[str]:
        """The features to request of an adapter, so that timing, scopes and counters all work."""
        return [feature for feature in _USEFUL_FEATURES if feature in adapter.features]

    @classmethod
    def create(cls, features: Iterable[str] = (), limits: Mapping[str, int] | None = None) -> Self:
        """Makes a device on the best adapter, with any more features and limits that the workload needs."""
        adapter = native.adapters()[0]
        wanted = [*cls.features(adapter), *features]
        return cls(adapter.request_device_sync(required_features=wanted, required_limits=dict(limits or {})))

    def __repr__(self) -> str:
        return f"WebGPU({self.describe().name!r})"

    def describe(self) -> Device:
        info = self.device.adapter.info
        return Device(
            name=info["device"],
            vendor=VENDORS.get(info["vendor_id"], info["vendor"] or None),
            vendor_id=info["vendor_id"] or None,
            product_id=info["device_id"] or None,
            driver=info["description"] or None,
            software=info["adapter_type"] == "CPU",
        )

    def api(self) -> tuple[str, str | None]:
        return "WebGPU", f"wgpu {native.package().__version__} on {self.device.adapter.info['backend_type']}"

    def timer(self, *, back_to_back: bool = False) -> AbstractContextManager[Timer]:
        native.check_alive(self.device)
        return closing(WebGPUTimer(self.device, back_to_back))

    def marker(self) -> AbstractContextManager[Marker]:
        native.check_alive(self.device)
        return closing(WebGPUMarker(self.device))

    def catalogue(self) -> Catalogue:
        if native.STATISTICS not in self.device.features:
            raise UnavailableError(
                f'This wgpu device lacks the feature "{native.STATISTICS}", so it has no counters. Request '
                "gg.WebGPU.features(adapter); Metal does not offer it. Timing works without counters=."
            )
        return Catalogue(OFFERED, STATISTICS.__getitem__)

    def collector(self, names: Sequence[str]) -> AbstractContextManager[Collector]:
        return closing(StatisticsCollector(self.device, names))


def current() -> WebGPU | None:
    """The program's `gg.WebGPU` if it has just one device, and else None."""
    by_device = {id(each.device): each for each in _live}
    return next(iter(by_device.values())) if len(by_device) == 1 else None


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


_GROUP = 256
_SHADER = """
@group(0) @binding(0) var<storage, read_write> data: array<f32>;

@compute @workgroup_size(GROUP)
fn main(@builtin(global_invocation_id) id: vec3u) {
    var value = data[id.x];
    for (var i = 0; i < STEPS; i++) { value = value * 0.5 + 1.0; }
    data[id.x] = value;
}
"""


@contextmanager
def demo_workloads(on: WebGPU) -> Iterator[Mapping[str, Callable[..., object]]]:
    device = on.device
    floats = 1 << 16 if on.describe().software else 1 << 23
    data = device.create_buffer(size=4 * floats, usage="STORAGE|COPY_DST")

    def kernel(label: str, steps: int, groups: int) -> Callable[[Any], None]:
        code = _SHADER.replace("GROUP", str(_GROUP)).replace("STEPS", str(steps))
        stage = {"module": device.create_shader_module(code=code), "entry_point": "main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": 0, "resource": {"buffer": data}}]
        bindings = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

        def record(encoder: Any) -> None:
            compute = encoder.begin_compute_pass(label=label)
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(groups)
            compute.end()

        return record

    stream = kernel("stream", 1, floats // _GROUP)
    iterate = kernel("iterate", 64, floats // _GROUP)
    refine = kernel("refine", 64, floats // _GROUP // 8)

    def step(encoder: Any) -> None:
        with scope("fill", encoder):
            encoder.clear_buffer(data)
            stream(encoder)
        with scope("solve", encoder):
            iterate(encoder)
            with scope("refine", encoder):
                refine(encoder)

    try:
        yield {"stream": stream, "step": step}
    finally:
        data.destroy()
