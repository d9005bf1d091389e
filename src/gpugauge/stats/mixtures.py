"""Tells apart the rates of several kinds of work from samples that each saw a mixture of them."""

from typing import NamedTuple

import numpy as np

from gpugauge.columns.arrays import Bools, Floats, Ints

# As shares of a peak: how far a kind's rate may lie from the mean of all, how much it may change while the
# work runs, and the least noise of a sample.
_SPREAD, _SPREAD_OF_SHAPE, _LEAST_NOISE = 0.3, 0.15, 0.006
_MOST_ERROR = 0.03  # a rate with a larger standard error is not given
# Work that comes in shorter stretches takes on its neighbours' figures, however often it is repeated.
_SHORTEST_STRETCH_NS = 70_000
_MOST_SHAPED_KINDS, _BLOCK_SAMPLES = 128, 2048


class Overlaps(NamedTuple):
    """Where pieces of work lie in samples, with an element for each piece in each sample."""

    sample: Ints
    kind: Ints
    length: Floats  # of the whole piece, in samples
    start: Floats  # of the part that is in the sample, from 0 at the piece's start to 1 at its end
    end: Floats


class Mixtures:
    """Least squares: a sample's value is the sum of each kind's rate times its share of the sample's time.

    A kernel's rate is seldom even: a matrix product reads most at its start. A fit of even rates would give
    some of that to its neighbours. So the first kinds also get a slope and a curve, which add up to nothing
    over a whole piece.

    The first columns of the values are shares of a peak, and `is_vital` has an element for each. A vital one
    that is too uncertain leaves the whole rate unknown, and any other only its own column.
    """

    def __init__(self, kinds: int, columns: int, is_vital: Bools) -> None:
        self._is_vital = is_vital
        self._kinds, self._shaped = kinds, min(kinds, _MOST_SHAPED_KINDS)
        terms = kinds + 2 * self._shaped
        self._gram, self._moments = np.zeros((terms, terms)), np.zeros((terms, columns))
        self._seen, self._squares = np.zeros(terms), np.zeros(len(is_vital))
        self._count = self._sampled_ns = 0

    def add(self, values: Floats, lengths_ns: Ints, overlaps: Overlaps) -> None:
        """`values` and `lengths_ns` have a row for each sample."""
        sample, term, weight = self._terms(overlaps)
        for first in range(0, len(values), _BLOCK_SAMPLES):
            inside = (sample >= first) & (sample < first + _BLOCK_SAMPLES)
            used, row = np.unique(sample[inside], return_inverse=True)
            terms, place = np.unique(term[inside], return_inverse=True)
            design = np.bincount(row * len(terms) + place, weight[inside], len(used) * len(terms))
            design = design.reshape(len(used), len(terms))
            self._gram[np.ix_(terms, terms)] += design.T @ design
            self._moments[terms] += design.T @ values[used]
            self._seen[terms] += design.sum(axis=0)
            self._squares += (values[used, : len(self._squares)] ** 2).sum(axis=0)
            self._count += len(used)
            self._sampled_ns += int(lengths_ns[used].sum())

    def solve(self) -> None:
        """Sets `rates`, with a row for each kind. One that the samples leave open gets the mean of all."""
        is_rate, means = np.arange(len(self._gram)) < self._kinds, slice(self._kinds)
        mean = self._moments[means].sum(axis=0) / max(self._gram[means, means].sum(), 1e-9)
        pull = (_LEAST_NOISE / np.where(is_rate, _SPREAD, _SPREAD_OF_SHAPE)) ** 2
        self._inverse = np.linalg.inv(self._gram + np.diag(pull))
        fitted = self._inverse @ (self._moments + np.outer(pull * is_rate, mean))
        self.rates: Floats = fitted[means]
        fitted, moments = (each[:, : len(self._squares)] for each in (fitted, self._moments))
        misfit = self._squares + (fitted * (self._gram @ fitted - 2 * moments)).sum(axis=0)
        spare = max(self._count - float((self._inverse * self._gram).sum()), 1)
        self._variance = np.maximum(np.nan_to_num(misfit) / spare, _LEAST_NOISE**2)

    def mean(self, kinds: Ints, weights: Floats) -> Floats | None:
        """The weighted mean of these kinds' rates, or None if the samples do not resolve it."""
        weights, among = weights / weights.sum(), np.ix_(kinds, kinds)
        if not (seen := float(self._seen[kinds].sum())):
            return None
        stretch_ns = self._gram[among].sum() / seen * self._sampled_ns / self._count
        uncertain = self._variance * (weights @ self._inverse[among] @ weights) > _MOST_ERROR**2
        if stretch_ns < _SHORTEST_STRETCH_NS or uncertain[self._is_vital].any():
            return None
        rates: Floats = np.maximum(weights @ self.rates[kinds], 0)
        rates[np.flatnonzero(uncertain)] = np.nan
        return rates

    def _terms(self, overlaps: Overlaps) -> tuple[Ints, Ints, Floats]:
        """The entries of the design matrix: their samples, terms and weights."""
        sample, kind, length, start, end = overlaps
        cut = (kind < self._shaped) & (end - start < 1)
        # These are the integrals of the first and second Legendre polynomials, moved to between 0 and 1.
        slope = np.diff([at * (at - 1) for at in (start[cut], end[cut])], axis=0)[0]
        curve = np.diff([at * (at - 1) * (2 * at - 1) for at in (start[cut], end[cut])], axis=0)[0]
        return (
            np.concatenate([sample, sample[cut], sample[cut]]),
            np.concatenate([kind, self._kinds + 2 * kind[cut], self._kinds + 2 * kind[cut] + 1]),
            np.concatenate([(end - start) * length, slope * length[cut], curve * length[cut]]),
        )
