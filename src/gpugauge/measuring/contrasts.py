"""Judges interleaved workloads against the first of them."""

from collections.abc import Sequence

from gpugauge.measuring.history import History
from gpugauge.model.measurement import Compared, Contrast, Figures
from gpugauge.stats.paired import ratio, verdict
from gpugauge.stats.stopping import reaches

# An interval as wide as the margin can never lie within it. So an undecided comparison goes on, but only
# to this share of the precision, or a true difference of just the margin would run until the timeout.
_FINEST = 0.25


def time_converged(history: History, precision: float) -> bool:
    return reaches(history.times(0), precision)


def ratios_converged(history: History, precision: float) -> bool:
    ratios = (ratio(history.times(0), history.times(i), precision) for i in range(1, history.workloads))
    return all(
        found.converged and (verdict(found) != "undecided" or found.half_width <= _FINEST * precision)
        for found in ratios
    )


def contrast(history: History, figures: Sequence[Figures], precision: float) -> Compared:
    contrasts = []
    for index, candidate in enumerate(figures[1:], 1):
        time = ratio(history.times(0), history.times(index), precision)
        span = ratio(history.spans(0), history.spans(index), precision)
        contrasts.append(Contrast(candidate, time, verdict(time), span, verdict(span)))
    return Compared(figures[0], tuple(contrasts))
