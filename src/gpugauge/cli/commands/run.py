"""`gpugauge run`."""

import threading
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from gpugauge.cli.options import Force

# Options after the program's name are the program's.
SETTINGS = {"allow_interspersed_args": False}


def command(
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    output: Annotated[Path | None, typer.Option("-o", "--output", help="The capture to write.")] = None,
    frame_on: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="The kernel or range that ends a frame or step.")
    ] = None,
    api: Annotated[
        bool, typer.Option("--api", help="Keep every host call into CUDA. It costs more.")
    ] = False,
    torch: Annotated[
        bool, typer.Option("--torch", help="Add PyTorch's operators, shapes and dtypes. It costs more.")
    ] = False,
    light: Annotated[
        bool, typer.Option("--light", help="Keep only what ran and when. It costs a little less.")
    ] = False,
    counters: Annotated[bool, typer.Option("--counters", help="Read the GPU's main counters too.")] = False,
    memory: Annotated[
        bool, typer.Option("--memory", help="Record allocations of GPU memory, with their lines.")
    ] = False,
    counter: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="For Vulkan and OpenGL: read this counter or preset. Repeatable."),
    ] = None,
    delay: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Begin recording after this.")] = 0,
    duration: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Record for this long.")
    ] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Hold only the latest window, as in 10min or 2h.")
    ] = None,
    paused: Annotated[bool, typer.Option("--paused", help="Wait for `gpugauge start`.")] = False,
    append: Annotated[bool, typer.Option("--append", help="Join a capture, as several hosts do.")] = False,
    force: Force = False,
) -> None:
    """Record an unmodified program and its children, then print a summary on stderr."""
    from gpugauge.capture.outputs import target_of
    from gpugauge.recording.launching import run
    from gpugauge.recording.settings import Options, Window, parse_keep
    from gpugauge.reports.text import tell

    target = target_of(output, "run.gauge", force=force, append=append)
    keep_ns = parse_keep("--keep", keep)
    options = Options(api, torch, frame_on, light, counters, tuple(counter or ()), keep_ns, memory)
    loading = threading.Thread(target=_load_summary)
    loading.start()
    status, capture = run(program, target, options, Window(paused, delay, duration))
    loading.join()
    if capture.note:
        tell(f"gpugauge: {capture.note}")
    if not capture.discarded:
        _summarise(capture.path)
    raise typer.Exit(status)


def _load_summary() -> None:
    """While the program runs, so that the summary comes sooner once it has ended."""
    for name in (
        "pyarrow.compute",
        "gpugauge.api.summary",
        "gpugauge.importing.opening",
        "gpugauge.reports.terminal",
        "gpugauge.reports.views.summary",
    ):
        import_module(name)


def _summarise(path: Path) -> None:
    """On stderr, because stdout is the program's. Nothing here may change its exit status."""
    import shlex
    import sys
    from contextlib import redirect_stdout, suppress

    from gpugauge.api.summary import summary_of
    from gpugauge.importing.opening import open_reader
    from gpugauge.model.errors import GaugeError
    from gpugauge.reports.document import Paragraph
    from gpugauge.reports.terminal import show
    from gpugauge.reports.views.summary import summary_document

    with suppress(OSError), redirect_stdout(sys.stderr):
        try:
            document = summary_document(summary_of(open_reader([path])))
            show(
                Paragraph(""),
                document,
                Paragraph(""),
                Paragraph(f"For a page to look at: gpugauge report {shlex.quote(str(path))}"),
            )
        except GaugeError as error:
            show(*map(Paragraph, f"gpugauge: {error}".splitlines()))
