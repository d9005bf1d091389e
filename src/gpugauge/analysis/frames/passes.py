"""Finds the render pass, label or command buffer that grew in a frame that the GPU held up."""

from collections import Counter, defaultdict
from statistics import median

import numpy as np

from gpugauge.analysis.frames.stutters import CAUSES, Stutters, causes
from gpugauge.analysis.results import Growth
from gpugauge.columns.arrow import column, integers
from gpugauge.columns.codes import map_rows
from gpugauge.query.catalogue import TIMES, Catalogue
from gpugauge.query.groups import Group
from gpugauge.query.sweep import bundles, read_columns

# From the outermost to the most telling.
_KINDS = ("commands", "pass", "range")
_MOST_STUTTERS = 20
_FRAMES_AROUND = 8
# What holds something that grew has grown as much, give or take this. The innermost is named.
_ALIKE = 0.8
# Less of the GPU's extra time than this explains nothing.
_LEAST_SHARE = 0.25

Times = defaultdict[int, Counter[tuple[str, str]]]  # by frame, and then by kind and name


def find_growth(stutters: Stutters, group: Group, catalogue: Catalogue) -> dict[int, Growth]:
    """For the worst stutters, by their place in `stutters.rows`. It reads only the work around them."""
    frames, slow = stutters.stream.rows, stutters.rows
    if "done" not in frames or not any(member.source.kind == "recording" for member in group):
        return {}
    order = np.argsort(-stutters.excess_ns, kind="stable")
    worst = order[causes(stutters)[order] == CAUSES.index("gpu")][:_MOST_STUTTERS].tolist()
    places = [int(np.flatnonzero(frames["id"] == slow["id"][at])[0]) for at in worst]
    around = [slice(max(place - _FRAMES_AROUND, 0), place + _FRAMES_AROUND + 1) for place in places]
    spans = [(int(frames["start"][near].min()), int(frames["done"][near].max())) for near in around]
    wanted = [number for near in around for number in frames["id"][near].tolist()]
    times = _read(group, catalogue, stutters.stream.process, wanted, spans)
    found = {}
    for at, near in zip(worst, around, strict=True):
        own, extra_ns = int(slow["id"][at]), slow["gpu"][at] - slow["typical_gpu"][at]
        others = [times[number] for number in frames["id"][near].tolist() if number != own]
        usual = {key: int(median(other[key] for other in others)) for key in times[own]}
        grown = {key: time_ns - usual[key] for key, time_ns in times[own].items()}
        if (most_ns := max(grown.values(), default=0)) >= max(1, _LEAST_SHARE * extra_ns):
            alike = [key for key in grown if grown[key] >= _ALIKE * most_ns]
            key = min(alike, key=lambda key: (-_KINDS.index(key[0]), times[own][key], -len(key[1])))
            found[at] = Growth(kind=key[0], name=key[1], time_ns=times[own][key], typical_ns=usual[key])
    return found


def _read(
    group: Group, catalogue: Catalogue, process: int, frames: list[int], spans: list[tuple[int, int]]
) -> Times:
    times: Times = defaultdict(Counter)
    for bundle in bundles(group, "work"):
        if any(bundle.first_ns <= last and first <= bundle.last_ns for first, last in spans):
            work = read_columns(bundle.parts, "work", ["pid", "frame", "kind", "name", "scope", *TIMES])
            owners = map_rows(lambda pid: catalogue.process(bundle.member, pid), work["pid"])  # noqa: B023
            chosen = (owners == process) & np.isin(integers(work["frame"]), frames)
            chosen &= map_rows(_KINDS.__contains__, work["kind"]) == 1
            for row in work.filter(column(chosen)).drop_columns("pid").to_pylist():
                name = row["scope"] if row["kind"] == "range" else row["name"]
                if name and row["start_ns"] is not None and row["end_ns"] is not None:
                    times[row["frame"]][row["kind"], name] += row["end_ns"] - row["start_ns"]
    return times
