"""`gg.CUDA`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from gpugauge.backends.counting import Catalogue, Collector, Profiler
from gpugauge.backends.cuda import driver, nvml
from gpugauge.backends.cuda.timer import CudaTimer
from gpugauge.backends.protocols import ClockReading, Timer
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Basis
from gpugauge.model.source import Device


class CUDA:
    """An NVIDIA GPU by its CUDA index or, without one, the GPU that the workload turns out to use."""

    name = "cuda"
    basis: Basis = "busy"
    clears_cache = True

    def __init__(self, index: int | None = None) -> None:
        driver.initialise()
        count = driver.device_count()
        if index is not None and index not in range(count):
            raise InputError(f"There is no CUDA device {index!r}: this process sees {count}, from 0.")
        self._asked_for = index
        self.index = index if index is not None else driver.current_device() or 0

    def __repr__(self) -> str:
        return f"CUDA({self.index})"

    def describe(self) -> Device:
        return nvml.describe(self.index)

    def api(self) -> tuple[str, str | None]:
        return "CUDA", driver.version()

    def read_clock(self) -> ClockReading | None:
        return nvml.read_clock(driver.device_uuid(self.index))

    @contextmanager
    def timer(self, *, back_to_back: bool = False) -> Iterator[Timer]:
        with ExitStack() as resources:
            yield CudaTimer(self._asked_for, self._found, back_to_back, resources)

    def catalogue(self) -> Catalogue:
        from gpugauge.backends.cuda.counters.session import device_catalogue

        return device_catalogue(self.index)

    @contextmanager
    def collector(self, names: Sequence[str]) -> Iterator[Collector]:
        from gpugauge.backends.cuda.code.known_kernels import introducing, is_traced
        from gpugauge.backends.cuda.counters.collector import RangeCollector

        with ExitStack() as resources:
            yield RangeCollector(self.index, names, nullcontext if is_traced() else introducing, resources)

    @contextmanager
    def profiler(
        self, call: Callable[[], object], setup: Callable[[], object], cold: bool
    ) -> Iterator[Profiler]:
        from gpugauge.backends.cuda.code.profiler import CudaProfiler

        with ExitStack() as resources:
            yield CudaProfiler(self.index, call, setup, cold, resources)

    @staticmethod
    def release_counters() -> None:
        """Give back the counters and the GPU memory that the last measurement with counters kept."""
        from gpugauge.backends.cuda.counters.session_cache import release

        release()

    def _found(self, index: int) -> None:
        self.index = index
