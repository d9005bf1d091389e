"""The raw values behind the counters' estimates, as rows of the `samples` table."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools
from gpugauge.columns.arrow import column, labels, labels_from, same_label
from gpugauge.measuring.counters.merging import Round
from gpugauge.measuring.counters.request import Request
from gpugauge.model.measurement import Figures
from gpugauge.model.tables import SCHEMAS, conform

Columns = dict[str, pa.Array]


def samples_table(request: Request, rounds: Sequence[Round], timed: Figures) -> pa.Table:
    """A round is an iteration. A value that was not delivered is null."""
    seen = np.array([done.places.sizes for done in rounds]) > 0
    places = _places(timed, seen)
    parts = []
    for name, counter in request.shown.items():
        columns = (
            _reports(rounds, name) if counter.value_type == "bytes" else places | _numbers(rounds, name, seen)
        )
        count = len(columns["iteration"])
        columns |= {"counter": same_label(name, count), "scored": column(np.ones(count, bool))}
        parts.append(conform(pa.table(columns), SCHEMAS["samples"]))
    return pa.concat_tables(parts)


def _places(timed: Figures, seen: Bools) -> Columns:
    iterations, places = np.nonzero(seen)
    paths = [None, *timed.scopes, *(dispatch.path for dispatch in timed.dispatches)]
    levels = np.repeat([0, 1, 2], [1, len(timed.scopes), len(timed.dispatches)])
    indexes = np.array([*[-1] * (1 + len(timed.scopes)), *(d.index for d in timed.dispatches)], np.int32)[
        places
    ]
    return {
        "iteration": column(iterations.astype(np.int32)),
        "level": labels(levels[places], ("workload", "scope", "dispatch")),
        "path": labels_from(places, paths),
        "dispatch": column(indexes, indexes < 0),
    }


def _numbers(rounds: Sequence[Round], name: str, seen: Bools) -> Columns:
    values = np.array([done.values[name] for done in rounds])[seen]
    columns = {"value": column(values, np.isnan(values))}
    if all(name in done.exact for done in rounds):
        columns["exact"] = column(np.array([done.exact[name] for done in rounds])[seen])
    return columns


def _reports(rounds: Sequence[Round], name: str) -> Columns:
    """Opaque reports cannot be combined, so each range has a row, with its number as `dispatch`."""
    reports = [done.readings.values.get(name, ()) for done in rounds]
    counts = [len(each) for each in reports]
    return {
        "iteration": column(np.repeat(np.arange(len(rounds)), counts)),
        "level": same_label("range", sum(counts)),
        "dispatch": column(np.concatenate([np.arange(count) for count in counts])),
        "report": pa.array([report for each in reports for report in each], pa.binary()),
    }
