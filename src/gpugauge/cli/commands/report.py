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
    cluster: Cluster = None,
    jobs: Jobs = None,
    force: Force = False,
) -> None:
    """Write one page that works offline: findings, timeline, tables and charts."""

    from gpugauge.api.outputs import check_output, check_page_name, default_output, write_report
    from gpugauge.importing.opening import open_reader
    from gpugauge.parallel.local import mapper

    from_ns, to_ns = parse_window(start, end)
    output = output or default_output(paths[0], ".html")
    # Importing can take minutes, so what can be refused is refused first.
    check_page_name(output)
    check_output(output, paths, force)
    with mapper(cluster, jobs) as map:
        reader = open_reader(paths, map)
        write_report(
            reader,
            output,
            from_ns=from_ns,
            to_ns=to_ns,
            communication=communication or (),
            force=force,
            map=map,
        )
    tell(f"Saved {output}. Open it in a browser: {output.absolute().as_uri()}")
