"""`gpugauge report`."""

from pathlib import Path
from typing import Annotated

import typer

from gpugauge.cli.options import Cluster, Communication, Force, From, Jobs, To, TracePaths, parse_window
from gpugauge.reports.text import tell


def command(
    paths: TracePaths,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The page to make. Default: a fresh NAME.html.")
    ] = None,
    start: From = None,
    end: To = None,
    communication: Communication = None,
    frame_on: Annotated[
        str | None, typer.Option("--frame-on", metavar="PATTERN", help="The work or scope that ends a step.")
    ] = None,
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

    from_ns, to_ns = parse_window(start, end)
    # Importing can take minutes, so what can be refused is refused first.
    target = file_target(output, paths, force, ".html")
    check_page_name(target.path)
    with mapper(cluster, jobs) as map:
        reader = open_reader(paths, map)
        page = write_report(
            reader,
            target,
            from_ns=from_ns,
            to_ns=to_ns,
            communication=communication or (),
            frame_on=frame_on,
            source=source,
            map=map,
        )
    tell(f"Saved {page}. Open it in a browser: {page.absolute().as_uri()}")
