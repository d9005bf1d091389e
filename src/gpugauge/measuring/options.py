"""The options of a measurement, checked before anything runs, and the device if none was named."""

import inspect
import operator
from collections.abc import Callable
from dataclasses import dataclass

from gpugauge.backends.protocols import Backend
from gpugauge.backends.registry import package
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.model.measurement import Cache, Regime
from gpugauge.stats.estimates import PRECISION, check_precision
from gpugauge.stats.stopping import TIMEOUT_S

Workload = Callable[..., object]

# The back ends whose workloads take no argument, and find their context by themselves.
_IMPLICIT = ("cuda", "opengl")


@dataclass(frozen=True)
class Options:
    precision: float = PRECISION
    timeout: float = TIMEOUT_S
    iterations: int | None = None
    repeats: int = 1
    setup: Workload | None = None
    cache: Cache | None = None
    regime: Regime = "burst"
    copies: bool = True
    kernels: str | None = None

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if not self.timeout > 0:
            raise InputError(f"timeout is a number of seconds above 0; got {self.timeout!r}.")
        _check_count("repeats", self.repeats)
        if self.iterations is not None:
            _check_count("iterations", self.iterations)
        if self.cache not in (None, "cold", "warm"):
            raise InputError(f'cache is "cold" or "warm"; got {self.cache!r}.')
        if self.regime not in ("burst", "sustained"):
            raise InputError(f'regime is "burst" or "sustained"; got {self.regime!r}.')
        if not isinstance(self.kernels, str | None):
            raise InputError(f'kernels is one pattern, such as "gemm|softmax"; got {self.kernels!r}.')
        if self.setup is not None:
            check_callable("setup", self.setup)

    def cache_on(self, on: Backend) -> Cache:
        if self.cache == "cold" and not on.clears_cache:
            raise InputError(
                f'The {on.api()[0]} back end cannot clear the cache. Leave out cache="cold", '
                "and the result is labelled warm."
            )
        return self.cache or ("cold" if on.clears_cache else "warm")

    def bound_setup(self) -> Workload | None:
        """`setup`, taking the workload's arguments whether or not it wants them."""
        setup = self.setup
        return setup if setup is None or needs_argument(setup) else lambda *_: setup()


def _check_count(name: str, value: int) -> None:
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise InputError(f"{name} is a whole number of at least 1; got {value!r}.")


def check_callable(role: str, value: object) -> None:
    if not callable(value):
        raise InputError(
            f"The {role} must be a function to call, as in lambda: a @ b; got a {type(value).__name__}."
        )


def needs_argument(function: Workload) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a native function without a signature
        pass
    return False


def choose_backend(on: object, workload: Workload, setup: Workload | None) -> Backend:
    if on is not None:
        if not isinstance(on, Backend) or isinstance(on, type):
            raise InputError(
                f"on= takes gg.CUDA(), gg.OpenGL(), gg.Vulkan(...) or gg.WebGPU(...); got {on!r}."
            )
        return on
    if needs_argument(workload):
        if (only := package("webgpu").current()) is not None:
            return only
        raise InputError(
            "The workload takes an argument, so it seems to record commands. "
            "Say for which device, with on=gg.WebGPU(device) or on=gg.Vulkan(...)."
        )
    if not (found := _contexts()):
        # Libraries make their context on first use.
        if setup is not None:
            setup()
        workload()
        found = _contexts()
    if not found:
        raise NoWorkError(
            "The workload launched nothing on a GPU: after one call, this process has no CUDA or OpenGL "
            "context. Check that its data is on the GPU. `gpugauge doctor` shows which drivers there are."
        )
    if len(found) > 1:
        raise InputError(
            "This thread has both a CUDA and an OpenGL context, so it is not clear which the workload uses. "
            "Say which, with on=gg.CUDA() or on=gg.OpenGL()."
        )
    return found[0]


def _contexts() -> list[Backend]:
    return [backend for name in _IMPLICIT if (backend := package(name).current()) is not None]
