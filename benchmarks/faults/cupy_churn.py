"""allocator_churn: the memory pool is emptied in every step."""

import cupy

from loop import FAULT, steps

field = cupy.ones(50_000_000, cupy.float32)
for _ in steps(60, cupy.cuda.runtime.deviceSynchronize):
    field = cupy.sqrt(field * field + 1) - cupy.sin(field)
    if FAULT:
        cupy.get_default_memory_pool().free_all_blocks()  # planted
