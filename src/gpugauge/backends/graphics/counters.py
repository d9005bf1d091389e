"""Counters that more than one graphics API reaches, so that they have one name and one set of presets."""

from collections.abc import Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gpugauge.model.counters import Counter

if TYPE_CHECKING:
    from numpy.typing import NDArray

Presets = Mapping[str, Sequence[str]]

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

STATISTICS_PRESETS: Presets = {
    "overview": (
        "vertices_submitted",
        "primitives_submitted",
        "vertex_shader_invocations",
        "fragment_shader_invocations",
        "compute_shader_invocations",
    ),
    "compute": ("compute_shader_invocations",),
}

# Mesa gives these names to Intel's hardware counters in OpenGL and in Vulkan.
INTEL_CYCLES = "GPU Core Clocks"
INTEL_PRESETS: Presets = {
    "overview": ("GPU Busy", "AVG GPU Core Frequency", "EU Active", "EU Stall"),
    "memory": (
        "GTI Read Throughput",
        "GTI Write Throughput",
        "L3 Shader Throughput",
        "SLM Bytes Read",
        "SLM Bytes Written",
        "Shader Memory Accesses",
        "Sampler Texels",
        "Sampler Texels Misses",
    ),
    "compute": ("EU Active", "EU Stall", "CS Threads Dispatched"),
    "occupancy": ("EU Thread Occupancy", "CS Threads Dispatched", "FS Threads Dispatched"),
}


def presets_among(offered: Container[str], *tables: Presets) -> dict[str, list[str]]:
    """The tables joined, without counters that the device lacks or presets that end up empty."""
    presets: dict[str, list[str]] = {}
    for table in tables:
        for preset, names in table.items():
            presets.setdefault(preset, []).extend(name for name in names if name in offered)
    return {preset: names for preset, names in presets.items() if names}


def as_column(values: Sequence[int | float | bytes | None]) -> "NDArray[Any]":
    """A counter's values as an array: uint64 for counts, objects for reports, and else float64 with NaN."""
    import numpy as np  # the graphics layers use the rest of this module without it

    kinds = set(map(type, values))
    return np.array(values, np.uint64 if kinds <= {int} else object if bytes in kinds else np.float64)
