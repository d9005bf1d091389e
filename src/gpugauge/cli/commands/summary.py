"""`gpugauge summary`."""

from typing import Annotated

import typer

from gpugauge.cli.options import (
    Cluster,
    Communication,
    FrameOn,
    From,
    Jobs,
    Json,
    Process,
    To,
    Top,
    TracePaths,
    parse_window,
)
from gpugauge.cli.printing import print_summary


def command(
    paths: TracePaths,
    start: From = None,
    end: To = None,
    process: Process = None,
    communication: Communication = None,
    frame_on: FrameOn = None,
    library: Annotated[
        bool, typer.Option("--library", help="List lines of libraries too, and not only your own.")
    ] = False,
    top: Top = 10,
    cluster: Cluster = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Say where the GPU's time went, and what wastes it."""
    from gpugauge.api.summary import summary_of
    from gpugauge.importing.opening import open_reader
    from gpugauge.parallel.local import mapper
    from gpugauge.query.selection import select

    selection = select(*parse_window(start, end), process, communication or (), frame_on, library)
    with mapper(cluster, jobs) as map:
        summary = summary_of(open_reader(paths, map), selection, map)
    print_summary(summary, as_json, top)
