"""Whether the GPU, the CPU or the display sets the pace of a swap chain's frames."""

import numpy as np

from gpugauge.analysis.results import Limit
from gpugauge.columns.arrays import Rows

_FEWEST_FRAMES = 8
# Busy for this share of a frame, the GPU or the CPU has no time to spare.
_SATURATED = 0.85
# A GPU that sets the pace makes the program wait for this share of a frame, or lags that far behind it.
_HELD_BACK = 0.1


def median_of(rows: Rows, name: str) -> int | None:
    """The median of a figure over the frames, or None unless most of them have it."""
    known = rows[name][rows[name] >= 0]
    return int(np.median(known)) if 2 * len(known) > len(rows[name]) else None


def limit_of(rows: Rows) -> Limit | None:
    """Judges the median frame. None where the figures cannot tell."""
    if len(rows["end"]) < _FEWEST_FRAMES or (time := float(np.median(rows["end"] - rows["start"]))) <= 0:
        return None
    gpu, cpu, wait = (
        None if (ns := median_of(rows, name)) is None else ns / time for name in ("gpu", "cpu", "wait")
    )
    if gpu is not None and gpu >= _SATURATED:
        # A GPU that is fed all through the frame looks busy too, but then it keeps up.
        lag = np.median(np.maximum(rows.get("done", rows["end"]), rows["end"]) - rows["end"]) / time
        return "gpu" if "done" not in rows or wait is None or max(wait, lag) >= _HELD_BACK else "cpu"
    if gpu is None or cpu is None:
        return None
    if cpu >= _SATURATED:
        return "cpu"
    if (median_of(rows, "sync_interval") or 0) > 0 or cpu + gpu < _SATURATED:
        return "display"
    return "both"
