"""The tables of measurements and comparisons."""

from collections.abc import Mapping, Sequence

from gpugauge.analysis.kernels.verdicts import verdicts
from gpugauge.capture.measurements import Stored
from gpugauge.model.counters import Counter
from gpugauge.model.measurement import Compared, Estimate, Figures, Missing, title_text
from gpugauge.model.names import short_name
from gpugauge.model.units import UNKNOWN, duration, quantity
from gpugauge.reports.measurement import interval_text, ratio_text
from gpugauge.reports.tables import MOST_ROWS, Cell, Table, number, share, table, text, time
from gpugauge.reports.text import clipped

_TONES = {"faster": "good", "slower": "bad", "undecided": "warn"}


def _margin(estimate: Estimate | Missing) -> Cell:
    """Half the interval, as a share of the mean."""
    if isinstance(estimate, Missing):
        return Cell(UNKNOWN)
    relative = estimate.half_width / abs(estimate.value) if estimate.value else 0.0
    return Cell(interval_text(estimate), relative, tone=None if estimate.converged else "warn")


def overview(stored: Sequence[Stored], most: int = MOST_ROWS) -> Table | None:
    longest = max((one.figures.time.value for one in stored), default=0) or 1
    columns = {
        "Measurement": lambda m: text(title_text(m.figures)),
        "Time": lambda m: Cell(duration(ns := m.figures.time.value), ns, bar=ns / longest),
        "Interval": lambda m: _margin(m.figures.time),
        "Span": lambda m: time(m.figures.span.value),
        "Host": lambda m: time(m.figures.host.value),
        "Samples": lambda m: number(m.figures.time.count),
        "Converged": lambda m: Cell("yes") if m.figures.converged else Cell("no", tone="warn"),
        "Cache": lambda m: text(m.figures.conditions.cache),
    }
    return table(stored, columns, most)


def scopes(figures: Figures, most: int) -> Table | None:
    columns = {
        "Scope": lambda s: text(s.path),
        "Share": lambda s: _share_of(s.time.value, figures),
        "Time": lambda s: time(s.time.value),
        "Interval": lambda s: _margin(s.time),
        "Span": lambda s: time(s.span.value),
        "Calls": lambda s: Cell(f"{s.calls:,.4g}", s.calls),
    }
    return table(list(figures.scopes.values()), columns, most)


def dispatches(figures: Figures, most: int) -> Table | None:
    limits = {one.index: text(one.bound, one.evidence) for one in verdicts(figures)}
    columns = {
        "#": lambda d: number(d.index),
        "Dispatch": lambda d: text(short_name(d.name), clipped(d.name)),
        "Scope": lambda d: text(d.path),
        "Share": lambda d: _share_of(d.time.value * d.calls, figures),
        "Time": lambda d: time(d.time.value),
        "Interval": lambda d: _margin(d.time),
        "Grid": lambda d: text(d.grid and "×".join(map(str, d.grid))),
        "Block": lambda d: text(d.block and "×".join(map(str, d.block))),
        "Registers": lambda d: number(d.registers),
        "Limit": lambda d: limits.get(d.index, Cell(UNKNOWN)),
    }
    return table(figures.dispatches, columns, most)


def counters(figures: Figures, described: Mapping[str, Counter], most: int) -> Table | None:
    """The workload's, and then those of each part where the workload has several."""
    places = [("workload", figures.counters)]
    places += [(scope.path, scope.counters) for scope in figures.scopes.values()]
    if len(figures.dispatches) > 1:
        places += [(f"#{d.index} {short_name(d.name)}", d.counters) for d in figures.dispatches]
    rows = [(name, place, value) for place, values in places for name, value in values.items()]
    several = len(rows) > len(figures.counters)
    columns = {
        "Counter": lambda r: text(r[0], described[r[0]].description if r[0] in described else None),
        "Of": lambda r: text(r[1] if several else None),
        "Value": lambda r: _counter_value(r[2]),
        "Unit": lambda r: text(described[r[0]].unit if r[0] in described else None),
        "Interval": lambda r: _margin(r[2]),
        "Note": lambda r: text(r[2].reason if isinstance(r[2], Missing) else r[2].note),
    }
    return table(rows, columns, most)


def comparison(compared: Compared) -> Table | None:
    rows = [(compared.baseline, None), *((contrast.figures, contrast) for contrast in compared.contrasts)]
    longest = max(figures.time.value for figures, _ in rows) or 1
    columns = {
        "Candidate": lambda r: text(title_text(r[0])),
        "Time": lambda r: Cell(duration(ns := r[0].time.value), ns, bar=ns / longest),
        "Interval": lambda r: _margin(r[0].time),
        "Ratio": lambda r: _ratio(r[1].ratio) if r[1] else Cell(UNKNOWN),
        "Verdict": lambda r: _verdict(r[1].verdict) if r[1] else Cell("baseline"),
    }
    if any(contrast.span_differs for contrast in compared.contrasts):
        columns["Ratio of spans"] = lambda r: _ratio(r[1].span_ratio) if r[1] else Cell(UNKNOWN)
        columns["Verdict by span"] = lambda r: _verdict(r[1].span_verdict) if r[1] else Cell("baseline")
    return table(rows, columns)


def _share_of(time_ns: float, figures: Figures) -> Cell:
    return share(time_ns / figures.time.value if figures.time.value else None)


def _counter_value(counter: Estimate | Missing) -> Cell:
    if isinstance(counter, Missing):
        return Cell(UNKNOWN)
    value = counter.value
    whole = float(value).is_integer() and abs(value) < 1e7
    return Cell(f"{value:,.0f}" if whole else quantity(value), value, title=f"{value:,}")


def _ratio(ratio: Estimate) -> Cell:
    return Cell(ratio_text(ratio), ratio.value)


def _verdict(verdict: str) -> Cell:
    return Cell(verdict, tone=_TONES.get(verdict))
