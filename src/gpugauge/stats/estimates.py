"""From a series of samples to an estimate of its mean, and whether that has converged.

Intervals come from batch means, so they hold when neighbouring samples are correlated. Samples run down
axis 0, and each column is a figure of its own.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gpugauge.columns.arrays import Bools, Floats, Ints
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Estimate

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


PRECISION = 0.01
# Fewer samples cannot be split into halves that each show a spread.
FEWEST_TO_JUDGE = 4
# How far, in standard errors, the older half must lie from the newer to count as warm-up. A lower bar
# would pick the newer half just when chance has moved it, and the interval would miss too often.
_CLEAR_WARM_UP = 4.0
# A second mode lies this many pooled standard deviations from the rest. The best split of a normal series
# gives 2.7, and of a uniform one 3.5.
_CLEAR_GAP = 5.0
_SMALLEST_GAP = 0.05
_SMALLEST_SHARE = 0.02
_FEWEST_IN_A_MODE = 3


@dataclass(frozen=True)
class Assessment:
    """For each column of samples: the newest half, and what the older half says of it."""

    newest: Window
    whole: Window
    warms_up: Bools  # the older half is left out
    drifts: Bools
    converged: Bools


def assess(samples: Floats, precision: float, floor: float | Floats = 0.0) -> Assessment:
    """`floor` is a half-width that is always good enough, for figures near zero."""
    count = len(samples)
    whole = window(samples)
    if count < FEWEST_TO_JUDGE:
        no = np.zeros(samples.shape[1], np.bool_)
        return Assessment(whole, whole, no, no, no)
    newest = window(samples[count // 2 :])
    tolerance = np.maximum(precision * np.abs(newest.mean), floor)
    older_gap = np.abs(samples[: count // 2].mean(axis=0) - newest.mean)
    # The second term keeps a constant series whole despite rounding.
    warms_up = older_gap > _CLEAR_WARM_UP * np.sqrt(2) * newest.error + 1e-12 * np.abs(newest.mean)
    drifts = newest.trending & (np.abs(newest.change) > tolerance / 2)
    # The quarter before the newest half must agree with it, or the warm-up may still be going on.
    settled = np.abs(samples[count // 4 : count // 2].mean(axis=0) - newest.mean) <= tolerance
    narrow = (newest.half_width <= tolerance) & (warms_up | (whole.half_width <= tolerance))
    return Assessment(newest, whole, warms_up, drifts, narrow & settled & ~drifts)


def estimate_columns(
    samples: Floats, precision: float, floor: float | Floats = 0.0, warms_up: bool | None = None
) -> list[Estimate]:
    """An estimate for each column. NaN marks a sample that a column lacks; none may lack them all.

    `warms_up` settles for all whether the older half is left out, so that parts add up to their whole.
    """
    ragged = np.asarray(np.isnan(samples).any(axis=0))
    floors = np.broadcast_to(floor, ragged.shape)
    complete = iter(_estimate_complete(samples[:, ~ragged], precision, floors[~ragged], warms_up))
    return [
        _estimate_complete(column[~np.isnan(column), None], precision, floor, warms_up)[0]
        if gaps
        else next(complete)
        for column, gaps, floor in zip(samples.T, ragged, floors, strict=True)
    ]


def estimate(samples: ArrayLike, precision: float = PRECISION, floor: float = 0.0) -> Estimate:
    """The mean of a series, taken in order, with a 95% interval that allows for correlation and warm-up."""
    series = as_series(samples)
    if not len(series):
        raise InputError("There are no samples to estimate from.")
    return _estimate_complete(series[:, None], precision, floor)[0]


def as_series(samples: ArrayLike) -> Floats:
    series = np.array(samples, np.float64).ravel()
    if not np.isfinite(series).all():
        raise InputError(f"A sample is {series[~np.isfinite(series)][0]}. Samples must be finite numbers.")
    return series


def check_precision(precision: float) -> None:
    if not 0 < precision < 1:
        raise InputError(f"precision is a share between 0 and 1, such as 0.01 for ±1%; got {precision!r}.")


def _estimate_complete(
    samples: Floats, precision: float, floor: float | Floats, warms_up: bool | None = None
) -> list[Estimate]:
    found = assess(samples, precision, floor)
    count = len(samples)
    if warms_up is not None and count >= FEWEST_TO_JUDGE:
        usable = warms_up | ~found.warms_up
        found = replace(found, warms_up=np.full_like(usable, warms_up), converged=found.converged & usable)
    by_column = {}
    for cut, scored, chosen in (
        (0, found.whole, ~found.warms_up),
        (count // 2, found.newest, found.warms_up),
    ):
        if not chosen.any():
            continue
        ordered = np.sort(samples[cut:, chosen], axis=0)
        spread = _quantiles(ordered, (0, 0.5, 0.95, 1)).T.tolist()
        for column, (least, median, p95, most), mode in zip(
            np.flatnonzero(chosen).tolist(), spread, _second_modes(ordered), strict=True
        ):
            mean, half = float(scored.mean[column]), float(scored.half_width[column])
            note = "; ".join(filter(None, (_drift(found, column, precision), mode))) or None
            converged = bool(found.converged[column])
            by_column[column] = Estimate(
                mean, mean - half, mean + half, count, converged, least, median, p95, most, note, cut
            )
    return [by_column[column] for column in sorted(by_column)]


def _quantiles(ordered: Floats, shares: tuple[float, ...]) -> Floats:
    # np.quantile would sort again, and costs more than the rest of a short measurement's statistics.
    at = np.array(shares) * (len(ordered) - 1)
    below, above = ordered[np.floor(at).astype(int)], ordered[np.ceil(at).astype(int)]
    between: Floats = below + (above - below) * (at % 1)[:, None]
    return between


def _drift(found: Assessment, column: int, precision: float) -> str | None:
    level = abs(found.newest.mean[column])
    if not level:
        return None
    if found.drifts[column]:
        return f"drift: {found.newest.change[column] / level:+.1%} over the newest half of the samples"
    # Warm-up makes later samples smaller. Larger ones mean that something changed, as in throttling.
    rise = 2 * (found.newest.mean[column] - found.whole.mean[column]) / level
    if found.warms_up[column] and rise > precision:
        return f"drift: the older half of the samples, which is left out, was {rise:.1%} lower"
    return None


def _second_modes(ordered: Floats) -> list[str | None]:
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
