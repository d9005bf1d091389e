"""Work by name: count, total and quantiles."""

from dataclasses import dataclass, field

import numpy as np
from msgspec import structs

from gpugauge.analysis.distribution import Distribution
from gpugauge.analysis.results import WorkSummary
from gpugauge.columns.codes import Numbering, Totals
from gpugauge.model.names import distinct_short_names, short_name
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
        if (is_range := chunk.rows["role"] == Role.RANGE.value).any():
            ranges = chunk.where(is_range)
            start, end = ranges.times()
            self.nested_ns.add(
                np.array([(end - start).sum() - unions(ranges.rows["queue"], start, end).sum()])
            )
        name, (start, end) = chunk.rows["name"], chunk.times()
        self.total_ns.add_rows(name, end - start)
        self.durations.add(name[chunk.fresh], (chunk.rows["end"] - chunk.rows["start"])[chunk.fresh])

    def merge(self, other: "WorkByName") -> None:
        codes = np.array([self.names.number(key) for key in other.names.keys], np.int64)
        self.total_ns.add_rows(codes, other.total_ns.array(len(codes)))
        self.nested_ns.add(other.nested_ns.array(1))
        self.durations.merge(other.durations, codes)

    def summaries(self) -> list[WorkSummary]:
        totals = self.total_ns.array(len(self.names)).tolist()
        whole_ns = sum(totals) - self.nested_ns[0]
        short = distinct_short_names(name for name, _ in self.names.keys if name)
        rows = zip(self.names.keys, totals, self.durations.quantiles(len(totals)), strict=True)
        found = [
            WorkSummary(
                name=name,
                short_name=short[name] if name else readable(name, kind),
                kind=kind,
                total_ns=total_ns,
                share=min(1.0, total_ns / whole_ns) if whole_ns else None,
                **structs.asdict(quantiles),
            )
            for (name, kind), total_ns, quantiles in rows
            if quantiles
        ]
        return sorted(found, key=lambda work: (-work.total_ns, work.name or "", work.kind or ""))


def readable(name: str | None, kind: str | None) -> str:
    return short_name(name) if name else f"({kind or 'unnamed'})"
