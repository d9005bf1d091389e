"""Measures and traces the built-in workloads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpugauge.api.measurement import Measurement, save_measurements
from gpugauge.api.measuring import measure
from gpugauge.api.recording import record
from gpugauge.backends.protocols import Backend
from gpugauge.backends.registry import BACKENDS, package
from gpugauge.capture.outputs import Target, staged_capture
from gpugauge.measuring.options import Workload
from gpugauge.model.errors import UnavailableError
from gpugauge.model.scopes import frame

_TIMEOUT_S = 3.0
# A software device shares the processor with everything else, and rarely holds still to 1%.
_SOFTWARE_PRECISION = 0.1
_FRAMES = 30
# What the built-in workloads of all back ends do, by name.
_WORKLOADS = {
    "tiny": "a kernel on a thousand numbers, which is little more than the cost of starting one",
    "stream": "one multiply-add on each number of an array, which memory limits",
    "compute": "a shader that does much arithmetic on each number",
    "copy": "a copy from one buffer to another",
    "fill": "a buffer filled with one value",
    "gradient": "a triangle over the whole screen, with next to no work for each pixel",
    "mandelbrot": "the same triangle, with a long loop for each pixel",
    "frame": "both drawings, each in a scope",
    "step": "a fill and some arithmetic, in named scopes",
}


@contextmanager
def best_device() -> Iterator[tuple[Backend, Mapping[str, Workload]]]:
    refusals = []
    for name in BACKENDS:
        with ExitStack() as held:
            try:
                on = held.enter_context(package(name).opened())
            except UnavailableError as error:
                refusals.append(f"{name}: {error}")
                continue
            yield on, held.enter_context(package(name).demo_workloads(on))
            return
    raise UnavailableError("\n".join(["There is no device to run on.", *refusals]))


def about_demo(names: Sequence[str]) -> list[str]:
    """Paragraphs that tell the reader of the demo's page what was measured. `names` are the measurements'."""
    return [
        "This is gpugauge's demo, and no program of yours. It timed these built-in workloads:",
        *(f"“{name}” is {_WORKLOADS[name]}." for name in names),
        f"It then recorded {_FRAMES} runs of “{names[-1]}”, from which come the timeline and all else here. "
        "For such a page of your own program: gpugauge run -- python train.py, and then gpugauge report.",
    ]


def run_demo(target: Target, show: Callable[[Measurement], None]) -> Path:
    with staged_capture(target) as output, best_device() as (on, workloads):
        root = output.stage
        precision = _SOFTWARE_PRECISION if on.describe().software else 0.01
        measurements = []
        for name, workload in workloads.items():
            measurements.append(measure(workload, on=on, name=name, precision=precision, timeout=_TIMEOUT_S))
            show(measurements[-1])
        save_measurements(measurements, root, append=True, force=False)
        *_, step = workloads.values()
        # The timer serves only to submit, which each API does in its own way.
        with record(root, on, append=True), on.timer() as submitter:
            for _ in range(_FRAMES):
                step(*submitter.begin())
                submitter.submit()
                frame()
    return output.path
