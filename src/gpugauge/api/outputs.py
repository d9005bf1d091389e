"""A capture as a page, as another tool's file, or in a notebook."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from gpugauge.capture.outputs import Target, check_file, staged_file, target_of
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.parallel.local import Map, local_map
from gpugauge.query.selection import EVERYTHING, Selection

if TYPE_CHECKING:
    from gpugauge.analysis.diff.results import Diff

_PAGE_SUFFIXES = (".html", ".htm")


def write_report(
    reader: CaptureReader,
    target: Target,
    selection: Selection = EVERYTHING,
    map: Map = local_map,
    *,
    source: bool = False,
    about: Sequence[str] = (),
) -> Path:
    """Write one HTML file that works offline.

    The page holds the text of source lines only with `source`. `about` gives paragraphs to open it with.
    """
    from gpugauge.analysis.summary.build import analyse
    from gpugauge.reports.html.report import Report, report_page

    check_page_name(target.path)
    page = report_page(Report(reader, selection, *analyse(reader, selection, map), source, about))
    with staged_file(target) as output:
        output.stage.write_bytes(page)
    return output.path


def export(reader: CaptureReader, target: Target, window: Selection, table: str | None) -> Path:
    """Write a timeline, a flame graph or CSV, by the name's ending. `table` is the one for CSV."""
    from gpugauge.reports.exports.formats import writer_for

    write = writer_for(reader, target.path, window, table)
    with staged_file(target) as output, output.stage.open("wb") as out:
        write(out)
    return output.path


def write_diff_report(diff: "Diff", target: Target) -> Path:
    from gpugauge.reports.html.report import diff_page

    check_page_name(target.path)
    with staged_file(target) as output:
        output.stage.write_bytes(diff_page(diff))
    return output.path


def capture_html(reader: CaptureReader) -> str:
    """Findings and the main tables, for a notebook."""
    from markupsafe import Markup

    from gpugauge.analysis.summary.build import summarise
    from gpugauge.reports.html.drawing import notebook_html
    from gpugauge.reports.html.page import bare_name
    from gpugauge.reports.views.summary import summary_document

    try:
        summary = summarise(reader)
        return notebook_html(replace(summary_document(summary), title=bare_name(summary.name)))
    except NoWorkError as error:
        # Showing a value is no place for a traceback.
        return str(Markup("<pre>{}</pre>").format(error))


def check_page_name(path: Path) -> None:
    if path.suffix.lower() not in _PAGE_SUFFIXES:
        raise InputError(f"A report is a web page, so end {path} in .html. `export` writes other formats.")


def default_name(source: Path, suffix: str) -> str:
    """The name for an output that is made from this input, if the user gives none."""
    return (source.absolute().name.partition(".")[0] or "trace") + suffix


def file_target(
    path: str | os.PathLike[str] | None, inputs: Sequence[Path], force: bool, default_suffix: str = ""
) -> Target:
    """Where a page or an export of these inputs goes. Raises InputError at once if it cannot go there."""
    # A page is no trace, so it may lie in a folder that is read.
    is_page = path is not None and Path(path).suffix.lower() in _PAGE_SUFFIXES
    protected = [source for source in inputs if not (is_page and source.is_dir())]
    target = target_of(path, default_name(inputs[0], default_suffix), force=force, inputs=protected)
    check_file(target)
    if target.if_taken == "replace" and target.path.is_file() and not is_page:
        _refuse_outside_trace(target.path)
    return target


def _refuse_outside_trace(path: Path) -> None:
    """Traces end in .json and .csv too, and importers read files beside those that the user names."""
    from gpugauge.importers.formats import FORMATS, format_of, is_export
    from gpugauge.importers.plumbing.files import FoundFile

    head = FoundFile(path, str(path)).head
    if not is_export(head) and (name := format_of(head)):
        raise InputError(
            f"{path} is another tool's trace ({FORMATS[name].title}), or a part of one, "
            "so gpugauge will not replace it. Choose another name."
        )
