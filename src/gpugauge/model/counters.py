"""One description of a hardware counter, for every back end."""

from dataclasses import dataclass
from typing import Literal

ValueType = Literal["uint32", "uint64", "int32", "int64", "float32", "float64", "bool", "bytes"]

# How the values of consecutive ranges make the value of them all.
#   "sum": they add. "max", "min": the extreme counts.
#   "ratio": they do not add; the whole is their mean, weighted by each range's denominator.
#   "formula": a derived counter is worked out anew from its inputs.
#   "none": they cannot be combined, as with an opaque report.
Combine = Literal["sum", "max", "min", "ratio", "formula", "none"]

PRESETS = ("bounds", "overview", "memory", "compute", "occupancy", "stalls", "spills")
# Every result with counters has the device's elapsed cycles under this name, if the device counts them.
CYCLES = "cycles"


@dataclass(frozen=True, slots=True)
class Counter:
    name: str  # unique in its catalogue
    group: str
    description: str | None = None
    unit: str | None = None
    value_type: ValueType = "float64"
    combine: Combine = "sum"
    range: tuple[float, float] | None = None
    max_active: int | None = None  # how many counters of its group one pass can hold


@dataclass(frozen=True)
class Unit:
    """A part of a GPU that can set the pace of a kernel."""

    side: Literal["memory", "compute"]
    counters: tuple[str, ...]  # percentages of its peak, of which the highest counts
    is_whole: bool = False  # it stands for the busiest part of its side


def _of_peak(*bases: str, rollup: str = "avg") -> tuple[str, ...]:
    return tuple(f"{base}.{rollup}.pct_of_peak_sustained_elapsed" for base in bases)


ATOMIC_UNIT = "L2's atomic unit"
# NVIDIA's counters for each unit. Those of the parts fit into one pass on an H100; the wholes take eight.
# Of a compute unit's, the first that a chip has is enough.
UNITS = {
    "DRAM": Unit("memory", _of_peak("gpu__dram_throughput")),
    "L2": Unit(
        "memory",
        _of_peak(
            "lts__t_sectors",
            "lts__t_tag_requests",
            "lts__xbar2lts_cycles_active",
            "lts__lts2xbar_cycles_active_realtime",
            "l1tex__m_l1tex2xbar_req_cycles_active",
        ),
    ),
    # Atomics on one address all go to one slice of L2.
    ATOMIC_UNIT: Unit("memory", _of_peak("lts__d_atomic_input_cycles_active", rollup="max")),
    "L1": Unit("memory", _of_peak("l1tex__data_pipe_lsu_wavefronts")),
    "L1 or L2 cache": Unit("memory", _of_peak("gpu__compute_memory_throughput"), is_whole=True),
    "instruction issue": Unit("compute", _of_peak("sm__issue_active")),
    "tensor cores": Unit("compute", _of_peak("sm__pipe_tensor_cycles_active")),
    "FP32 pipe": Unit(
        "compute",
        _of_peak("TPC.TriageCompute.sm__inst_executed_pipe_fma_realtime", "sm__pipe_fma_cycles_active"),
    ),
    "FP64 pipe": Unit(
        "compute",
        _of_peak("TPC.TriageCompute.sm__pipe_fp64_cycles_active_realtime", "sm__pipe_fp64_cycles_active"),
    ),
    "integer pipe": Unit("compute", _of_peak("sm__pipe_alu_cycles_active")),
    "special function pipe": Unit("compute", _of_peak("sm__inst_executed_pipe_xu")),
    "SMs": Unit("compute", _of_peak("sm__throughput"), is_whole=True),
}
DURATION = "gpu__time_duration.sum"  # of a kernel under counters, with a microsecond or two of its launch
ACTIVE_SMS, BUSIEST_SM = *_of_peak("sm__cycles_active"), *_of_peak("sm__cycles_active", rollup="max")
ACHIEVED_OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
WAITING_ON_MEMORY = "smsp__warp_issue_stalled_long_scoreboard_per_warp_active.pct"
# What `explain` gives a kernel that has no counters of its own, as in a graph: `sm__issue_active` by samples.
SAMPLED_ISSUE = "sampled_issue_active.pct"
