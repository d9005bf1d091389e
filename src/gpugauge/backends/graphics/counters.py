"""The counters of graphics devices: the statistics that all APIs share, the presets, and the catalogue."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gpugauge.model.counters import Counter

if TYPE_CHECKING:
    from numpy.typing import NDArray

STATISTICS = {
    name: Counter(name, "pipeline statistics", description, unit, "uint64")
    for name, unit, description in (
        ("vertices_submitted", "vertices", "Vertices that entered the pipeline"),
        ("primitives_submitted", "primitives", "Primitives that entered the pipeline"),
        ("vertex_shader_invocations", "invocations", "Runs of the vertex shader"),
        ("geometry_shader_invocations", "invocations", "Runs of the geometry shader"),
        ("geometry_shader_primitives", "primitives", "Primitives that the geometry shader emitted"),
        ("clipper_invocations", "primitives", "Primitives that reached clipping"),
        ("clipper_primitives_out", "primitives", "Primitives that left clipping"),
        ("fragment_shader_invocations", "invocations", "Runs of the fragment shader"),
        ("tessellation_control_patches", "patches", "Patches that the tessellation control shader processed"),
        ("tessellation_evaluation_invocations", "invocations", "Runs of the tessellation evaluation shader"),
        ("compute_shader_invocations", "invocations", "Runs of the compute shader"),
    )
}


def radeon_names(block: str, event: int) -> tuple[str, str]:
    """radeonsi's names for a block's event: with three digits or, in newer releases, four."""
    return f"{block}_{event:03}", f"{block}_{event:04}"


# Mesa's names. Intel's are the same in OpenGL and Vulkan. AMD's are radv's, and radeonsi's numbered events.
INTEL_CYCLES = "GPU Core Clocks"
_CYCLES = (INTEL_CYCLES, "GPU active cycles", *radeon_names("GRBM", 0))
_PRESETS = {
    "overview": (
        *("vertices_submitted", "primitives_submitted", "vertex_shader_invocations"),
        *("fragment_shader_invocations", "compute_shader_invocations"),
        *("GPU Busy", "AVG GPU Core Frequency", "EU Active", "EU Stall"),
        *("Waves", "VALU Busy", "SALU Busy", "VRAM read size", "VRAM write size"),
        *(*radeon_names("GRBM", 2), *radeon_names("SQ", 4)),
    ),
    "compute": (
        *("compute_shader_invocations", "EU Active", "EU Stall", "CS Threads Dispatched"),
        *("Instructions", "VALU Instructions", "SALU Instructions", "VALU Busy", "SALU Busy"),
        *radeon_names("SQ_CS", 4),
    ),
    "memory": (
        *("GTI Read Throughput", "GTI Write Throughput", "L3 Shader Throughput", "SLM Bytes Read"),
        *("SLM Bytes Written", "Shader Memory Accesses", "Sampler Texels", "Sampler Texels Misses"),
        *(
            "VRAM read size",
            "VRAM write size",
            "L0 cache hit ratio",
            "L1 cache hit ratio",
            "L2 cache hit ratio",
        ),
    ),
    "occupancy": ("EU Thread Occupancy", "CS Threads Dispatched", "FS Threads Dispatched", "Waves"),
}


class Catalogue:
    """The counters of one device. `describe` is called only on demand, since there may be thousands.

    If only some are `enabled`, a preset keeps to those, unless that would leave it empty.
    """

    def __init__(
        self, names: Iterable[str], describe: Callable[[str], Counter], enabled: Iterable[str] | None = None
    ) -> None:
        self._names, self._describe = dict.fromkeys(names), functools.cache(describe)
        self._enabled = set(self._names if enabled is None else enabled)

    def counters(self) -> Sequence[Counter]:
        return list(map(self._describe, self._names))

    def find(self, name: str) -> Counter | None:
        return self._describe(name) if name in self._names else None

    def presets(self) -> dict[str, list[str]]:
        offered = {preset: [n for n in names if n in self._names] for preset, names in _PRESETS.items()}
        return {p: [n for n in names if n in self._enabled] or names for p, names in offered.items() if names}

    def cycles(self) -> str | None:
        return next((name for name in _CYCLES if name in self._enabled), None)

    def passes(self, names: Sequence[str]) -> int:
        return 1


def as_column(values: Sequence[int | float | bytes | None]) -> "NDArray[Any]":
    """A counter's values as an array: uint64 for counts, objects for reports, and else float64 with NaN."""
    import numpy as np  # the graphics layers use the rest of this module without it

    kinds = set(map(type, values))
    return np.array(values, np.uint64 if kinds <= {int} else object if bytes in kinds else np.float64)
