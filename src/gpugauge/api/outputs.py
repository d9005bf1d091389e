"""A capture as a page, as another tool's file, or in a notebook."""

import os
from collections.abc import Sequence
from pathlib import Path

from gpugauge.capture.outputs import check_replaceable, fresh_path, staged_file
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.parallel.local import Map, local_map

_PAGE_SUFFIXES = (".html", ".htm")


def write_report(
    reader: CaptureReader,
    path: str | os.PathLike[str],
    *,
    from_ns: int | None = None,
    to_ns: int | None = None,
    communication: str | Sequence[str] = (),
    force: bool = False,
    map: Map = local_map,
) -> Path:
    """Write one HTML file that works offline. `communication` holds patterns, as for a summary."""
    from gpugauge.analysis.summary.build import summarise
    from gpugauge.capture.measurements import read_measurements
    from gpugauge.query.selection import select
    from gpugauge.reports.html.page import render_page

    path = Path(path)
    check_page_name(path)
    check_output(path, [Path(reader.name)], force)
    choice = from_ns, to_ns, None, communication
    stored = read_measurements(reader)
    page = render_page(reader, select(*choice), summarise(reader, *choice, map, stored), stored)
    with staged_file(path, force) as stage:
        stage.write_bytes(page)
    return path


def export(
    reader: CaptureReader,
    path: str | os.PathLike[str],
    *,
    from_ns: int | None = None,
    to_ns: int | None = None,
    table: str | None = None,
    force: bool = False,
) -> Path:
    """Write .pftrace (Perfetto), .json (Chrome) or .csv, by the extension. `table` is the one for CSV."""
    from gpugauge.reports.exports.formats import writer_for

    path = Path(path)
    check_output(path, [Path(reader.name)], force)
    write = writer_for(reader, path, from_ns, to_ns, table)
    with staged_file(path, force) as stage, stage.open("wb") as out:
        write(out)
    return path


def capture_html(reader: CaptureReader) -> str:
    """Findings and the main tables, for a notebook."""
    from markupsafe import Markup

    from gpugauge.analysis.summary.build import summarise
    from gpugauge.capture.measurements import read_measurements
    from gpugauge.reports.notebook import summary_html

    try:
        stored = read_measurements(reader)
        return summary_html(summarise(reader, stored=stored), stored)
    except NoWorkError as error:
        # Showing a value is no place for a traceback.
        return str(Markup("<pre>{}</pre>").format(error))


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in _PAGE_SUFFIXES:
        raise InputError(f"A report is a web page, so end {path} in .html. `export` writes other formats.")


def default_output(source: Path, suffix: str) -> Path:
    return fresh_path(source.absolute().name.partition(".")[0] or "trace", suffix)


def check_output(path: Path, inputs: Sequence[Path], force: bool) -> None:
    """Not even `force` replaces what is being read: traces end in .json and .csv too."""
    # A page is no trace, so it may lie in a folder that is read.
    if path.exists() and path.suffix.lower() not in _PAGE_SUFFIXES:
        for source in inputs:
            if path.resolve().is_relative_to(source.resolve()):
                raise InputError(f"The output {path} would replace the input {source}. Choose another name.")
    check_replaceable(path, force, by_capture=False)
