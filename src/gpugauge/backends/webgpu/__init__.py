"""WebGPU, through wgpu. It is the way to Metal and Direct3D 12."""

from gpugauge.backends.webgpu.backend import WebGPU, current, demo_workloads, diagnose, opened

__all__ = ["WebGPU", "current", "demo_workloads", "diagnose", "opened"]
