"""`gpugauge report`."""

from pathlib import Path
from typing import Annotated

import typer

from gpugauge.cli.options import (
    Cluster,
    Communication,
    Force,
    FrameOn,
    From,
    Jobs,
    To,
    TracePaths,
    parse_window,
)
from gpugauge.reports.text import tell


def command(
    paths: TracePaths,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page to make. Default: a fresh NAME.html.")
    ] = None,
    start: From = None,
    end: To = None,
    communication: Communication = None,
    frame_on: FrameOn = None,
    source: Annotated[
        bool, typer.Option("--source", help="Put the text of the lines that it names in the page.")
    ] = False,
    cluster: Cluster = None,
    jobs: Jobs = None,
    force: Force = False,
) -> None:
    """Write one page that works offline: findings, timeline, tables and charts."""
    from gpugauge.api.outputs import check_page_name, file_target, write_report
    from gpugauge.importing.opening import open_reader
    from gpugauge.parallel.local import mapper
    from gpugauge.query.selection import select

    selection = select(*parse_window(start, end), communication=communication or (), frame_on=frame_on)
    # Importing can take minutes, so what can be refused is refused first.
    target = file_target(output, paths, force, ".html")
    check_page_name(target.path)
    with mapper(cluster, jobs) as map:
        page = write_report(open_reader(paths, map), target, selection, map, source=source)
    tell(f"Saved {page}. Open it in a browser: {page.absolute().as_uri()}")
