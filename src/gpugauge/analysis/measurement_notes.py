"""What the reader of a measurement or a comparison should know before trusting its figures."""

from collections.abc import Iterator

from gpugauge.model.measurement import Contrast, Estimate, Figures
from gpugauge.model.units import percent

# Below this share of the span, it is the gaps that a user should look at and not the kernels.
_MOSTLY_IDLE = 0.5


def measurement_notes(figures: Figures) -> list[str]:
    return list(dict.fromkeys(filter(None, [figures.time.note, *figures.notes, *_judged(figures)])))


def _judged(figures: Figures) -> Iterator[str]:
    counts = {value.count for value in figures.counters.values() if isinstance(value, Estimate)}
    if not figures.time.converged:
        yield (
            f"Sampling ended before the time held steady within ±{100 * figures.conditions.precision:g}%. "
            "Allow a longer timeout or more iterations, or ask for less precision."
        )
    if counts == {1} and not figures.explained:
        yield "The counters were read once, so how much they vary is not known."
    elif figures.time.converged and not figures.converged:
        yield "Some counters have not converged. Each is marked below."
    if figures.time.value < _MOSTLY_IDLE * figures.span.value and figures.conditions.kernels is None:
        idle = percent(1 - figures.time.value / figures.span.value)
        yield f"The GPU was idle for {idle} of the span, between dispatches."


def contrast_notes(contrast: Contrast) -> Iterator[str]:
    name = contrast.figures.name
    if contrast.span_differs:
        yield (
            f'By span, which counts the gaps between launches, {name} is "{contrast.span_verdict}": '
            f"{ratio_text(contrast.span_ratio)}."
        )
    if contrast.figures.time.note:
        yield f"{name}: {contrast.figures.time.note}"


def ratio_text(ratio: Estimate) -> str:
    return f"{ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})"
