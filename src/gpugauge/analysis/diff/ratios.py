"""Ratios of estimates, and of two runs' steps. They come from different processes, so are not paired."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.diff.results import OUTCOMES, Change, Kind, Outcome
from gpugauge.columns.arrays import Bools, Floats, Ints
from gpugauge.model.measurement import Estimate
from gpugauge.model.units import counted, duration
from gpugauge.stats.estimates import BATCHES, PRECISION, t_value, window
from gpugauge.stats.paired import linearised

# Two processes differ by up to this with no change at all, however narrow the interval of each.
BETWEEN_PROCESSES = 0.02
# A lone call has no interval, so only a plain change in it is called one.
_PLAIN_CHANGE = 0.25

# A slow step exceeds the median by six standard deviations, as told by the median deviation...
_DEVIATIONS = 6 * 1.4826
# ...by this share of it, and by this share of the slowest step's excess.
_LEAST_EXCESS, _LEAST_OF_SLOWEST = 0.1, 0.2
_FEWEST_TO_TELL_SLOW = 5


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
    """Each ratio's verdict as an index into OUTCOMES: by its interval or, for a `lone` call, its value."""
    plain = lone & (np.abs(ratio.value - 1) > _PLAIN_CHANGE)
    least, most = 1 - BETWEEN_PROCESSES, 1 + BETWEEN_PROCESSES
    when: dict[Outcome, Bools] = {
        "slower": (ratio.low > most) | (plain & (ratio.value > 1)),
        "faster": (ratio.high < least) | plain,
        "same": (ratio.low >= least) & (ratio.high <= most),
    }
    codes = list(map(OUTCOMES.index, when))
    return np.select(list(when.values()), codes, OUTCOMES.index("undecided")).astype(np.int8)


def change_of(
    kind: Kind,
    name: str,
    label: str,
    old: Estimate | None,
    new: Estimate | None,
    ratio: Estimate | None = None,
) -> Change:
    """The change from `old` to `new`. Give `ratio` if it has a narrower interval than theirs would give."""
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


class Compared(NamedTuple):
    old: Estimate
    new: Estimate
    ratio: Estimate
    note: str | None = None


@dataclass(frozen=True)
class _Run:
    count: int
    usual: float  # the mean without the slow steps
    error: float  # its standard error
    batches: int
    slow: Ints  # their places
    excess: float  # of the mean slow step over the usual one

    def mean_with(self, slow_rate: float) -> float:
        return self.usual + slow_rate * self.excess


def compare_steps(old: Floats, new: Floats) -> Compared:
    """The mean of a figure over each run's steps, and their ratio, with 95% intervals.

    A stall in the new run counts in full. Slow steps that both runs have alike, such as an evaluation after
    every tenth step, count at the same rate in both, wherever each was cut.
    """
    before, after = _run(old), _run(new)
    old_half, new_half = _half_widths(before, after)
    rate, note = len(after.slow) / after.count, None
    period = _period(before, after)
    alike = period is not None or _same_events(before, after)
    old_mean = before.mean_with(rate if alike else len(before.slow) / before.count)
    one, other = _estimate(old_mean, old_half, len(old)), _estimate(after.mean_with(rate), new_half, len(new))
    if len(before.slow) and not alike and _period(before) is None:
        # They may be chance, and then must neither hide a slower step nor make the new run's look certain.
        one = replace(one, low=before.usual - old_half)
        other = replace(other, low=after.usual - new_half)
    if len(after.slow) and not alike and rate * after.excess > new_half + 0.02 * after.usual:
        slow, extra = counted(len(after.slow), "slow step"), duration(len(after.slow) * after.excess)
        note = f"{slow} of {after.count:,} added {extra}, where the old run had {len(before.slow):,}"
    if np.array_equal(old, new):
        other = one
    ratio = ratio_of(one, other)
    if alike and period is None and one != other:
        usual = ratio_of(_estimate(before.usual, old_half, 2), _estimate(after.usual, new_half, 2))
        ratio = replace(ratio, high=max(ratio.high, usual.high))
    if np.array_equal(before.slow, after.slow):
        ratio = _paired(old, new, ratio)
    return Compared(one, other, ratio, note)


def _run(values: Floats) -> _Run:
    excess = values - (median := np.median(values))
    least = max(
        _DEVIATIONS * np.median(np.abs(excess)), _LEAST_EXCESS * median, _LEAST_OF_SLOWEST * excess.max()
    )
    slow = (excess > least) & (len(values) >= _FEWEST_TO_TELL_SLOW)
    usual = window(values[~slow, None])
    mean, batches = float(usual.mean[0]), min(BATCHES, len(values) - int(slow.sum()))
    extra = float(values[slow].mean()) - mean if slow.any() else 0.0
    return _Run(len(values), mean, float(usual.error[0]), batches, np.flatnonzero(slow), extra)


def _half_widths(old: _Run, new: _Run) -> tuple[float, float]:
    """A run of few steps says little of its own spread, so it is given at least that of the longer one."""
    freedom = old.batches + new.batches - 2

    def error(run: _Run, other: _Run) -> float:
        if run.batches >= min(BATCHES, other.batches) or not other.usual:
            return run.error
        borrowed = other.error / other.usual * run.usual * math.sqrt(other.count / run.count)
        return borrowed if run.batches == 1 else max(run.error, borrowed)

    t = float(t_value(np.array(freedom)))
    return t * error(old, new), t * error(new, old)


def _period(*runs: _Run) -> float | None:
    """The number of steps after which a slow one comes all through these runs, if there is one."""
    gaps = np.concatenate([np.diff(run.slow) for run in runs])
    if len(gaps) < 3 - len(runs) or not len(runs[0].slow):
        return None
    period = float(np.median(gaps))
    # A run begins and ends anywhere in a period.
    ends = np.concatenate([np.diff(run.slow, prepend=-1, append=run.count)[[0, -1]] for run in runs])
    is_periodic = np.abs(gaps - period).max() <= 0.05 * period and ends.max() <= 1.05 * period + 1
    return period if is_periodic else None


def _same_events(old: _Run, new: _Run) -> bool:
    """Whether both have the same few slow steps, as from a late compilation, or the new ends too soon."""
    if len(old.slow) == len(new.slow) > 0:
        return len(old.slow) == 1 or bool(np.abs(old.slow - new.slow).max() <= 2)
    return not len(new.slow) and bool((old.slow >= new.count).all())


def _estimate(mean: float, half: float, count: int) -> Estimate:
    return Estimate(mean, mean - half, mean + half, count, half <= PRECISION * mean)


def _paired(old: Floats, new: Floats, ratio: Estimate) -> Estimate:
    """Runs of equal length may vary alike from step to step, as with the same inputs. That cancels."""
    if len(old) != len(new) or len(old) < BATCHES or old.sum() <= 0:
        return ratio
    found = window(linearised(old, new)[:, None])
    value, half = float(found.mean[0]), float(found.half_width[0])
    if 2 * half >= ratio.half_width:
        return ratio
    return replace(ratio, value=value, low=value - half, high=value + half)
