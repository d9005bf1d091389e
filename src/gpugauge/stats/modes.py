"""Finds a second group of samples that lies well apart from the rest."""

import numpy as np

from gpugauge.columns.arrays import Floats

# In pooled standard deviations. The best split of a normal series gives 2.7, and of a uniform one 3.5.
_CLEAR_GAP = 5.0
_SMALLEST_GAP = 0.05
_SMALLEST_SHARE = 0.02
_FEWEST_IN_A_MODE = 3


def second_modes(ordered: Floats) -> list[str | None]:
    """For each sorted column, a sentence about its second mode, or None."""
    count, columns = ordered.shape
    notes: list[str | None] = [None] * columns
    fewest = max(_FEWEST_IN_A_MODE, round(_SMALLEST_SHARE * count))
    if count < 2 * fewest:
        return notes
    mean = ordered.mean(axis=0)
    centred = ordered - mean
    sums = centred.cumsum(axis=0)[:-1]
    sizes = np.arange(1, count)[:, None]
    between = sums**2 * count / (sizes * (count - sizes))
    split = between.argmax(axis=0)
    each = np.arange(columns)
    lower_count = split + 1
    lower = mean + sums[split, each] / lower_count
    upper = mean - sums[split, each] / (count - lower_count)
    within = np.sqrt(np.maximum((centred**2).sum(axis=0) - between[split, each], 0) / count)
    clear = (upper - lower > _CLEAR_GAP * within) & (upper - lower > _SMALLEST_GAP * np.abs(mean))
    for column in np.flatnonzero(clear & (np.minimum(lower_count, count - lower_count) >= fewest)):
        share = lower_count[column] / count
        main, other = (lower, upper) if share >= 0.5 else (upper, lower)
        where = f"{other[column] / main[column]:.3g} times the rest" if main[column] else "above the rest"
        notes[column] = f"second mode: {min(share, 1 - share):.0%} of the samples are {where}"
    return notes
