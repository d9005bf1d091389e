"""The raw samples behind a measurement's times."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Floats
from gpugauge.columns.arrow import column, labels_from
from gpugauge.model.tables import SCHEMAS, conform


class Place(NamedTuple):
    level: str
    counter: str
    path: str | None = None
    dispatch: int = -1


@dataclass(frozen=True)
class Series:
    """A column for each place, NaN where a sample lacks it. The first `warm_ups` of each are not scored."""

    places: Sequence[Place]
    values: Floats
    warm_ups: Sequence[int]

    def table(self) -> pa.Table:
        """Rows of the `samples` table."""
        present = ~np.isnan(self.values.T)
        place, iteration = np.nonzero(present)
        dispatch = np.array([each.dispatch for each in self.places], np.int32)[place]
        columns = {
            "iteration": column(iteration.astype(np.int32)),
            **{
                name: labels_from(place, (getattr(each, name) for each in self.places))
                for name in ("level", "path", "counter")
            },
            "dispatch": column(dispatch, dispatch < 0),
            "value": column(self.values.T[present]),
            "scored": column((present.cumsum(axis=1) > np.array(self.warm_ups)[:, None])[present]),
        }
        return conform(pa.table(columns), SCHEMAS["samples"])
