"""Work by name: count, total and quantiles."""

from dataclasses import dataclass, field
from operator import itemgetter

import numpy as np

from gpugauge.analysis.distribution import Distribution
from gpugauge.analysis.results import WorkSummary
from gpugauge.columns.codes import Numbering, Totals
from gpugauge.model.names import short_name, short_names
from gpugauge.query.catalogue import Role
from gpugauge.query.sweep import Chunk
from gpugauge.timeline.intervals import unions


@dataclass(frozen=True)
class WorkByName:
    names: Numbering[tuple[str | None, str | None]] = field(default_factory=Numbering)  # name and kind
    durations: Distribution = field(default_factory=Distribution)
    total_ns: Totals = field(default_factory=Totals)
    nested_ns: Totals = field(default_factory=Totals)  # one figure: the time of ranges inside other ranges

    def add(self, chunk: Chunk) -> None:
        if (is_range := chunk.rows["role"] >= Role.RANGE.value).any():
            ranges = chunk.where(is_range)
            start, end = ranges.times()
            self.nested_ns.add(
                np.array([(end - start).sum() - unions(ranges.rows["queue"], start, end).sum()])
            )
        name, (start, end) = chunk.rows["name"], chunk.times()
        self.total_ns.add_rows(name, end - start)
        self.durations.add(name[chunk.fresh], (chunk.rows["end"] - chunk.rows["start"])[chunk.fresh])

    def merge(self, other: "WorkByName") -> None:
        codes = np.array(self.names.numbers(other.names.keys), np.int64)
        self.total_ns.add_rows(codes, other.total_ns.array(len(codes)))
        self.nested_ns.add(other.nested_ns.array(1))
        self.durations.merge(other.durations, codes)

    def summaries(self) -> list[WorkSummary]:
        """The most time first."""
        total_ns = self.total_ns.array(len(self.names))
        count, *quantiles = self.durations.columns(len(total_ns))
        order = np.argsort(-total_ns, kind="stable")
        order = order[count[order] > 0]
        keys = self.names.keys
        short = np.array(short_names([name or readable(name, kind) for name, kind in keys]), object)
        names, kinds = (np.array(list(map(itemgetter(at), keys)), object) for at in range(2))
        whole_ns = int(total_ns.sum()) - self.nested_ns[0]
        share = np.minimum(1.0, total_ns / whole_ns) if whole_ns else np.full(len(keys), None)
        columns = names, short, kinds, count, total_ns, share, *quantiles
        return list(map(WorkSummary, *(column[order].tolist() for column in columns)))


def readable(name: str | None, kind: str | None) -> str:
    return short_name(name) if name else f"({kind or 'unnamed'})"
