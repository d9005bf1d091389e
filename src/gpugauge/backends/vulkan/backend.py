"""The Vulkan back end, as users pass it to `on=`."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Literal, Self

from gpugauge.backends.vulkan import creation
from gpugauge.backends.vulkan.catalogue import VulkanCatalogue
from gpugauge.backends.vulkan.collector import VulkanCollector
from gpugauge.backends.vulkan.device import DEADLINE_SECONDS, LogicalDevice
from gpugauge.backends.vulkan.handles import as_object
from gpugauge.backends.vulkan.marker import MarkPool, VulkanMarker
from gpugauge.backends.vulkan.physical import PhysicalDevice, Requirements
from gpugauge.backends.vulkan.timer import VulkanTimer
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Basis
from gpugauge.model.source import Device

_HANDLE_KINDS = ("VkInstance", "VkPhysicalDevice", "VkDevice", "VkQueue")


class Vulkan(LogicalDevice):
    """One queue of a Vulkan device. A workload is `fn(command_buffer)`: it records, and gpugauge submits.

    Handles are integers or objects of the `vulkan` package, and workloads get their command buffer in the
    same form. Counters need what `Vulkan.requirements` lists, with the enabled features named in `features`.
    `deadline` is how many seconds a submission may take.
    """

    name = "vulkan"
    basis: Basis = "timestamps"
    clears_cache = False
    _own_instance = False

    @classmethod
    def create(
        cls,
        device: int | str | None = None,
        *,
        family: int | None = None,
        extensions: Sequence[str] = (),
        handles: Literal["int", "vulkan"] = "int",
        deadline: float = DEADLINE_SECONDS,
    ) -> Self:
        """Make a device: the best, or the one with this index or with this in its name.

        With `handles="vulkan"`, its handles and command buffers are objects of the `vulkan` package.
        """
        if handles not in ("int", "vulkan"):
            raise InputError(f'handles must be "int" or "vulkan", not {handles!r}.')
        with ExitStack() as owned:
            instance, devices = creation.create_instance(owned)
            physical = creation.choose_device(devices, device)
            index = physical.family(creation.best_family(physical).index if family is None else family).index
            addresses = (
                instance,
                physical.handle,
                *creation.create_device(owned, physical, index, extensions),
            )
            given = map(as_object, _HANDLE_KINDS, addresses) if handles == "vulkan" else addresses
            instance_given, physical_given, device_given, queue_given = given
            features = physical.requirements().features
            made = cls(
                instance_given,
                physical_given,
                device_given,
                queue_given,
                index,
                features=features,
                deadline=deadline,
            )
            made._own_instance = True
            made.keep(owned.pop_all())
        return made

    @staticmethod
    def requirements(instance: object, physical_device: object) -> Requirements:
        """The extensions and features to enable in vkCreateDevice, of those that this device offers."""
        return PhysicalDevice.from_handles(instance, physical_device).requirements()

    def describe(self) -> Device:
        self.check_open()
        # A user's instance does not tell which version of Vulkan it asked for.
        return self.physical.describe("vkGetPhysicalDeviceProperties2" if self._own_instance else None)

    def api(self) -> tuple[str, str | None]:
        return "Vulkan", self.physical.api_version()

    @contextmanager
    def timer(self, *, back_to_back: bool = False) -> Iterator[VulkanTimer]:
        with self.holding() as owned:
            yield VulkanTimer(self, owned, back_to_back=back_to_back)

    def catalogue(self) -> VulkanCatalogue:
        self.check_open()
        return self._catalogue

    @cached_property
    def _catalogue(self) -> VulkanCatalogue:
        return VulkanCatalogue(self)

    def collector(self, names: Sequence[str]) -> "closing[VulkanCollector]":
        return closing(VulkanCollector(self, self.catalogue().request(names)))

    @contextmanager
    def marker(self) -> Iterator[VulkanMarker]:
        with self.holding() as owned:
            yield VulkanMarker(self, owned, self._mark_pool)

    @cached_property
    def _mark_pool(self) -> MarkPool:
        return MarkPool(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Vulkan: {self.physical.name}, queue family {self.family}>"


def current() -> None:
    """Always None, since Vulkan has no current context."""


def opened() -> Vulkan:
    return Vulkan.create()
