"""How each of NVIDIA's metrics combines over kernels, and what each ratio is divided by.

CUPTI evaluates a metric for one kernel at a time. The ratio of several kernels together is the mean of theirs
weighted by the denominators, so those are collected too. The ratio needs them anyway, so they cost no pass.
"""

import re

from gpugauge.backends.cuda.counters.native import COUNTER, RATIO
from gpugauge.model.counters import DURATION, Combine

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
