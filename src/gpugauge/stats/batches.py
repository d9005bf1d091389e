"""Batch means: an interval that holds when neighbouring samples are correlated.

Samples run down axis 0, and each column is a figure of its own.
"""

from dataclasses import dataclass

import numpy as np

from gpugauge.columns.arrays import Bools, Floats, Ints

# Few and long batches outlast more correlation; fewer than eight would widen the interval too much.
BATCHES = 8
# Student's t at 97.5%, by degrees of freedom.
_T = np.array(
    [np.inf, 12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228, 2.201, 2.179, 2.16, 2.145]
)
# Stopping when the interval looks narrow favours spreads that are too small by chance. In simulation this
# much more width brings the coverage back to 95%.
_STOPPING_ALLOWANCE = 1.12
# In standard errors. A steady series passes this in all but 1 look of 70.
_CLEAR_TREND = 3.4


@dataclass(frozen=True)
class Window:
    mean: Floats
    error: Floats  # the standard error of the mean
    half_width: Floats  # of the 95% interval
    change: Floats  # from the first sample to the last, along a fitted line
    trending: Bools  # whether that change stands out from the noise


def t_value(freedom: Floats | Ints) -> Floats:
    """What a standard error is multiplied by for a 95% interval. It errs on the wide side beyond 14."""
    return _T[np.clip(freedom, 0, len(_T) - 1).astype(np.intp)]


def window(samples: Floats) -> Window:
    mean = samples.mean(axis=0)
    batches = min(BATCHES, len(samples))
    if batches < 2:
        unknown = np.full_like(mean, np.inf)
        return Window(mean, unknown, unknown, np.zeros_like(mean), np.zeros(len(mean), np.bool_))
    edges = np.arange(batches + 1) * len(samples) // batches
    offsets = np.add.reduceat(samples - mean, edges[:-1], axis=0) / np.diff(edges)[:, None]
    squares = (offsets**2).sum(axis=0)
    error = np.sqrt(squares / (batches - 1) / batches)

    position = np.arange(batches) - (batches - 1) / 2
    slope = position @ offsets / (position @ position)
    explained = slope**2 * (position @ position)
    trending = (explained * (batches - 2) > _CLEAR_TREND**2 * (squares - explained)) & (batches > 2)
    return Window(mean, error, _STOPPING_ALLOWANCE * _T[batches - 1] * error, slope * batches, trending)
