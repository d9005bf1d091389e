"""The mean of each counter over a graphics program's frames, labels and passes, with its interval."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.analysis.frames.results import FrameCounter
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.arrow import column, integers, reals
from gpugauge.columns.codes import Numbering, Totals, in_order, map_rows
from gpugauge.query.groups import Group, Member
from gpugauge.query.scan import TIMES, bundles, intervals
from gpugauge.query.selection import Selection
from gpugauge.stats.estimates import BATCHES, window

# Whether it is of a frame, and its device, scope, render pass and counter.
Key = tuple[bool, int, str | None, str | None, str]


def frame_counters(group: Group, selection: Selection) -> list[FrameCounter]:
    """Each counter's mean, of whole frames first. Work outside frames counts only if there are none."""
    wanted = (each for each in group if each.parts["frame_counters"] and selection.wants_source(each.source))
    found = [counter for member in wanted for counter in _of_source(member, selection)]
    return sorted(found, key=lambda one: (one.scope or one.render_pass or "", one.counter))


def _of_source(member: Member, selection: Selection) -> Iterator[FrameCounter]:
    """Neighbouring frames are alike, so the interval comes from the means of a few long runs of them."""
    keys: Numbering[Key] = Numbering()
    counted = Totals()
    for codes, _ in _rows(member, selection, keys):
        counted.add(np.bincount(codes))
    counts = counted.array(len(keys))
    batches, seen = np.minimum(counts, BATCHES), np.zeros(len(keys), np.int64)
    sums, sizes = np.zeros((2, len(keys), BATCHES))
    for codes, values in _rows(member, selection, keys):
        codes, values = codes[order := in_order(codes)], values[order]
        here = np.bincount(codes, minlength=len(keys))
        nth = np.arange(len(codes)) + (seen - np.cumsum(here) + here)[codes]
        cells = codes, nth * batches[codes] // counts[codes]
        np.add.at(sums, cells, values)
        np.add.at(sizes, cells, 1)
        seen += here
    described = read_columns(member.parts["counters"], "counters", ["name", "unit"]).to_pylist()
    units, has_frames = {row["name"]: row["unit"] for row in described}, any(key[0] for key in keys.keys)
    for code, (of_frame, device, scope, render_pass, counter) in enumerate(keys.keys):
        if of_frame == has_frames:
            mean, used = float(sums[code].sum() / counts[code]), slice(batches[code])
            half = float(window((sums[code, used] / sizes[code, used])[:, None]).half_width[0])
            yield FrameCounter(
                pid=member.source.pid,
                device=member.device_label(device),
                scope=scope,
                render_pass=render_pass,
                counter=counter,
                unit=units.get(counter),
                per="frame" if of_frame else "submission",
                count=int(counts[code]),
                value=mean,
                low=mean - half if np.isfinite(half) else None,
                high=mean + half if np.isfinite(half) else None,
            )


def _rows(member: Member, selection: Selection, keys: Numbering[Key]) -> Iterator[tuple[Ints, Floats]]:
    """The key and the value of each row in the user's window, in the order of time."""

    def key(
        of_frame: int, device: int | None, scope: str | None, name: str | None, counter: str | None
    ) -> int:
        return keys.number((bool(of_frame), device or 0, scope, name, counter or ""))

    for bundle in bundles([member], "frame_counters"):
        table = bundle.read(
            *TIMES, "value", "frame", *(place := ("device", "scope", "render_pass", "counter"))
        )
        values, times = reals(table["value"]), intervals(member, table)
        kept = np.isfinite(values) & (times["start"] >= selection.from_ns) & (times["end"] <= selection.to_ns)
        table = table.filter(column(kept))
        of_frame = pa.chunked_array([column(np.minimum(integers(table["frame"]) + 1, 1))])
        yield map_rows(key, of_frame, *table.select(place).columns).astype(np.int64), values[kept]
