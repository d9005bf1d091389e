"""Comparing two series whose samples were taken in adjacent pairs, so that what they share cancels."""

import numpy as np
from numpy.typing import ArrayLike

from gpugauge.columns.arrays import Floats
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Estimate, Verdict
from gpugauge.stats.estimates import PRECISION, as_series, estimate

MARGIN = 0.01


def ratio(old: ArrayLike, new: ArrayLike, precision: float = PRECISION) -> Estimate:
    """The mean of `new` over the mean of `old`. A mean of ratios would be biased by noise in `old`."""
    before, after = as_series(old), as_series(new)
    if len(before) != len(after):
        raise InputError(f"Paired samples need equal counts; got {len(before)} and {len(after)}.")
    found = estimate(linearised(before, after), precision)
    if found.warm_up:
        found = estimate(linearised(before, after, found.warm_up), precision)
    return Estimate(found.value, found.low, found.high, found.count, found.converged, warm_up=found.warm_up)


def linearised(before: Floats, after: Floats, warm_up: int = 0) -> Floats:
    """A value for each pair, whose mean after `warm_up` is the ratio and whose spread is its error."""
    base = before[warm_up:].mean() if len(before) else 0.0
    if base <= 0:
        raise InputError("The baseline's mean is not above zero, so there is no ratio to it.")
    level = after[warm_up:].mean() / base
    return np.asarray(level + (after - level * before) / base)


def verdict(found: Estimate, margin: float = MARGIN) -> Verdict:
    """What a ratio of new time to old says. Only the whole interval decides."""
    if found.high < 1 - margin:
        return "faster"
    if found.low > 1 + margin:
        return "slower"
    return "same" if 1 - margin <= found.low and found.high <= 1 + margin else "undecided"
