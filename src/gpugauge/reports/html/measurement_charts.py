"""The charts of measurements: their samples, the roofline, and the view of any kernel beside another."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.analysis.kernels.verdicts import KernelVerdict, verdicts
from gpugauge.capture.measurements import Stored
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import integers
from gpugauge.model.counters import Counter
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Dispatch, Figures, title_text
from gpugauge.model.names import distinct_short_names
from gpugauge.model.units import counted, duration, percent
from gpugauge.reports.document import Block, Chart, Document, SourceText, Table
from gpugauge.reports.text import printable, printable_fields
from gpugauge.reports.views.kernels import reasons_text
from gpugauge.reports.views.measurement import measurement_document
from gpugauge.timeline.blocks import evenly

_MOST_POINTS = 3000
_BINS = 48
_SAMPLE_COLUMNS = ("measurement", "iteration", "level", "counter", "value", "scored")

_MOST_LINES = 30
# A kernel with more counters than this takes the room of several.
_COUNTERS_OF_A_ROW = 150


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
        of_kernels = list(_kernel_charts(one.figures, described, most_rows, source))
        yield replace(document, blocks=_with(document.blocks, of_kernels))


def _with(blocks: Sequence[Block], charts: list[Chart]) -> list[Block]:
    """Puts the roofline before the first table, and the kernel view after the last table that links to it."""
    first = next((at for at, block in enumerate(blocks) if isinstance(block, Table)), len(blocks))
    linked = [at + 1 for at, block in enumerate(blocks) if isinstance(block, Table) and block.link]
    last = max(linked, default=len(blocks))
    roofline, kernels = ([one for one in charts if one.kind == kind] for kind in ("roofline", "kernels"))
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


def _kernel_charts(
    figures: Figures, described: Mapping[str, Counter], most: int, source: SourceText | None
) -> Iterator[Chart]:
    """The roofline and the view of single kernels, for the `most` longest dispatches."""
    judged = {verdict.index: verdict for verdict in verdicts(figures)}
    names = distinct_short_names(dispatch.name for dispatch in figures.dispatches)
    longest = sorted(figures.dispatches, key=lambda each: -each.time.value * each.calls)
    yield from _roofline(longest, judged, names, most)
    if longest:
        counters = list(dict.fromkeys(name for each in longest[:most] for name in each.counters))
        most = max(2, min(most, most * _COUNTERS_OF_A_ROW // max(1, len(counters))))
        data = {
            "title": printable(title_text(figures)),
            "countersShown": bool(figures.counters),
            "counters": [_counter(name, described.get(name)) for name in counters],
            "kernels": [
                _kernel(each, names[each.name], judged.get(each.index), counters, source)
                for each in longest[:most]
            ],
        }
        note = f"These are the longest {most:,} of {len(longest):,}." if len(longest) > most else None
        yield Chart("kernels", "One kernel, or two side by side", data, note)


def _counter(name: str, known: Counter | None) -> dict[str, object]:
    return {"name": printable(name), "unit": known and known.unit, "help": known and known.description}


def _kernel(
    dispatch: Dispatch,
    label: str,
    verdict: KernelVerdict | None,
    counters: list[str],
    source: SourceText | None,
) -> dict[str, object]:
    def place(location: Location | None) -> dict[str, str]:
        code = source(location) if source and location else None
        return printable_fields({"line": location, "code": code or None})

    facts = {
        "Limit": verdict and verdict.bound,
        "Why": verdict and verdict.evidence,
        "Scope": dispatch.path,
        "Grid": dispatch.grid and "×".join(map(str, dispatch.grid)),
        "Block": dispatch.block and "×".join(map(str, dispatch.block)),
        "Registers": dispatch.registers,
        "Shared bytes": dispatch.shared_bytes,
        "Occupancy": None if dispatch.occupancy is None else percent(dispatch.occupancy),
        "Warps": reasons_text(dispatch.stalls) or None,
        "Full name": dispatch.name if dispatch.name != label else None,
    }
    lines = sorted(dispatch.lines, key=lambda line: -line.share)[:_MOST_LINES]
    return {
        "index": dispatch.index,
        "label": printable(label),
        "time": dispatch.time.value,
        "facts": printable_fields(facts),
        "values": [dispatch.counters[name].value if name in dispatch.counters else None for name in counters],
        "causes": [
            {
                "title": c.title,
                "evidence": c.evidence,
                "next": c.next_step,
                "stake": c.at_stake_ns,
                **place(c.location),
            }
            for c in dispatch.causes
        ],
        "lines": [
            {"share": line.share, "doing": reasons_text(line.stalls), **place(line.location)}
            for line in sorted(lines, key=lambda line: (line.file, line.line))
        ],
    }


def _roofline(
    longest: list[Dispatch], judged: Mapping[int, KernelVerdict], names: Mapping[str, str], most: int
) -> Iterator[Chart]:
    """The roofline, if any dispatch has both rates. Those with one name, grid and limit share a point."""
    alike: defaultdict[object, list[KernelVerdict]] = defaultdict(list)
    left_out = []
    for dispatch in longest:
        if (verdict := judged.get(dispatch.index)) and verdict.intensity and verdict.flops_per_s:
            alike[dispatch.name, dispatch.grid, verdict.bound].append(verdict)
        else:
            left_out.append(dispatch)
    groups = sorted(alike.values(), key=lambda group: -sum(one.time_ns for one in group))
    if not groups:
        return
    points = [
        {
            "index": first.index,
            "label": printable(names[first.name]),
            "launches": 1 + len(others),
            "time": first.time_ns + sum(one.time_ns for one in others),
            "bound": first.bound,
            "unit": first.unit,
            "evidence": first.evidence,
            "intensity": first.intensity,
            "flops": first.flops_per_s,
            "peakFlops": first.peak_flops_per_s,
            "peakBytes": first.peak_bytes_per_s,
        }
        for first, *others in groups[:most]
    ]
    notes = [
        "Larger points take more time. The slope is DRAM's peak, and each flat roof that of one mix of "
        "precisions. A kernel that a cache or latency limits lies below them."
    ]
    if left_out:
        total_ns = sum(each.time.value for each in longest) or 1
        share = percent(sum(each.time.value for each in left_out) / total_ns)
        notes.append(
            f"Not shown: {len(left_out):,} of {len(longest):,} dispatches, with {share} "
            "of the time, for which no arithmetic or no DRAM traffic was counted."
        )
    if len(groups) > most:
        notes.append(f"Nor are {counted(len(groups) - most, 'shorter kernel')}.")
    yield Chart("roofline", "Roofline", {"points": points}, " ".join(notes))
