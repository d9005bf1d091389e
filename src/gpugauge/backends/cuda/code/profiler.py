"""Looks inside a workload's kernels on CUDA: samples of their warps, and counts for each instruction."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.activity import listen
from gpugauge.backends.cuda.code import patching
from gpugauge.backends.cuda.code.cubin import Cubin
from gpugauge.backends.cuda.code.profiles import kernel_profile
from gpugauge.backends.cuda.code.sampling import Sampler, SamplerTerms, cubin_crc
from gpugauge.backends.cuda.code.tally import Function, Tally
from gpugauge.backends.cuda.context import Context
from gpugauge.backends.cuda.counters import session_cache
from gpugauge.backends.cuda.counters.session import Session
from gpugauge.backends.cuda.names import demangled
from gpugauge.model.instructions import KernelProfile, SmLimits
from gpugauge.model.measurement import Dispatch

# One period suits all workloads of up to a millisecond, so that the sampler can be kept from one to the next.
_SHORTEST_PERIOD_EXPONENT = 9
# The first gives shares to a third of a point. CUPTI takes 20 ms to decode the second.
_ENOUGH_SAMPLES, _MOST_SAMPLES = 20_000, 500_000
_MOST_CALLS = 8
_CYCLES_IN_NS = 2.0  # roughly
_MOST_DROPPED = 0.2


class CudaProfiler:
    """What it acquires is released by `resources`."""

    def __init__(
        self,
        index: int,
        call: Callable[[], object],
        setup: Callable[[], object],
        cold: bool,
        resources: ExitStack,
    ) -> None:
        self._call, self._setup, self._cold = call, setup, cold
        self._context = Context(index, resources)
        self._samples, self._counts = Tally([]), Tally(list(patching.METRICS))
        self._cubins: dict[int, Cubin] = {}
        self.notes: list[str] = []
        attributes = driver.Attribute
        self.limits = SmLimits(
            count=driver.attribute(index, attributes.SM_COUNT),
            threads=driver.attribute(index, attributes.THREADS_PER_SM),
            blocks=driver.attribute(index, attributes.BLOCKS_PER_SM),
            registers=driver.attribute(index, attributes.REGISTERS_PER_SM),
            shared_bytes=driver.attribute(index, attributes.SHARED_BYTES_PER_SM),
            reserved_shared_bytes=driver.attribute(index, attributes.RESERVED_SHARED_BYTES),
            double_slowdown=driver.attribute(index, attributes.DOUBLE_SLOWDOWN),
        )

    @property
    def counters_are_open(self) -> bool:
        return isinstance(session_cache.kept(), Session)

    def sample(self, time_ns: float) -> None:
        cycles = max(_CYCLES_IN_NS * time_ns * self.limits.count, 1)
        exponent = max(_SHORTEST_PERIOD_EXPONENT, math.ceil(math.log2(cycles / _MOST_SAMPLES)))
        calls = min(math.ceil(_ENOUGH_SAMPLES * 2**exponent / cycles), _MOST_CALLS)
        context, losses = self._context.handle, list[float]()
        terms = SamplerTerms(driver.context_id(context), exponent)
        with (
            session_cache.holding(terms, lambda: Sampler(context, terms)) as sampler,
            listen(serial=True, cubins=True) as listener,
        ):
            listener.want_kernels(False)
            self._samples = Tally(sampler.reasons)
            for _ in range(calls):
                self._run(sampler.sampling(self._samples, losses))
            listener.take(wait=True)
            self._cubins = {cubin_crc(image): Cubin(image) for image in listener.cubins}
        if (dropped := max(losses)) > _MOST_DROPPED:
            self.notes.append(f"The GPU dropped {dropped:.0%} of its samples, so shares by line are rough.")
        if self._samples.functions() and not self._cubins:
            self.notes.append(
                "CUPTI did not hand over the kernels' code, as happens once torch.profiler has run in a "
                "process. So there are no lines, and few causes."
            )

    def count_instructions(self) -> None:
        with listen(serial=True) as listener:
            listener.want_kernels(False)
            self._run(patching.counting(self._context.index, self._context.handle, self._counts))

    def profiles(self, kernels: Sequence[Dispatch]) -> dict[int, KernelProfile]:
        by_name = defaultdict(list)
        for function in self._samples.functions():
            by_name[demangled(function.name)].append(function)
        # Variants of a Triton kernel have one name, but seldom the same count of registers.
        chosen = {
            each.index: min(by_name[each.name], key=lambda function: self._register_gap(function, each))
            for each in kernels
            if by_name[each.name]
        }
        made = {
            f: kernel_profile(f, self._cubins.get(f.crc), self._samples, self._counts)
            for f in set(chosen.values())
        }
        return {index: made[function] for index, function in chosen.items()}

    def _register_gap(self, function: Function, kernel: Dispatch) -> int:
        cubin = self._cubins.get(function.crc)
        return abs((cubin.registers(function.name) if cubin else 0) - (kernel.registers or 0))

    def _run(self, watched: AbstractContextManager[None]) -> None:
        self._setup()
        if self._cold:
            driver.synchronise_all()
            self._context.clear_cache()
        with watched:
            self._call()
