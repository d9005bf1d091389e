"""Writes measurements into a capture."""

import copy
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from gpugauge.capture.measurements import to_batches
from gpugauge.capture.outputs import Target, staged_capture, target_of
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import column
from gpugauge.model.counters import Counter
from gpugauge.model.errors import InputError
from gpugauge.model.measurement import Figures
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import SCHEMAS, Batch


class Measured(Protocol):
    """The parts of a `Measurement` that are stored."""

    @property
    def figures(self) -> Figures: ...
    @property
    def samples(self) -> pa.Table: ...
    @property
    def source(self) -> Source: ...
    @property
    def device(self) -> Device: ...
    @property
    def described(self) -> Sequence[Counter]: ...


def save_measurements(
    measurements: Sequence[Measured], path: str | PathLike[str] | None, append: bool, force: bool
) -> Path:
    """What the `save` methods do. Gives the capture's path."""
    target = target_of(path, "measurement.gauge", force=force, append=append)
    if target.if_taken == "refuse" and target.path.is_dir():
        raise InputError(f"{path} exists. Add to it with append=True, or replace it with force=True.")
    return write_measurements(measurements, target)


def write_measurements(measurements: Sequence[Measured], target: Target) -> Path:
    """Measurements of one device share a source."""
    by_device: dict[object, list[Measured]] = {}
    for each in measurements:
        by_device.setdefault((each.device, each.source.api), []).append(each)
    with staged_capture(target) as output:
        for together in by_device.values():
            _write_source(output.stage, together)
    return output.path


def _write_source(root: Path, measurements: Sequence[Measured]) -> None:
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
