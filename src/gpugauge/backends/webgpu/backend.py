"""`gg.WebGPU`, the WebGPU back end as users pass it to `on=`."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, Self

from gpugauge.backends.counting import Catalogue, Collector
from gpugauge.backends.protocols import Marker, Timer
from gpugauge.backends.webgpu import native
from gpugauge.backends.webgpu.marker import WebGPUMarker
from gpugauge.backends.webgpu.statistics import StatisticsCatalogue, StatisticsCollector
from gpugauge.backends.webgpu.timer import WebGPUTimer
from gpugauge.model.errors import InputError, UnavailableError
from gpugauge.model.measurement import Basis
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
        return StatisticsCatalogue(self.device)

    def collector(self, names: Sequence[str]) -> AbstractContextManager[Collector]:
        return nullcontext(StatisticsCollector(self.device, names))


def current() -> WebGPU | None:
    """The program's `gg.WebGPU` if it has just one device, and else None."""
    by_device = {id(each.device): each for each in _live}
    return next(iter(by_device.values())) if len(by_device) == 1 else None
