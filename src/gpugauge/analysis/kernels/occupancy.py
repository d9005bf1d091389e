"""How many of a kernel's warps fit on an SM at once, and what keeps more from fitting."""

import math
from dataclasses import dataclass

from gpugauge.model.instructions import WARP_THREADS, SmLimits
from gpugauge.model.measurement import Dispatch

# Registers are handed to a warp in lots, from one of an SM's four parts. Shared memory comes in lots too.
_REGISTER_LOT, _PARTS, _SHARED_LOT = 256, 4, 128


@dataclass(frozen=True)
class Occupancy:
    share: float  # of the most warps that an SM can hold
    limit: str | None  # "registers", "shared memory" or "block size"; None if all fit
    blocks_per_sm: int
    warps_per_block: int
    waves: float  # the grid's blocks over those that the GPU holds at once


def theoretical_occupancy(kernel: Dispatch, sm: SmLimits) -> Occupancy | None:
    """None for what is not a kernel with a known launch."""
    if kernel.grid is None or kernel.block is None or kernel.registers is None or kernel.shared_bytes is None:
        return None
    warps, most_warps = math.ceil(math.prod(kernel.block) / WARP_THREADS), sm.threads // WARP_THREADS
    registers = _rounded_up(max(kernel.registers, 1) * WARP_THREADS, _REGISTER_LOT)
    shared_bytes = _rounded_up(max(kernel.shared_bytes + sm.reserved_shared_bytes, 1), _SHARED_LOT)
    fitting = {
        "block size": min(sm.blocks, most_warps // warps),
        "registers": sm.registers // _PARTS // registers * _PARTS // warps,
        "shared memory": sm.shared_bytes // shared_bytes,
    }
    limit = min(fitting, key=fitting.__getitem__)
    blocks = max(fitting[limit], 1)
    share = min(blocks * warps / most_warps, 1.0)
    waves = math.prod(kernel.grid) / (blocks * sm.count)
    return Occupancy(share, None if share == 1 else limit, blocks, warps, waves)


def _rounded_up(value: int, lot: int) -> int:
    return math.ceil(value / lot) * lot
