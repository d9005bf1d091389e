"""`gpugauge diff`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpugauge.cli import options
from gpugauge.model.errors import InputError
from gpugauge.reports.text import tell

if TYPE_CHECKING:
    from gpugauge.analysis.diff.results import Diff

FAILED_GATE = 1
_CHANGES_AT_ONCE = 4096


@click.command("diff")
@click.argument("old", type=options.PATH)
@click.argument("new", type=options.PATH)
@click.option("--fail-above", metavar="PERCENT", help="Exit with 1 if anything is this much slower.")
@click.option("--allow-vanished", is_flag=True, help="Do not fail for measurements that NEW lacks.")
@options.process
@options.frame_on
@options.top
@options.json
@click.option("--markdown", is_flag=True, help="Print Markdown, as for a pull request.")
@click.option("--output", "-o", type=options.PATH, help="Also write a page. Its name ends in .html.")
@options.force
def command(
    old: Path,
    new: Path,
    fail_above: str | None,
    allow_vanished: bool,
    process: str | None,
    frame_on: str | None,
    top: int,
    as_json: bool,
    markdown: bool,
    output: Path | None,
    force: bool,
) -> None:
    """Say what got slower or faster, appeared or vanished.

    OLD is the baseline, and NEW is compared with it. Each is a capture or a trace.
    """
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
    with suppress(BrokenPipeError):  # a reader that leaves, as `head` does, must not change the verdict
        _print(found, top, as_json, markdown)
        sys.stdout.flush()
    sys.exit(status)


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
