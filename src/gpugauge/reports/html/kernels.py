"""The data of the roofline, and of the view that shows any kernel alone or beside another."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from gpugauge.analysis.kernels.verdicts import KernelVerdict, verdicts
from gpugauge.model.counters import Counter
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Dispatch, Figures, title_text
from gpugauge.model.names import distinct_short_names
from gpugauge.model.units import counted, percent
from gpugauge.reports.document import Chart, SourceText
from gpugauge.reports.text import printable
from gpugauge.reports.views.kernels import reasons_text

_MOST_LINES = 30
# A kernel with more counters than this takes the room of several.
_COUNTERS_OF_A_ROW = 150


def kernel_charts(
    figures: Figures, described: Mapping[str, Counter], most: int, source: SourceText | None
) -> Iterator[Chart]:
    """`most` is the number of dispatches, the longest first, that there is room for."""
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
        return {name: printable(str(text)) for name, text in (("line", location), ("code", code)) if text}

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
        "facts": {name: printable(str(value)) for name, value in facts.items() if value is not None},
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
    """Launches of one kernel with one grid and one limit share a point, which is that of the longest."""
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
