"""The measurements of a capture as documents with charts, for the page and for notebooks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import integers
from gpugauge.model.counters import Counter
from gpugauge.model.measurement import Figures
from gpugauge.model.units import duration
from gpugauge.reports.document import Block, Chart, Document, SourceText, Table
from gpugauge.reports.html.kernels import kernel_charts
from gpugauge.reports.views.measurement import measurement_document
from gpugauge.timeline.blocks import evenly

_MOST_POINTS = 3000
_BINS = 48
_SAMPLE_COLUMNS = ("measurement", "iteration", "level", "counter", "value", "scored")


def measurement_documents(
    capture: CaptureReader, stored: Sequence[Stored], most_rows: int, source: SourceText | None
) -> Iterator[Document]:
    samples: defaultdict[tuple[str, int], list[pa.Table]] = defaultdict(list)
    for source_id in {one.source.id for one in stored}:
        for batch in capture.batches("samples", _SAMPLE_COLUMNS, source_id):
            rows = batch.filter(pc.equal(batch["level"], "workload"))
            for number in pc.unique(rows["measurement"]).to_pylist():
                samples[source_id, number].append(rows.filter(pc.equal(rows["measurement"], number)))
    descriptions = capture.table("counters", ["name", "group", "unit", "description"]).to_pylist()
    described = {row["name"]: Counter(**row) for row in descriptions}
    for one in stored:
        own = samples[one.source.id, one.number]
        charts = [*sample_charts(one.figures, pa.concat_tables(own))] if own else []
        document = measurement_document(one.figures, next(iter(one.source.devices), None), described, charts)
        yield replace(
            document,
            blocks=_with(document.blocks, [*kernel_charts(one.figures, described, most_rows, source)]),
        )


def _with(blocks: Sequence[Block], charts: list[Chart]) -> list[Block]:
    """The roofline goes before the first table, and the view of one kernel after all that link to it."""
    first = next((at for at, block in enumerate(blocks) if isinstance(block, Table)), len(blocks))
    linked = [at + 1 for at, block in enumerate(blocks) if isinstance(block, Table) and block.link]
    last = max(linked, default=len(blocks))
    roofline, kernels = (
        [chart for chart in charts if chart.kind == kind] for kind in ("roofline", "kernels")
    )
    return [*blocks[:first], *roofline, *blocks[first:last], *kernels, *blocks[last:]]


def sample_charts(figures: Figures, samples: pa.Table) -> Iterator[Chart]:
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
