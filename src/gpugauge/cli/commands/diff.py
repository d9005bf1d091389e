"""`gpugauge diff`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpugauge.cli.options import Force, FrameOn, Json, Process, Top
from gpugauge.cli.printing import drop_output
from gpugauge.model.errors import InputError
from gpugauge.reports.text import tell

if TYPE_CHECKING:
    from gpugauge.analysis.diff.results import Diff

FAILED_GATE = 1
_CHANGES_AT_ONCE = 4096


def command(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline: a capture or a trace.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="What to compare with it.")],
    fail_above: Annotated[
        str | None,
        typer.Option("--fail-above", metavar="PERCENT", help="Exit with 1 if anything is this much slower."),
    ] = None,
    allow_vanished: Annotated[
        bool, typer.Option("--allow-vanished", help="Do not fail for measurements that NEW lacks.")
    ] = False,
    process: Process = None,
    frame_on: FrameOn = None,
    top: Top = 10,
    as_json: Json = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, as for a pull request.")
    ] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Also write a page. Its name ends in .html.")
    ] = None,
    force: Force = False,
) -> None:
    """Say what got slower or faster, appeared or vanished."""
    from gpugauge.api.diff import diff
    from gpugauge.api.outputs import check_page_name, file_target, write_diff_report

    if as_json and markdown:
        raise InputError("--json and --markdown both print to stdout. Choose one.")
    if page := output and file_target(output, [old, new], force):
        check_page_name(page.path)
    found = diff(
        old, new, fail_above=fail_above, allow_vanished=allow_vanished, process=process, frame_on=frame_on
    )
    status = FAILED_GATE if found.gate and not found.gate.passed else 0
    if page:
        tell(f"Saved {write_diff_report(found, page)}.")
    try:
        _print(found, top, as_json, markdown)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has left, as `head` does, which must not open the gate.
        drop_output()
    raise typer.Exit(status)


def _print_json(found: "Diff") -> None:
    """A few thousand changes at a time, since there can be a million."""
    from msgspec.structs import replace

    from gpugauge.reports.text import to_json

    out, empty = sys.stdout.buffer, b'\n  "changes": ['
    head, _, tail = to_json(replace(found, changes=[]), indent=2).partition(empty)
    sys.stdout.flush()
    out.write(head + empty)
    for first in range(0, len(found.changes), _CHANGES_AT_ONCE):
        rows = to_json(list(found.changes[first : first + _CHANGES_AT_ONCE]), indent=2)[1:-2]
        out.write(b"," * bool(first) + rows.replace(b"\n", b"\n  "))
    out.write(b"\n  " + tail + b"\n")


def _print(found: "Diff", top: int, as_json: bool, markdown: bool) -> None:
    from gpugauge.reports.views.diff import diff_document

    if as_json:
        _print_json(found)
    elif markdown:
        from gpugauge.reports.markdown import markdown as as_markdown

        print(as_markdown(diff_document(found), top))
    else:
        from gpugauge.reports.terminal import show

        show(diff_document(found), most_rows=top)
