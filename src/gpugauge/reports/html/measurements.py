"""All that a page or a notebook shows of one measurement."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.analysis.kernels.verdicts import KernelVerdict, verdicts
from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import integers
from gpugauge.model.counters import Counter
from gpugauge.model.measurement import Figures, title_text
from gpugauge.model.names import short_name
from gpugauge.model.source import Device
from gpugauge.model.units import duration, quantity
from gpugauge.reports.html import measurement_tables as tables
from gpugauge.reports.html.charts import Chart
from gpugauge.reports.measurement import conditions_text
from gpugauge.reports.tables import Table
from gpugauge.timeline.blocks import evenly

# A sweep's overview lists all its measurements. These limits are for their details, all together.
_MOST_DETAILED = 200
_MOST_ROWS = 10_000
_MOST_POINTS = 3000
_MOST_VERDICTS = 3
_BINS = 48
_SAMPLE_COLUMNS = ("measurement", "iteration", "level", "counter", "value", "scored")


@dataclass(frozen=True)
class View:
    title: str
    figures: Figures
    conditions: list[str]
    facts: dict[str, str]
    notes: list[str]
    verdicts: list[KernelVerdict]  # of the longest dispatches
    charts: list[Chart]
    tables: dict[str, Table]


def views_of(capture: CaptureReader, stored: Sequence[Stored]) -> Iterator[View]:
    stored = stored[:_MOST_DETAILED]
    samples: defaultdict[tuple[str, int], list[pa.Table]] = defaultdict(list)
    for source in {one.source.id for one in stored}:
        for batch in capture.batches("samples", _SAMPLE_COLUMNS, source):
            rows = batch.filter(pc.equal(batch["level"], "workload"))
            for number in pc.unique(rows["measurement"]).to_pylist():
                samples[source, number].append(rows.filter(pc.equal(rows["measurement"], number)))
    descriptions = capture.table("counters", ["name", "group", "unit", "description"]).to_pylist()
    described = {row["name"]: Counter(**row) for row in descriptions}
    for one in stored:
        own = samples[one.source.id, one.number]
        device = next(iter(one.source.devices), None)
        most_rows = min(1000, _MOST_ROWS // (3 * len(stored)))
        yield view(one.figures, pa.concat_tables(own) if own else None, most_rows, device, described)


def view(
    figures: Figures,
    samples: pa.Table | None,
    most_rows: int,
    device: Device | None = None,
    described: Mapping[str, Counter] | None = None,
) -> View:
    judged = sorted(verdicts(figures), key=lambda verdict: -verdict.time_ns)
    listed = {
        "Scopes": tables.scopes(figures, most_rows),
        "Dispatches": tables.dispatches(figures, most_rows),
        "Counters": tables.counters(figures, described or {}, most_rows),
    }
    return View(
        title=title_text(figures),
        figures=figures,
        conditions=_where(figures, device),
        facts=_facts(figures),
        notes=list(dict.fromkeys(filter(None, [figures.time.note, *figures.notes]))),
        verdicts=judged[:_MOST_VERDICTS],
        charts=[
            *([] if samples is None else _sample_charts(figures, samples)),
            *_roofline(judged[:most_rows]),
        ],
        tables={name: table for name, table in listed.items() if table},
    )


def _where(figures: Figures, device: Device | None) -> list[str]:
    name = [device.name] if device and device.name else []
    software = ["software: these are CPU times"] if device and device.software else []
    return [*name, *software, conditions_text(figures.conditions)]


def _facts(figures: Figures) -> dict[str, str]:
    time = figures.time
    times = {"Median": time.median, "p95": time.p95, "Span": figures.span.value, "Host": figures.host.value}
    facts = {name: duration(ns) for name, ns in times.items() if ns is not None}
    facts["Samples"] = f"{time.count:,}"
    for name, amount, unit in (("Compute", figures.flops, "FLOP/s"), ("Bandwidth", figures.bytes, "B/s")):
        if rate := figures.rate(amount):
            facts[name] = quantity(rate.value, unit)
    return facts | ({"Passes": str(figures.passes)} if figures.passes else {})


def _sample_charts(figures: Figures, samples: pa.Table) -> Iterator[Chart]:
    times, clock = (_series(samples, counter) for counter in ("time", "clock_mhz"))
    scored = times["value"].filter(times["scored"].fill_null(True)).to_numpy()
    if not len(scored):
        return
    mean = {"mean": figures.time.value, "low": figures.time.low, "high": figures.time.high}
    # One far outlier would squeeze all the rest into one bar.
    low, high = np.quantile(scored, [0.25, 0.75])
    near = scored[scored <= max(high + 10 * (high - low), 1.25 * high)]
    counts, edges = np.histogram(near, min(_BINS, max(8, len(near) // 3)))
    beyond = f"Not shown: {len(scored) - len(near):,} far above, up to {duration(scored.max())}."
    bars = {"counts": counts.tolist(), "edges": edges.tolist(), **mean}
    yield Chart("distribution", "Distribution", bars, beyond if len(near) < len(scored) else None)
    shown, readings = (rows.take(evenly(len(rows), _MOST_POINTS)) for rows in (times, clock))
    points = {"time": shown.to_pydict(), "clock": readings.to_pydict(), **mean}
    thinned = (
        f"{len(shown):,} of {len(times):,} are shown, evenly spaced." if len(shown) < len(times) else None
    )
    yield Chart("samples", "Samples over time", points, thinned)


def _series(samples: pa.Table, counter: str) -> pa.Table:
    own = pc.and_(pc.equal(samples["level"], "workload"), pc.equal(samples["counter"], counter))
    rows = samples.filter(pc.and_(own, pc.is_finite(samples["value"]))).select(
        ["iteration", "value", "scored"]
    )
    return rows.take(np.argsort(integers(rows["iteration"]), kind="stable"))


def _roofline(judged: list[KernelVerdict]) -> Iterator[Chart]:
    points = [
        {
            "name": short_name(one.name),
            "time": one.time_ns,
            "bound": one.bound,
            "intensity": one.intensity,
            "flops": one.flops_per_s,
            "peakFlops": one.peak_flops_per_s,
            "peakBytes": one.peak_bytes_per_s,
        }
        for one in judged
        if one.intensity and one.flops_per_s
    ]
    if points:
        yield Chart("roofline", "Roofline", {"points": points})
