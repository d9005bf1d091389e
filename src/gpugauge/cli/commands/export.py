"""`gpugauge export`."""

from pathlib import Path
from typing import Annotated

import typer

from gpugauge.cli.options import Force, From, To, TracePaths, parse_window
from gpugauge.cli.printing import print_warnings
from gpugauge.reports.text import tell


def command(
    paths: TracePaths,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Ends in .pftrace, .json (Chrome), .speedscope.json, .folded or .csv. "
            "Default: a fresh NAME.pftrace.",
        ),
    ] = None,
    start: From = None,
    end: To = None,
    table: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The table for .csv. Default: work, else measurements, else frames."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Write a timeline for Perfetto or Chrome's viewer, a flame graph, or a table as CSV."""
    from gpugauge.api.outputs import export, file_target
    from gpugauge.importing.opening import open_reader
    from gpugauge.query.selection import select
    from gpugauge.reports.exports.formats import check_format

    window = select(*parse_window(start, end))
    # Importing can take minutes, so what can be refused is refused first.
    target = file_target(output, paths, force, ".csv" if table else ".pftrace")
    check_format(target.path, table)
    reader = open_reader(paths)
    print_warnings(reader)
    tell(f"Saved {export(reader, target, window, table)}.")
