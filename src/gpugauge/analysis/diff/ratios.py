"""Ratios of estimates that come from different processes, and so cannot be paired."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.diff.results import OUTCOMES, Change, Kind, Outcome
from gpugauge.columns.arrays import Bools, Floats, Ints
from gpugauge.model.measurement import Estimate

# Two processes differ by up to this with no change at all, however narrow the interval of each.
BETWEEN_PROCESSES = 0.02
# A lone call has no interval, so only a plain change in it is called one.
_PLAIN_CHANGE = 0.25


class Intervals(NamedTuple):
    """Many estimates, in columns."""

    value: Floats
    low: Floats
    high: Floats


def ratios_of(old: Intervals, new: Intervals) -> Intervals:
    """New over old. Each end of the interval adds, in quadrature, the errors that push it that way."""

    def log_ratio(larger: Floats, smaller: Floats) -> Floats:
        return np.where(smaller > 0, np.log(larger / smaller), np.inf)

    # Equal in every figure, they are the same samples, whose errors cancel.
    same = (old.value == new.value) & (old.low == new.low) & (old.high == new.high)
    known = (old.value > 0) & (new.value > 0)
    with np.errstate(all="ignore"):
        value = np.where((old.value <= 0) & (new.value <= 0), 1.0, new.value / np.maximum(old.value, 0))
        down = np.hypot(log_ratio(new.value, new.low), log_ratio(old.high, old.value))
        up = np.hypot(log_ratio(new.high, new.value), log_ratio(old.value, old.low))
        low, high = np.where(known, value * np.exp(-down), 0.0), np.where(known, value * np.exp(up), np.inf)
    return Intervals(*(np.where(same, 1.0, figure) for figure in (value, low, high)))


def ratio_of(old: Estimate, new: Estimate) -> Estimate:
    value, low, high = (float(figure[0]) for figure in ratios_of(_column(old), _column(new)))
    return Estimate(value, low, high, min(old.count, new.count), old.converged and new.converged)


def _column(found: Estimate) -> Intervals:
    return Intervals(*np.array([[found.value], [found.low], [found.high]], np.float64))


def verdicts_of(ratio: Intervals, lone: Bools) -> Ints:
    """Places in OUTCOMES. Only the whole interval decides, except for a `lone` call, which has none."""
    plain = lone & (np.abs(ratio.value - 1) > _PLAIN_CHANGE)
    least, most = 1 - BETWEEN_PROCESSES, 1 + BETWEEN_PROCESSES
    when: dict[Outcome, Bools] = {
        "slower": (ratio.low > most) | (plain & (ratio.value > 1)),
        "faster": (ratio.high < least) | plain,
        "same": (ratio.low >= least) & (ratio.high <= most),
    }
    return np.select(
        list(when.values()), list(map(OUTCOMES.index, when)), OUTCOMES.index("undecided")
    ).astype(np.int8)


def change_of(
    kind: Kind,
    name: str,
    label: str,
    old: Estimate | None,
    new: Estimate | None,
    ratio: Estimate | None = None,
) -> Change:
    """`ratio` is for one that is known better than `old` and `new` tell."""
    verdict: Outcome = "appeared" if old is None else "vanished"
    if old and new:
        ratio = ratio or ratio_of(old, new)
        verdict = OUTCOMES[verdicts_of(_column(ratio), np.array([ratio.count == 1]))[0]]
    effect_ns = (new.value if new else 0.0) - (old.value if old else 0.0)
    return Change(
        kind=kind, name=name, label=label, verdict=verdict, old=old, new=new, ratio=ratio, effect_ns=effect_ns
    )


def scaled(found: Estimate, factor: float) -> Estimate:
    value, low, high = (factor * each for each in (found.value, found.low, found.high))
    return Estimate(value, low, high, found.count, found.converged)


def summed(terms: Sequence[Estimate]) -> Estimate:
    value, half = sum(term.value for term in terms), math.hypot(*(term.half_width for term in terms))
    count, converged = min(term.count for term in terms), all(term.converged for term in terms)
    return Estimate(value, value - half, value + half, count, converged)


def pooled(runs: Sequence[Estimate]) -> Estimate:
    """The mean of repeated runs. Its interval covers all of theirs, since their work may differ."""
    if len(runs) == 1:
        return runs[0]
    low, high = min(run.low for run in runs), max(run.high for run in runs)
    count, converged = sum(run.count for run in runs), all(run.converged for run in runs)
    return Estimate(fmean(run.value for run in runs), low, high, count, converged)


def change_text(ratio: Estimate) -> str:
    """As in "+10.2% (+9.1% to +11.3%)"."""
    if not math.isfinite(ratio.value):
        return "up from zero"
    if ratio.low <= 0 and math.isinf(ratio.high):
        return f"{ratio.value - 1:+,.1%} (no interval)"
    high = f"{ratio.high - 1:+,.1%}" if math.isfinite(ratio.high) else "any"
    return f"{ratio.value - 1:+,.1%} ({ratio.low - 1:+,.1%} to {high})"
