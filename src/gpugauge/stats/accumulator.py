"""Statistics of samples that users gather themselves."""

from array import array

import numpy as np
from numpy.typing import ArrayLike

from gpugauge.columns.arrays import Floats
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Estimate
from gpugauge.stats.estimates import PRECISION, as_series, check_precision, estimate


class Accumulator:
    """Keeps samples in order. The running figures cover them all; `estimate` allows for warm-up."""

    def __init__(self, precision: float = PRECISION) -> None:
        check_precision(precision)
        self.precision = precision
        self._samples = array("d")

    def add(self, *samples: ArrayLike) -> None:
        """Add numbers, or sequences of them."""
        self._samples.frombytes(b"".join(as_series(some).tobytes() for some in samples))

    def clear(self) -> None:
        del self._samples[:]

    def estimate(self) -> Estimate:
        return estimate(self._samples, self.precision)

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def count(self) -> int:
        return len(self._samples)

    @property
    def samples(self) -> Floats:
        return np.array(self._samples)

    @property
    def minimum(self) -> float:
        return float(self._filled().min())

    @property
    def maximum(self) -> float:
        return float(self._filled().max())

    @property
    def mean(self) -> float:
        return float(self._filled().mean())

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    def quantile(self, share: float) -> float:
        return float(np.quantile(self._filled(), share))

    def _filled(self) -> Floats:
        if not self._samples:
            raise InputError("There are no samples yet.")
        return self.samples
