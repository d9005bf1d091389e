"""Healthy: a stencil on a large grid."""

import cupy

from loop import steps

grid = cupy.ones((6000, 6000), cupy.float32)
for _ in steps(200, cupy.cuda.runtime.deviceSynchronize):
    grid[1:-1, 1:-1] = 0.25 * (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2])
