"""A measurement or a comparison in the terminal."""

import math
from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpugauge.model.measurement import Compared, Conditions, Contrast, Dispatch, Estimate, Figures, title_text
from gpugauge.model.names import short_name
from gpugauge.model.source import Device
from gpugauge.model.units import counted, duration, percent, quantity
from gpugauge.reports.console import table, text
from gpugauge.reports.counters import counter_parts

_MOST_DISPATCHES = 12
# Below this share of the span, it is the gaps that a user should look at and not the kernels.
_MOSTLY_IDLE = 0.5


def interval_text(found: Estimate) -> str:
    """The half-width as a share of the value, as in "± 0.4%"."""
    if not math.isfinite(found.half_width):
        return "± ?"
    share = found.half_width / abs(found.value) if found.value else 0.0
    return f"± {share:.2%}" if share < 0.001 else f"± {share:.1%}"


def time_text(found: Estimate) -> str:
    return f"{duration(found.value)} {interval_text(found)}"


def conditions_text(conditions: Conditions) -> str:
    words = [
        f"{conditions.cache} cache",
        conditions.regime,
        conditions.clock_mhz and f"{conditions.clock_mhz:.0f} MHz",
        conditions.throttle and f"throttled by {conditions.throttle}",
        "busy time" if conditions.basis == "busy" else "time between timestamps",
        conditions.repeats > 1 and f"{conditions.repeats} repeats",
        not conditions.copies and "without copies",
        conditions.kernels and f"only {conditions.kernels}",
    ]
    return ", ".join(word for word in words if isinstance(word, str) and word)


def _where(device: Device, conditions: Conditions) -> Text:
    software = " (software: these are CPU times)" if device.software else ""
    return text(f"  on {device.name}{software}; {conditions_text(conditions)}", "dim")


def _state(found: Estimate, converged: bool) -> Text:
    samples = counted(found.count, "sample")
    return (
        text(f"  converged, {samples}", "green")
        if converged
        else text(f"  NOT CONVERGED, {samples}", "yellow")
    )


def measurement_parts(
    figures: Figures, device: Device, units: Mapping[str, str | None] | None = None
) -> list[RenderableType]:
    time = figures.time
    rates = [(figures.rate(figures.flops), "FLOP/s"), (figures.rate(figures.bytes), "B/s")]
    facts = [
        *(quantity(rate.value, unit) for rate, unit in rates if rate),
        f"median {duration(time.median)}",
        f"p95 {duration(time.p95)}",
        f"span {duration(figures.span.value)}",
        f"host {duration(figures.host.value)}",
    ]
    parts: list[RenderableType] = [
        text(f"{title_text(figures)}: {time_text(time)}", "bold") + _state(time, time.converged),
        text(f"  {', '.join(facts)}"),
        _where(device, figures.conditions),
        *(text(f"  note: {note}", "yellow") for note in _notes(figures)),
    ]
    if figures.scopes:
        parts += ["", _scope_table(figures)]
    if figures.dispatches:
        parts += ["", *_dispatch_parts(figures)]
    if not all(
        e.converged
        for e in (*(s.time for s in figures.scopes.values()), *(d.time for d in figures.dispatches))
    ):
        parts.append(text("* not converged", "dim"))
    return [*parts, *counter_parts(figures, units)]


def _notes(figures: Figures) -> Iterator[str]:
    if figures.time.note:
        yield figures.time.note
    yield from figures.notes
    if not figures.time.converged:
        yield (
            f"Sampling ended before the time held steady within ±{100 * figures.conditions.precision:g}%. "
            "Allow a longer timeout or more iterations, or ask for less precision."
        )
    elif not figures.converged:
        yield "Some counters have not converged. Each is marked below."
    if figures.time.value < _MOSTLY_IDLE * figures.span.value and figures.conditions.kernels is None:
        idle = percent(1 - figures.time.value / figures.span.value)
        yield f"The GPU was idle for {idle} of the span, between dispatches."


def _time_cells(found: Estimate, calls: float, figures: Figures) -> tuple[str, str, str]:
    share = found.value * calls / figures.time.value if figures.time.value else None
    return duration(found.value), interval_text(found) + ("" if found.converged else "*"), percent(share)


def _scope_table(figures: Figures) -> Table:
    rows = (
        (path, f"{scope.calls:g}", *_time_cells(scope.time, 1, figures), duration(scope.span.value))
        for path, scope in figures.scopes.items()
    )
    return table(["scope", ">calls", ">time", ">", ">share", ">span"], rows)


def _dispatch_parts(figures: Figures) -> Iterator[RenderableType]:
    longest = sorted(figures.dispatches, key=lambda each: -each.time.value * each.calls)[:_MOST_DISPATCHES]
    shown = sorted(longest, key=lambda each: each.index)
    launch = any(each.grid for each in shown)
    yield table(
        [">#", "dispatch", ">time", ">", ">share", *([">grid", ">block", ">regs", ">shared"] * launch)],
        (
            (
                each.index,
                short_name(each.name),
                *_time_cells(each.time, each.calls, figures),
                *_launch(each) * launch,
            )
            for each in shown
        ),
    )
    if hidden := len(figures.dispatches) - len(shown):
        yield text(f"and {hidden:,} shorter ones, in .dispatches", "dim")


def _launch(dispatch: Dispatch) -> tuple[object, ...]:
    shapes = (
        "×".join(map(str, xyz)).removesuffix("×1").removesuffix("×1") if xyz else None
        for xyz in (dispatch.grid, dispatch.block)
    )
    return *shapes, dispatch.registers, dispatch.shared_bytes


def ratio_text(ratio: Estimate) -> str:
    return f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"


def comparison_parts(compared: Compared, device: Device) -> list[RenderableType]:
    baseline = compared.baseline
    rows = [
        (baseline.name, time_text(baseline.time), None, "baseline", duration(baseline.span.value)),
        *(
            (
                c.figures.name,
                time_text(c.figures.time),
                ratio_text(c.ratio),
                c.verdict,
                duration(c.figures.span.value),
            )
            for c in compared.contrasts
        ),
    ]
    first = compared.contrasts[0]
    headline = f"{first.figures.name} against {baseline.name}: {first.verdict}"
    if len(compared.contrasts) > 1:
        headline = f"{len(compared.contrasts)} candidates against {baseline.name}"
    return [
        text(headline, "bold") + _state(first.ratio, all(c.ratio.converged for c in compared.contrasts)),
        _where(device, baseline.conditions),
        *(text(f"  note: {note}", "yellow") for c in compared.contrasts for note in _contrast_notes(c)),
        "",
        table(["candidate", ">time", ">ratio (95% interval)", "verdict", ">span"], rows),
    ]


def _contrast_notes(contrast: Contrast) -> Iterator[str]:
    name = contrast.figures.name
    if contrast.span_differs:
        yield (
            f'By span, which counts the gaps between launches, {name} is "{contrast.span_verdict}": '
            f"{ratio_text(contrast.span_ratio)}."
        )
    if contrast.figures.time.note:
        yield f"{name}: {contrast.figures.time.note}"
