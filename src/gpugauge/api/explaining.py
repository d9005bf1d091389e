"""`gg.explain`."""

import linecache
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from gpugauge.analysis.kernels.explanation import explained, needs_counts, worth_explaining
from gpugauge.api.measurement import Measurement
from gpugauge.api.measuring import MeasureOptions, Run, measure_together, workload_name
from gpugauge.backends.counting import Profiler, Profiling, refuse_collectives
from gpugauge.measuring.counters.engine import prepare
from gpugauge.measuring.counters.request import listed_items
from gpugauge.measuring.options import Workload
from gpugauge.measuring.sampler import settle
from gpugauge.measuring.timing import time_converged
from gpugauge.model.errors import InputError, UnavailableError
from gpugauge.model.instructions import KernelProfile
from gpugauge.model.locations import checksum, stored_name
from gpugauge.model.measurement import Dispatch
from gpugauge.model.names import short_name
from gpugauge.model.units import listed

_HOW_TO_GET_LINES = (
    "Compile with -lineinfo: nvcc -lineinfo, CuPy's options=('-lineinfo',) or Numba's lineinfo=True. Triton "
    "has lines unless TRITON_DISABLE_LINE_INFO is set."
)
_IN_GRAPHS = (
    "The GPU has no counters for the kernels of a graph, so verdicts and costs come from samples alone. "
    "Uncoalesced access, bank conflicts, divergence and occupancy show only without the graph."
)


def explain(workload: Workload, **options: Unpack[MeasureOptions]) -> Measurement:
    """Measure `workload`, and find what limits each of its kernels, why, and on which source line.

    The options are `measure`'s. See `verdicts[i].causes`, `dispatches[i].lines` and `kernels` in the result.
    """
    named = {workload_name(workload, options): workload}
    return measure_together(named, time_converged, options, with_explanation).measurements[0]


def with_explanation(run: Run, timed: Measurement) -> Measurement:
    """Add counters, lines and causes. What the driver refuses is left out, and a note says why."""
    if not isinstance(run.on, Profiling):
        counted = run.with_counters(timed)
        return _with_notes(counted, [f"Causes and lines need CUDA, and this is {run.on.api()[0]}."])
    refuse_collectives(dispatch.name for dispatch in timed.dispatches)
    measured, notes = timed, list[str]()

    def attempt(missing: str, step: Callable[[], None]) -> None:
        try:
            step()
        except UnavailableError as error:
            notes.append(f"{missing} are missing. {error}")

    def read_counters() -> None:
        nonlocal measured
        if run.request is not None:
            measured = replace(
                run, request=prepare(run.on, ["bounds", *listed_items(run.asked or ())])
            ).with_counters(timed)
        elif not any(dispatch.graph for dispatch in timed.dispatches):
            try:
                once = replace(run.options, iterations=1)
                measured = replace(run, request=prepare(run.on, "bounds"), options=once).with_counters(timed)
            except InputError as error:  # calls that differ can still be sampled
                raise UnavailableError(str(error)) from None

    setup = run.options.setup or (lambda: None)
    cold = timed.conditions.cache == "cold"
    with run.on.profiler(lambda: settle(run.workload()), lambda: settle(setup()), cold) as profiler:
        steps = [("Stalls and lines", lambda: profiler.sample(timed.time.value)), ("Counters", read_counters)]
        for missing, step in reversed(steps) if profiler.counters_are_open else steps:
            attempt(missing, step)
        kernels = worth_explaining(measured.dispatches)
        if len(notes) < len(steps) and any(map(needs_counts, kernels)):
            attempt("Counts for each instruction", profiler.count_instructions)
        profiles = profiler.profiles(kernels)
    if len(notes) == len(steps):
        notes[:] = [f"Only times and launches are known. {notes[-1]}"]
    notes += profiler.notes or _caveats(kernels, profiles, sampled=not notes)
    return _with_notes(_with_causes(measured, profiles, profiler), notes)


def _with_causes(
    measured: Measurement, profiles: Mapping[int, KernelProfile], profiler: Profiler
) -> Measurement:
    script = getattr(sys.modules["__main__"], "__file__", None)
    # Under pytest or in a notebook, the program is a library's.
    folder = str(Path(script).absolute().parent if script and stored_name(script, None)[1] else Path.cwd())
    paths: dict[str, str] = {}

    def file_name(path: str) -> str:
        name = stored_name(path, folder)[0]
        paths[name] = path
        return name

    dispatches = explained(measured.dispatches, profiles, profiler.limits, file_name)
    places = {(line.file, line.line) for each in dispatches for line in each.lines}
    places |= {
        (at.file, at.line or 0) for each in dispatches for cause in each.causes if (at := cause.location)
    }
    for path in paths.values():
        linecache.checkcache(path)
    checksums = {name: own for name, path in paths.items() if (own := checksum(Path(path)))}
    return replace(
        measured,
        figures=replace(measured.figures, dispatches=dispatches, checksums=checksums),
        source_text={(name, line): linecache.getline(paths[name], line).strip() for name, line in places},
    )


def _caveats(
    kernels: Sequence[Dispatch], profiles: Mapping[int, KernelProfile], sampled: bool
) -> Iterator[str]:
    if any(each.graph for each in kernels):
        yield _IN_GRAPHS
    if sampled and (
        names := _names([each for each in kernels if each.index not in profiles and each.time.value > 5_000])
    ):
        yield f"CUPTI gave no samples of {names}, as happens once another profiler has run it."
    own = [each for each in kernels if each.index in profiles and profiles[each.index].language != "library"]
    if names := _names([each for each in own if not profiles[each.index].lines]):
        yield f"There is no line information for {names}. {_HOW_TO_GET_LINES}"


def _names(kernels: Sequence[Dispatch]) -> str:
    return listed(list(dict.fromkeys(short_name(each.name) for each in kernels)), most=3)


def _with_notes(measured: Measurement, notes: Sequence[str]) -> Measurement:
    return replace(measured, figures=replace(measured.figures, notes=(*measured.figures.notes, *notes)))
