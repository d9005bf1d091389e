"""synchronisation: a solver tests for convergence on the host in every iteration."""

import cupy

from loop import FAULT, steps

field = cupy.linspace(0, 1, 12_000_000, dtype=cupy.float32)
for _ in steps(1000, cupy.cuda.runtime.deviceSynchronize):
    change = cupy.cos(field) - field
    field += 0.5 * change
    error = change.max()
    if FAULT and float(error) < -1:  # planted
        break
