"""`gg.diff`, and the result that users hold."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import msgspec

from gpugauge.analysis.diff import results
from gpugauge.analysis.diff.build import Side, diff_sides, read_side
from gpugauge.analysis.diff.gate import parse_limit
from gpugauge.api.capture import Capture, open
from gpugauge.api.measurement import Measurement
from gpugauge.capture.measurements import Stored
from gpugauge.importing.opening import PathLike
from gpugauge.query.selection import EVERYTHING, Selection, select

Run = PathLike | Capture | Measurement | Sequence[Measurement]


class Diff(results.Diff, frozen=True, kw_only=True):
    """What changed. `gate` is None unless `fail_above` was given."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        listed = msgspec.structs.replace(self, changes=list(self.changes))
        return msgspec.json.decode(msgspec.json.encode(listed, enc_hook=str), type=dict[str, Any])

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
    frame_on: str | None = None,
) -> Diff:
    """Compare two runs: captures or traces, by path or opened, or measurements in hand.

    fail_above: a percentage, for `.gate`. allow_vanished: a measurement that only `old` has does not fail it.
    process: an id or a name; only its work counts.
    frame_on: a pattern for the kernel or scope that ends a step.
    """
    limit = None if fail_above is None else parse_limit(fail_above)
    selection = select(process=process, frame_on=frame_on)
    with opened_side(old, "old", selection) as before, opened_side(new, "new", selection) as after:
        found = diff_sides(before, after, limit, allow_vanished, selection)
    return Diff(**msgspec.structs.asdict(found))


@contextmanager
def opened_side(run: Run, name: str, selection: Selection = EVERYTHING) -> Iterator[Side]:
    """`name` is for measurements in hand, which have no path."""
    held = [run] if isinstance(run, Measurement) else run
    if isinstance(run, Capture):
        yield read_side(run.reader, selection)
    elif isinstance(held, list | tuple) and all(isinstance(each, Measurement) for each in held):
        yield side_of(held, name)
    else:
        with open(cast(PathLike, run)) as capture:
            yield read_side(capture.reader, selection)


def side_of(measurements: Sequence[Measurement], name: str) -> Side:
    return Side(name, [Stored(each.source, number, each.figures) for number, each in enumerate(measurements)])
