"""Tells apart the rates of several kinds of work from samples that each saw a mixture of them."""

import numpy as np

from gpugauge.columns.arrays import Floats, Ints

# As shares of a peak: how far a kind's rate may lie from the mean, and the least noise of a sample.
_SPREAD, _LEAST_NOISE = 0.3, 0.02
# A rate is given only if its standard error is below this, and its work fills this much of the samples that
# it is in. Shorter work would take on its neighbours' figures, however often it was repeated.
_MOST_ERROR, _LEAST_FILL = 0.03, 0.17
_BLOCK_SAMPLES = 2048


class Mixtures:
    """Least squares: a sample's value is the sum of each kind's rate times its share of the sample's time.

    The first `shares` columns of the values lie between 0 and 1, and say how well the model fits.
    """

    def __init__(self, kinds: int, columns: int, shares: int) -> None:
        self._gram, self._moments = np.zeros((kinds, kinds)), np.zeros((kinds, columns))
        self._seen, self._squares = np.zeros(kinds), np.zeros(shares)
        self._count = 0

    def add(self, values: Floats, sample: Ints, kind: Ints, share: Floats) -> None:
        """`values` has a row for each sample. In `sample[i]`, work of `kind[i]` ran for `share[i]` of it."""
        for first in range(0, len(values), _BLOCK_SAMPLES):
            inside = (sample >= first) & (sample < first + _BLOCK_SAMPLES)
            used, row = np.unique(sample[inside], return_inverse=True)
            kinds, place = np.unique(kind[inside], return_inverse=True)
            design = np.bincount(row * len(kinds) + place, share[inside], len(used) * len(kinds))
            design = design.reshape(len(used), len(kinds))
            self._gram[np.ix_(kinds, kinds)] += design.T @ design
            self._moments[kinds] += design.T @ values[used]
            self._seen[kinds] += design.sum(axis=0)
            self._squares += (values[used, : len(self._squares)] ** 2).sum(axis=0)
            self._count += len(used)

    def solve(self) -> None:
        """Sets `rates`, with a row for each kind. One that the samples leave open gets the mean of all."""
        mean = self._moments.sum(axis=0) / max(self._gram.sum(), 1e-9)
        pull = (_LEAST_NOISE / _SPREAD) ** 2
        self._inverse = np.linalg.inv(self._gram + pull * np.eye(len(self._gram)))
        self.rates: Floats = self._inverse @ (self._moments + pull * mean)
        rates, moments = (each[:, : len(self._squares)] for each in (self.rates, self._moments))
        misfit = self._squares + (rates * (self._gram @ rates - 2 * moments)).sum(axis=0)
        spare = max(self._count - int(np.count_nonzero(self._seen)), 1)
        self._variance = max(float(np.nan_to_num(misfit).max()) / spare, _LEAST_NOISE**2)

    def mean(self, kinds: Ints, weights: Floats) -> Floats | None:
        """The weighted mean of these kinds' rates, or None if the samples do not resolve it."""
        weights, among = weights / weights.sum(), np.ix_(kinds, kinds)
        seen = float(self._seen[kinds].sum())
        error = (self._variance * weights @ self._inverse[among] @ weights) ** 0.5
        if not seen or self._gram[among].sum() < _LEAST_FILL * seen or error > _MOST_ERROR:
            return None
        rates: Floats = np.maximum(weights @ self.rates[kinds], 0)
        return rates
