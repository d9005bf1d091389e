"""launch_bound: a matrix is scaled one row at a time."""

import cupy

from loop import FAULT, steps

matrix = cupy.ones((500, 4096), cupy.float32)
scales = cupy.linspace(0.99, 1.01, 500, dtype=cupy.float32)
for _ in steps(40, cupy.cuda.runtime.deviceSynchronize):
    if FAULT:
        for row in range(len(matrix)):
            matrix[row] *= scales[row]  # planted
    else:
        matrix *= scales[:, None]
    cupy.tanh(matrix, out=matrix)
