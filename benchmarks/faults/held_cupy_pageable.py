"""blocking_copies: each result goes to memory that is not pinned."""

import cupy
import cupyx
import numpy as np

from loop import FAULT, steps

field = cupy.ones(60_000_000, cupy.float32)
result = (np.empty if FAULT else cupyx.empty_pinned)(8_000_000, np.float32)
for _ in steps(40, cupy.cuda.runtime.deviceSynchronize):
    for _ in range(6):
        field = cupy.cos(field) + 0.5
    field[: len(result)].get(out=result)  # planted
