"""`gpugauge import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpugauge.cli.options import Cluster, Force, Jobs, Json
from gpugauge.cli.printing import print_summary, print_warnings
from gpugauge.reports.text import tell

if TYPE_CHECKING:
    from gpugauge.capture.reader import CaptureReader
    from gpugauge.parallel.local import Map


def command(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Traces, captures, or folders or zips of them.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The capture to make. Default: a fresh NAME.gauge.")
    ] = None,
    cluster: Cluster = None,
    jobs: Jobs = None,
    quiet: Annotated[
        bool, typer.Option("--quiet", "-q", help="Print only warnings, and no summary.")
    ] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Store outside traces as one capture, and summarise it."""
    import shlex

    from gpugauge.api.outputs import default_name
    from gpugauge.capture.outputs import target_of
    from gpugauge.importing.opening import import_into
    from gpugauge.parallel.local import mapper

    target = target_of(output, default_name(files[0], ".gauge"), force=force, inputs=files)
    with mapper(cluster, jobs) as map:
        reader = import_into(target, files, map)
        if quiet:
            print_warnings(reader)
            return
        tell(f"Saved {reader.name}. Open it again with: gpugauge summary {shlex.quote(reader.name)}")
        _summarise(reader, map, as_json)


def _summarise(reader: "CaptureReader", map: "Map", as_json: bool) -> None:
    from gpugauge.api.summary import summary_of
    from gpugauge.model.errors import NoWorkError

    try:
        summary = summary_of(reader, map=map)
    except NoWorkError as error:
        # The import itself succeeded, and `info` and `sql` work on it.
        tell(f"warning: {error}")
        summary = None
    print_summary(summary, as_json)
