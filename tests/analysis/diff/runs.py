"""Runs with known times, in microseconds, for the tests of diff."""

from gpugauge.analysis.diff.build import Side, diff_sides
from gpugauge.capture.measurements import Stored, to_table
from gpugauge.capture.writer import SourceWriter
from gpugauge.model.measurement import Conditions, Dispatch, Estimate, Figures, ScopeFigures
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import Batch


def known(us, within=0.005):
    return Estimate(1e3 * us, 1e3 * us * (1 - within), 1e3 * us * (1 + within), 128, within <= 0.01)


def measured(
    us, name="gemm", params=None, within=0.005, span=None, host=1, parts=(), gpu="H100", driver="580", **held
):
    """`parts` holds (scope, kernel, microseconds)."""
    usual = {"backend": "cuda", "basis": "busy", "cache": "cold", "regime": "burst", "clock_mhz": 1980}
    figures = Figures(
        name=name,
        params=params or {},
        conditions=Conditions(**usual | held),
        time=known(us, within),
        span=known(span or us, within),
        host=known(host),
        scopes={path: ScopeFigures(path, known(t), known(t), 1) for path, _, t in parts if path},
        dispatches=tuple(
            Dispatch(i, kernel, "kernel", known(t), path) for i, (path, kernel, t) in enumerate(parts)
        ),
    )
    return Stored(Source(devices=[Device(name=gpu, driver=driver)]), 0, figures)


def diff_of(old, new, fail_above=5, **options):
    return diff_sides(Side("old", old), Side("new", new), fail_above, **options)


def reasons(diff):
    assert diff.gate.passed == (not diff.gate.failures)
    return [failure.reason for failure in diff.gate.failures]


def saved(path, *stored):
    for each in stored:
        with SourceWriter(path, each.source) as writer:
            writer.write(Batch("measurements", to_table(each.figures, 0)))
    return path
