"""What NVIDIA's metrics mean: how each combines over kernels, and which of them make up the presets.

CUPTI evaluates a metric for one kernel at a time. The ratio of several kernels together is the mean of theirs
weighted by the denominators, so those are collected too. The ratio needs them anyway, so they cost no pass.
"""

import re
from collections.abc import Collection, Iterable, Iterator

from gpugauge.backends.cuda.counters.native import COUNTER, RATIO
from gpugauge.model.counters import (
    ACHIEVED_OCCUPANCY,
    ACTIVE_SMS,
    BUSIEST_SM,
    DURATION,
    UNITS,
    WAITING_ON_MEMORY,
    Combine,
)
from gpugauge.model.derived import Derived

# A base name, which the metrics of the sampling profiler begin with dotted parts, and its suffix.
_NAME = re.compile(r"((?:\w+\.)*?(\w+?)__\w+)(.*)", re.ASCII | re.DOTALL)

# CUPTI does not tell the parts of a ratio metric, but the names follow patterns. The first match counts.
_DENOMINATORS = (
    (r"(\w+)__t_sector(\w*)_hit_rate", r"\1__t_sectors\2"),
    (r"gcc__average_cache_request(\w*)_hit_rate", r"gcc__cache_requests\1"),
    (r"(\w+)__(\w*)request_hit_rate", r"\1__\2requests"),
    (r"l1tex__average_t_sectors_per_request(\w*)", r"l1tex__t_requests\1"),
    (r"(\w+)__sass_average_branch_targets_threads_uniform", r"\1__sass_branch_targets"),
    (r"smsp__\w+_per_warp_active", "smsp__warps_active"),
    (r"smsp__\w+_per_(issue_active|inst_executed|inst_issued)", r"smsp__\1"),
    (r"(sm|smsp)__(\w+_per_warp|average_warp_latency(_issue_stalled_\w+)?)", r"\1__warps_launched"),
)
_ADDING_SUFFIX = re.compile(r"\.(sum|avg|min|max)(\.peak_sustained_(active|elapsed))?")
_EXTREMES: dict[str, Combine] = {"gpu__time_start": "min", "gpu__time_end": "max"}


def split(name: str) -> tuple[str, str, str] | None:
    """The base name, the hardware unit and the suffix, if this has the form of a metric's name."""
    found = _NAME.fullmatch(name)
    return (found[1], found[2], found[3]) if found else None


def combining(base: str, unit: str, suffix: str, kind: int) -> tuple[Combine, str | None]:
    """How the metric combines, and for a ratio the metric that would be its denominator."""
    if kind == RATIO:
        for pattern, denominator in _DENOMINATORS:
            if found := re.fullmatch(pattern, base):
                return "ratio", found.expand(denominator) + ".sum"
        return "none", None
    if _ADDING_SUFFIX.fullmatch(suffix):
        return _EXTREMES.get(base, "sum"), None
    if suffix.endswith(".per_second"):
        return "ratio", DURATION
    if kind == COUNTER and ".pct_of_" in suffix:
        return "ratio", base + suffix.replace("pct_of_", "")
    # What is left is a rate for each cycle, or a throughput, which is such a rate over a constant peak.
    return "ratio", f"{unit}__cycles_{'active' if suffix.endswith('_active') else 'elapsed'}.avg"


_OF_PEAK = ".avg.pct_of_peak_sustained_elapsed"
_OF_ACTIVE_PEAK = ".avg.pct_of_peak_sustained_active"
_PEAK_RATE = ".sum.peak_sustained_elapsed.per_second"


def _stalled(reason: str) -> str:
    return f"smsp__warp_issue_stalled_{reason}_per_warp_active.pct"


# A chip gets those of these that it has. Tegra chips have no DRAM counters, and newer chips renamed some.
_NATIVE = {
    "memory": (
        "dram__bytes_read.sum",
        "dram__bytes_op_read.sum",
        "dram__bytes_write.sum",
        "dram__bytes_op_write.sum",
        "gpu__dram_throughput" + _OF_PEAK,
        "lts__t_bytes.sum",
        "lts__t_sector_hit_rate.pct",
        "l1tex__t_bytes.sum",
        "l1tex__t_sector_hit_rate.pct",
        "l1tex__average_t_sectors_per_request_pipe_lsu_mem_global_op_ld.ratio",
        "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    ),
    "compute": (
        "sm__throughput" + _OF_PEAK,
        "smsp__inst_executed.sum",
        "smsp__issue_active" + _OF_ACTIVE_PEAK,
        "smsp__average_thread_inst_executed_per_inst_executed.ratio",
        *(f"sm__pipe_{pipe}_cycles_active{_OF_PEAK}" for pipe in ("tensor", "fma", "alu", "fp64")),
    ),
    "occupancy": (
        "sm__ctas_launched.sum",
        "sm__warps_launched.sum",
        "sm__cycles_active" + _OF_PEAK,
        "sm__warps_active" + _OF_ACTIVE_PEAK,
        "smsp__warps_eligible.avg.per_cycle_active",
        *map(_stalled, ("long_scoreboard", "short_scoreboard", "barrier", "math_pipe_throttle")),
    ),
    "spills": (
        *(f"smsp__inst_executed_op_local_{op}.sum" for op in ("ld", "st")),
        *(
            f"l1tex__t_{what}_pipe_lsu_mem_local_op_{op}.sum"
            for what in ("requests", "bytes")
            for op in ("ld", "st")
        ),
        "l1tex__t_sector_pipe_lsu_mem_local_op_ld_hit_rate.pct",
    ),
}
_DERIVED = {
    "bounds": ("sm_count", "dram_bytes", "peak_dram_bytes_per_s"),
    "overview": ("sm_count", "dram_bytes", "peak_dram_bytes_per_s", "flops", "peak_flops_per_s"),
    "memory": ("dram_bytes", "dram_bytes_per_s"),
    "compute": ("flops", "flops_per_s"),
    "occupancy": ("sm_count",),
}

_STALL = re.compile(r"smsp__warp_issue_stalled_\w+_per_warp_active")
# The forms of the add, multiply and fused instructions, and how many numbers each works on.
_SCALAR = {"f{}": 1, "d{}": 1, "h{}": 2, "f{}2": 2}
# One counter for each type of operand. Others split these by sparsity, or sample them.
_TENSOR = re.compile(r"sm__ops_path_tensor_src_(?!\w*(sparsity|realtime))\w+")


def presets_of(bases: Collection[str]) -> dict[str, tuple[str | Derived, ...]]:
    """The presets of a chip that has these base metrics."""
    derived = {made.name: made for made in _derived(bases)}
    stalls = [f"{base}.pct" for base in bases if _STALL.fullmatch(base)]
    bounds = [ACTIVE_SMS, BUSIEST_SM, ACHIEVED_OCCUPANCY, DURATION]
    for unit in (unit for unit in UNITS.values() if not unit.is_whole):
        bounds += _among(unit.counters, bases)[: 1 if unit.side == "compute" else None]
    native = {"bounds": bounds, "overview": [*bounds, WAITING_ON_MEMORY], **_NATIVE, "stalls": stalls}
    return {
        preset: (
            *_among(names, bases),
            *(derived[name] for name in _DERIVED.get(preset, ()) if name in derived),
        )
        for preset, names in native.items()
    }


def _among(names: Iterable[str], bases: Collection[str]) -> list[str]:
    return [name for name in names if (parts := split(name)) and parts[0] in bases]


def _derived(bases: Collection[str]) -> Iterator[Derived]:
    yield Derived("sm_count", "sm__cycles_elapsed.sum / sm__cycles_elapsed.avg", None, "SMs in the GPU")
    if "dram__bytes" in bases:
        yield Derived("dram_bytes", "dram__bytes.sum", "byte", "bytes read from and written to DRAM")
        yield Derived("dram_bytes_per_s", "1e9 * dram__bytes.sum / time", "byte/second", "DRAM traffic")
        yield Derived("peak_dram_bytes_per_s", "dram__bytes" + _PEAK_RATE, "byte/second", "DRAM's peak rate")
    paths = list(_arithmetic(bases))
    flops = " + ".join(count for count, _ in paths)
    seconds_at_peak = " + ".join(seconds for _, seconds in paths)
    yield Derived("flops", flops, "flop", "floating-point operations, and all those of the tensor cores")
    yield Derived("flops_per_s", f"1e9 * ({flops}) / time", "flop/second", "the rate of those operations")
    yield Derived(
        "peak_flops_per_s",
        f"({flops}) / ({seconds_at_peak})",
        "flop/second",
        "the peak rate for this mix of operations",
    )


def _arithmetic(bases: Collection[str]) -> Iterator[tuple[str, str]]:
    """For each kind of arithmetic, formulas for the operations done and the least time they could take."""
    for form, width in _SCALAR.items():
        add, mul, fma = (_instructions(form.format(operation)) for operation in ("add", "mul", "fma"))
        if fma in bases:
            count = f"{width} * ({add}.sum + {mul}.sum + 2 * {fma}.sum)"
            yield count, f"{count} / max({2 * width} * {fma}{_PEAK_RATE}, 1)"
    if count := " + ".join(f"{base}.sum" for base in sorted(filter(_TENSOR.fullmatch, bases))):
        # The stated peaks assume sparse operands. The pipe's busy time holds for dense ones too.
        busy = f"sm__pipe_tensor_cycles_active{_OF_PEAK} / 100 * {DURATION} / 1e9"
        yield count, f"min({count}, 1) * {busy}"


def _instructions(opcode: str) -> str:
    return f"sm__sass_thread_inst_executed_op_{opcode}_pred_on"
