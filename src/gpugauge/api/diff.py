"""`gg.diff`, and the result that users hold."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import msgspec

from gpugauge.analysis.diff import results
from gpugauge.analysis.diff.captures import Side, diff_sides, read_side
from gpugauge.analysis.diff.gate import parse_limit
from gpugauge.api.capture import Capture, open
from gpugauge.api.measurement import Measurement
from gpugauge.capture.measurements import Stored
from gpugauge.importing.opening import PathLike
from gpugauge.parallel.local import local_map

Run = PathLike | Capture | Measurement | Sequence[Measurement]


class Diff(results.Diff, frozen=True, kw_only=True):
    """What changed. `gate` is None unless `fail_above` was given."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return msgspec.json.decode(msgspec.json.encode(self, enc_hook=str), type=dict[str, Any])

    def markdown(self) -> str:
        from gpugauge.reports.markdown import markdown
        from gpugauge.reports.views.diff import diff_document

        return markdown(diff_document(self))

    def report(self, path: PathLike, *, force: bool = False) -> Path:
        """Write one self-contained HTML page."""
        from gpugauge.api.outputs import file_target, write_diff_report

        return write_diff_report(self, file_target(path, [Path(self.old), Path(self.new)], force))

    def __repr__(self) -> str:
        from gpugauge.reports.terminal import render
        from gpugauge.reports.views.diff import diff_document

        return render(diff_document(self))

    def _repr_html_(self) -> str:
        from gpugauge.reports.html.drawing import notebook_html
        from gpugauge.reports.views.diff import diff_document

        return notebook_html(diff_document(self))


def diff(
    old: Run,
    new: Run,
    *,
    fail_above: float | str | None = None,
    allow_vanished: bool = False,
    process: int | str | None = None,
) -> Diff:
    """Compare two runs: captures or traces, by path or opened, or measurements in hand.

    fail_above: a percentage, for `.gate`. allow_vanished: a measurement that only `old` has does not fail it.
    process: an id or a name; only its work counts.
    """
    limit = None if fail_above is None else parse_limit(fail_above)
    found = diff_sides(side_of(old, "old", process), side_of(new, "new", process), limit, allow_vanished)
    return Diff(**msgspec.structs.asdict(found))


def side_of(run: Run, name: str, process: int | str | None = None) -> Side:
    """`name` is for measurements in hand, which have no path."""
    if isinstance(run, Capture):
        return read_side(run.reader, process, local_map)
    held = [run] if isinstance(run, Measurement) else run
    if isinstance(held, list | tuple) and all(isinstance(each, Measurement) for each in held):
        return Side(name, [Stored(each.source, number, each.figures) for number, each in enumerate(held)])
    with open(cast(PathLike, run)) as capture:
        return side_of(capture, name, process)
