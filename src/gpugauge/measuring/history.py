"""The samples of a measurement so far, and the figures that they give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.backends.protocols import Backend, ClockReading
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import column, labels_from
from gpugauge.measuring.options import Options
from gpugauge.measuring.rounds import Round, RoundReader
from gpugauge.model.errors import NoWorkError
from gpugauge.model.measurement import Conditions, Dispatch, Figures, ScopeFigures
from gpugauge.model.tables import SCHEMAS, conform
from gpugauge.stats.estimates import estimate_columns


class Place(NamedTuple):
    """What a column of samples measures."""

    level: str
    counter: str
    path: str | None = None
    dispatch: int = -1


@dataclass(frozen=True)
class Series:
    """Raw samples: a row for each, and a column for each place. NaN where a sample lacks that place.

    The first `warm_ups[column]` samples of a column are not part of its estimate.
    """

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


# Under a power cap the clock keeps hunting by a few percent.
_STEADY_CLOCK = 0.03


@dataclass(frozen=True)
class _Kept:
    round: Round
    workload: Ints  # of each sample; -1 for a call that only warmed the cache
    clock: ClockReading | None


class History:
    """The rounds of one or several workloads that are timed in turns."""

    def __init__(self, on: Backend, options: Options, reader: RoundReader, workloads: int) -> None:
        self.workloads = workloads
        self.count = 0  # of samples of each workload
        self.timed_out = False
        self._on = on
        self._options = options
        self._reader = reader
        self._kept: list[_Kept] = []

    def add(self, done: Round, workload: Ints, clock: ClockReading | None) -> None:
        self._kept.append(_Kept(done, workload, clock))
        self.count += int((workload == 0).sum())

    def times(self, workload: int) -> Floats:
        return self._samples(workload, "time")

    def spans(self, workload: int) -> Floats:
        return self._samples(workload, "span")

    def clock_is_steady(self) -> bool:
        clocks = [kept.clock.mhz for kept in self._kept if kept.clock]
        if len(clocks) < 2:
            return not clocks
        older, newer = np.median(clocks[: len(clocks) // 2]), np.median(clocks[len(clocks) // 2 :])
        return bool(abs(older - newer) <= _STEADY_CLOCK * newer)

    def figures(self, workload: int, name: str) -> tuple[Figures, Series]:
        paths, described = self._reader.paths.keys, self._reader.dispatches.described
        scope_calls = self._columns(workload, "scope_calls", len(paths)).mean(axis=0)
        dispatch_calls = self._columns(workload, "dispatch_calls", len(described)).mean(axis=0)
        # Those that this workload never ran belong to the others in a comparison.
        scopes, dispatches = np.flatnonzero(scope_calls), np.flatnonzero(dispatch_calls)
        if self._kept[0].round.seen is not None and not len(dispatches):
            raise NoWorkError(
                "The workload launched GPU work on its first call only. Does it cache its result?"
            )
        path_of = [None if described[d][0] < 0 else paths[described[d][0]] for d in dispatches]
        places = [
            *(Place("workload", counter) for counter in ("time", "span", "host")),
            *(Place("scope", counter, paths[s]) for counter in ("time", "span") for s in scopes),
            *(Place("dispatch", "time", path, index) for index, path in enumerate(path_of)),
        ]
        values = np.column_stack(
            [
                self.times(workload),
                self.spans(workload),
                self._samples(workload, "host"),
                self._columns(workload, "scope_time", len(paths))[:, scopes],
                self._columns(workload, "scope_span", len(paths))[:, scopes],
                self._columns(workload, "dispatch_time", len(described), np.nan)[:, dispatches],
            ]
        )
        precision = self._options.precision
        estimates = estimate_columns(values[:, :3], precision)
        estimates += estimate_columns(values[:, 3:], precision, warms_up=bool(estimates[0].warm_up))
        found = dict(zip(places, estimates, strict=True))
        time, span, host = estimates[:3]
        if self.timed_out:
            time, span = replace(time, converged=False), replace(span, converged=False)
        clocks = [kept.clock for kept in self._kept for _ in range((kept.workload == workload).sum())]
        counted_mhz = self._samples(workload, "clock_mhz")
        # The driver's reading is of the clock that it asks for, which heavy work does not get.
        told_mhz = np.array([clock.mhz if clock else np.nan for clock in clocks])
        mhz = told_mhz if np.isnan(counted_mhz[time.warm_up :]).all() else counted_mhz
        figures = Figures(
            name=name,
            params={},
            conditions=self._conditions(mhz[time.warm_up :], clocks[time.warm_up :]),
            time=time,
            span=span,
            host=host,
            scopes={
                path: ScopeFigures(
                    path,
                    found[Place("scope", "time", path)],
                    found[Place("scope", "span", path)],
                    calls,
                    parent=self._reader.parents[path] or None,
                )
                for path, calls in zip(paths, scope_calls.tolist(), strict=True)
                if calls
            },
            dispatches=tuple(
                Dispatch(
                    index,
                    time=found[Place("dispatch", "time", path, index)],
                    path=path,
                    calls=float(dispatch_calls[d]),
                    **described[d][1],
                )
                for index, (d, path) in enumerate(zip(dispatches, path_of, strict=True))
            ),
            notes=tuple(_notes(dispatch_calls[dispatches], {described[d][1]["kind"] for d in dispatches})),
        )
        warm_ups = [each.warm_up for each in (*estimates, time)]
        return figures, Series(
            [*places, Place("workload", "clock_mhz")], np.column_stack([values, mhz]), warm_ups
        )

    def _samples(self, workload: int, field: str) -> Floats:
        return np.concatenate([getattr(kept.round, field)[kept.workload == workload] for kept in self._kept])

    def _columns(self, workload: int, field: str, width: int, absent: float = 0.0) -> Floats:
        table = np.full((self.count, width), absent)
        row = 0
        for kept in self._kept if width else ():
            part = getattr(kept.round, field)[kept.workload == workload]
            table[row : row + len(part), : part.shape[1]] = part
            row += len(part)
        return table

    def _conditions(self, mhz: Floats, clocks: Sequence[ClockReading | None]) -> Conditions:
        options = self._options
        reasons = {reason for clock in clocks if clock for reason in clock.throttle}
        return Conditions(
            backend=self._on.name,
            basis="busy" if self._reader.by_dispatch else "timestamps",
            cache=options.cache_on(self._on),
            regime=options.regime,
            repeats=options.repeats,
            copies=options.copies,
            kernels=options.kernels,
            precision=options.precision,
            clock_mhz=None if np.isnan(mhz).all() else float(np.nanmean(mhz)),
            throttle=", ".join(sorted(reasons)) or None,
        )


def _notes(dispatch_calls: Floats, kinds: set[str]) -> Iterator[str]:
    if (dispatch_calls != 1).any():
        yield "The calls did not all run the same dispatches. The time is their mean; see a dispatch's calls."
    if "graph" in kinds:
        yield (
            "A graph ran for longer than its records show, as one with a WHILE node or a host node does. "
            "That time counts, as a dispatch of its own."
        )
