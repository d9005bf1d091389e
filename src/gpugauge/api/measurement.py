"""The result of `gg.measure`, and how it is written into a capture."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from gpugauge.capture.outputs import Target, staged_capture, target_of
from gpugauge.columns.arrow import column
from gpugauge.measuring.history import Series
from gpugauge.model.counters import Counter
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import (
    Conditions,
    Counters,
    Dispatch,
    Estimate,
    Figures,
    Missing,
    ScopeFigures,
)
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import SCHEMAS, Batch, conform, plain

if TYPE_CHECKING:
    from gpugauge.analysis.kernels.groups import KernelGroup
    from gpugauge.analysis.kernels.verdicts import KernelVerdict
    from gpugauge.reports.document import Chart, Document


class Scopes(dict[str, ScopeFigures]):
    """By path, as in "model/attention". The end of a path is enough where only one path has it."""

    def __missing__(self, ending: str) -> ScopeFigures:
        found = [path for path in self if path.endswith(f"/{ending}")]
        if len(found) != 1:
            raise KeyError(f"{ending!r} names {len(found)} scopes. Choose from: {found or list(self)}")
        return self[found[0]]


@dataclass(frozen=True, repr=False, eq=False)
class Measurement:
    """Times are in nanoseconds, for one call of the workload."""

    figures: Figures
    series: Series
    source: Source
    counter_samples: pa.Table | None = None
    described: Sequence[Counter] = ()
    # The text of its kernels' lines, by file and line. It goes into no capture.
    source_text: Mapping[tuple[str, int | None], str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.figures.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.figures.params

    @property
    def time(self) -> Estimate:
        """How long the device was busy; where it has only timestamps, the span between two."""
        return self.figures.time

    @property
    def span(self) -> Estimate:
        """From the first start to the last end, gaps included."""
        return self.figures.span

    @property
    def host(self) -> Estimate:
        """How long the call took on the host."""
        return self.figures.host

    @property
    def converged(self) -> bool:
        return self.figures.converged

    @property
    def scopes(self) -> Scopes:
        return Scopes(self.figures.scopes)

    @property
    def dispatches(self) -> Sequence[Dispatch]:
        return self.figures.dispatches

    @property
    def counters(self) -> Counters:
        return self.figures.counters

    @property
    def cycles(self) -> Estimate | Missing | None:
        return self.figures.counters.get("cycles")

    @property
    def passes(self) -> int | None:
        return self.figures.passes

    @property
    def verdicts(self) -> "Sequence[KernelVerdict]":
        """What limits each kernel, where the counters tell."""
        from gpugauge.analysis.kernels.verdicts import verdicts

        return verdicts(self.figures)

    @property
    def kernels(self) -> "Sequence[KernelGroup]":
        """The dispatches by name, the longest first, each with its verdict, causes and lines."""
        from gpugauge.analysis.kernels.groups import kernel_groups

        return kernel_groups(self.figures)

    @property
    def time_by_bound(self) -> Mapping[str, float]:
        """The dispatches' time for each bound, the most first."""
        from gpugauge.analysis.kernels.groups import time_by_bound

        return time_by_bound(self.figures)

    @property
    def flops_per_second(self) -> Estimate | None:
        return self.figures.rate(self.figures.flops)

    @property
    def bytes_per_second(self) -> Estimate | None:
        return self.figures.rate(self.figures.bytes)

    @property
    def conditions(self) -> Conditions:
        return self.figures.conditions

    @property
    def device(self) -> Device:
        return self.source.devices[0]

    @cached_property
    def samples(self) -> pa.Table:
        """Every raw value, as rows of a capture's `samples` table."""
        parts = [self.series.table(), *([] if self.counter_samples is None else [self.counter_samples])]
        return conform(pa.concat_tables(parts), plain(SCHEMAS["samples"]))

    def save(
        self, path: str | PathLike[str] | None = None, append: bool = False, force: bool = False
    ) -> Path:
        """Write a capture. `append` adds to one, as for a sweep; `force` replaces one."""
        return save_measurements([self], path, append, force)

    def _document(self, charts: "Sequence[Chart]" = ()) -> "Document":
        from gpugauge.reports.views.measurement import measurement_document

        described = {counter.name: counter for counter in self.described}
        document = measurement_document(self.figures, self.device, described, charts)
        return replace(document, source=lambda at: self.source_text.get((at.file, at.line)))

    def __str__(self) -> str:
        from gpugauge.reports.terminal import render

        return render(self._document())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from gpugauge.reports.html.drawing import notebook_html
        from gpugauge.reports.html.measurement_charts import sample_charts

        return notebook_html(self._document([*sample_charts(self.figures, self.samples)]))


def save_measurements(
    measurements: Sequence[Measurement], path: str | PathLike[str] | None, append: bool, force: bool
) -> Path:
    """What the `save` methods do. Gives the capture's path."""
    target = target_of(path, "measurement.gauge", force=force, append=append)
    if target.if_taken == "refuse" and target.path.is_dir():
        raise InputError(f"{path} exists. Add to it with append=True, or replace it with force=True.")
    return write_measurements(measurements, target)


def write_measurements(measurements: Sequence[Measurement], target: Target) -> Path:
    """Measurements of one device share a source."""
    by_device: dict[object, list[Measurement]] = {}
    for each in measurements:
        by_device.setdefault((each.device, each.source.api), []).append(each)
    with staged_capture(target) as output:
        for together in by_device.values():
            _write_source(output.stage, together)
    return output.path


def _write_source(root: Path, measurements: Sequence[Measurement]) -> None:
    # Importing Parquet takes as long as a whole measurement.
    from gpugauge.capture.measurements import to_batches
    from gpugauge.capture.writer import SourceWriter

    source = copy.copy(measurements[0].source)
    source.records, source.lost = sum(len(each.samples) for each in measurements), 0
    described = {counter.name: counter for each in measurements for counter in each.described}
    with SourceWriter(root, source) as writer:
        for number, each in enumerate(measurements):
            numbers = column(np.full(len(each.samples), number, np.int32))
            samples = each.samples.drop_columns("measurement").append_column("measurement", numbers)
            writer.write(Batch("samples", samples))
            for batch in to_batches(each.figures, number):
                writer.write(batch)
        names = SCHEMAS["counters"].names[1:]
        rows = [{name: getattr(counter, name) for name in names} for counter in described.values()]
        writer.write(Batch("counters", pa.Table.from_pylist(rows, SCHEMAS["counters"])))
