"""From CUPTI's values to readings, without those that the way of collecting has spoiled."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.counting import Readings
from gpugauge.backends.cuda.counters.catalogue import ChipCatalogue
from gpugauge.backends.cuda.counters.dry_run import DryRun
from gpugauge.columns.arrays import Floats

# A range between marks lasts 100 µs or more beyond its work. Peak rates do not depend on that.
_USES_DURATION = re.compile(r"gpu__time|_idle|_in_frame|_in_region|elapsed|per_second")
_PEAK_RATE = re.compile(r"\.peak_sustained(_elapsed\.per_second)?$")

_UNCOUNTED_TRANSFERS = "The counters are those of the kernels; copies and memsets are not in them."
_NOT_BY_KERNEL = (
    "CUPTI has no counters for single copies or the kernels of a CUDA graph, so these cover whole scopes. "
    "Launch kernels without the graph for counters and a verdict on each."
)


def readings_of(
    catalogue: ChipCatalogue, names: Sequence[str], values: Mapping[str, Floats], seen: DryRun
) -> Readings:
    count = len(values[names[0]])
    missing = {name: reason for name in names if (reason := _spoiled(name, seen))}
    kept = [name for name in names if name not in missing]
    return Readings(
        marks=np.arange(count),
        values={name: _typed(catalogue, name, values[name]) for name in kept},
        weights={name: values[below] for name, below in catalogue.denominators(kept).items()},
        dispatches=seen.names if seen.by_kernel else None,
        missing=missing,
        capacities={name: values[peak] for name, peak in catalogue.capacities(kept).items()},
        notes=(_UNCOUNTED_TRANSFERS,) * seen.transfers if seen.by_kernel else (_NOT_BY_KERNEL,),
    )


def _spoiled(name: str, seen: DryRun) -> str | None:
    if seen.by_kernel or _PEAK_RATE.search(name):
        return None
    if _USES_DURATION.search(name):
        return "it depends on elapsed time, which counters cannot take for a graph or a copy"
    if "__sass_" in name and seen.launches_graphs:
        return "it needs patched kernels, and CUPTI does not patch those of a graph"
    return None


def _typed(catalogue: ChipCatalogue, name: str, values: Floats) -> NDArray[Any]:
    counter = catalogue.find(name)
    whole = np.isfinite(values).all() and (values >= 0).all() and (values == np.rint(values)).all()
    return values.astype(np.uint64) if counter and counter.value_type == "uint64" and whole else values
