"""Compares two traces by kernel, scope and frame, fairly when one is longer than the other."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal

import numpy as np
from msgspec.structs import replace

from gpugauge.analysis.diff.profile import Cost, Profile
from gpugauge.analysis.diff.ratios import change_of, scaled, summed
from gpugauge.analysis.diff.results import Change, Difference, Kind, Length
from gpugauge.model.measurement import Estimate
from gpugauge.model.names import distinct_short_names
from gpugauge.model.tables import STEPS

# With this many calls, a count says as much of a trace's length as a larger one.
_TELLING_CALLS = 100


def length_of(old: Profile, new: Profile) -> Length | None:
    """By frames where both have them, and else by how often the typical scope or kernel ran."""
    if old.frames and new.frames:
        return Length(ratio=new.frames / old.frames, slack=1.0, by="frames")
    return _by_calls(old.scopes, new.scopes, "scopes") or _by_calls(old.kernels, new.kernels, "kernels")


def _by_calls(
    old: Mapping[str, Cost], new: Mapping[str, Cost], by: Literal["scopes", "kernels"]
) -> Length | None:
    shared = [(cost, new[name]) for name, cost in old.items() if name in new]
    calls = np.array([(one.time.count, other.time.count) for one, other in shared if _recurs(one, other)])
    if not len(calls):
        return None
    # The lower median takes extra calls for a change, where the upper would take them for length.
    weights = np.minimum(calls.min(axis=1), _TELLING_CALLS)
    ratio = np.quantile(calls[:, 1] / calls[:, 0], 0.5, weights=weights, method="inverted_cdf")
    # What runs least often runs about once in each turn of the program's loop, and either trace may have
    # been cut in the middle of a turn.
    turns = np.quantile(calls, 0.1, axis=0, method="lower")
    return Length(ratio=float(ratio), slack=float((1 + 1 / turns).prod()), by=by)


def _recurs(*costs: Cost | None) -> bool:
    """A scope around the whole run reaches through it, but is entered once however long that is."""
    return any(cost.recurs and cost.time.count > 1 for cost in costs if cost)


def trace_changes(
    old: Profile, new: Profile, length: Length | None, differences: list[Difference]
) -> list[Change]:
    labels = distinct_short_names(new.kernels | old.kernels)
    kernels = [
        _change("kernel", name, label, old.kernels.get(name), new.kernels.get(name), length)
        for name, label in labels.items()
    ]
    scopes = [
        _change("scope", path, path, old.scopes.get(path), new.scopes.get(path), length)
        for path in new.scopes | old.scopes
    ]
    whole = [_whole(old, new, length, differences)] if kernels else []
    return [*whole, *_frames(old, new), *scopes, *kernels]


def _expected_calls(old: Cost, new: Cost | None, length: Length | None) -> float:
    """How often the new trace would hold it, had the program not changed."""
    before, recurs = old.time.count, _recurs(old, new)
    grown = before * length.ratio if length else before
    if new is None:
        return grown if recurs else before
    # Start-up work runs as often in a short trace as in a long one.
    fewest, most = (grown, grown) if recurs else sorted((before, grown))
    slack, calls = length.slack if length else 1.0, new.time.count
    explained = math.floor(fewest / slack + 1e-9) <= calls <= math.ceil(most * slack - 1e-9)
    return calls if explained else min(max(calls, fewest), most)


def _change(
    kind: Kind, name: str, label: str, old: Cost | None, new: Cost | None, length: Length | None
) -> Change:
    before = scaled(old.time, _expected_calls(old, new, length)) if old else None
    after = scaled(new.time, new.time.count) if new else None
    times = (cost.time if cost else None for cost in (old, new))
    return _each(change_of(kind, name, label, before, after), *times)


def _each(total: Change, old: Estimate | None, new: Estimate | None) -> Change:
    """A change that was judged on totals, with the times of one call."""
    return replace(total, old=old, new=new, old_calls=old and old.count, new_calls=new and new.count)


def _whole(old: Profile, new: Profile, length: Length | None, differences: list[Difference]) -> Change:
    """The sum over all kernels, which also shows one that a slower one of another name has replaced."""
    expected = [
        scaled(cost.time, _expected_calls(cost, new.kernels.get(name), length))
        for name, cost in old.kernels.items()
    ]
    before, after = _total(expected), _total([scaled(c.time, c.time.count) for c in new.kernels.values()])
    return replace(change_of("work", "all work", "all work", before, after), differences=differences)


def _total(terms: list[Estimate]) -> Estimate | None:
    """One lone call would leave the sum without an interval, so it counts as exact beside repeated ones."""
    if not (repeated := [term for term in terms if term.count > 1]):
        return summed(terms) if terms else None
    lone_ns = sum(term.value for term in terms if term.count == 1)
    return summed([*repeated, Estimate(lone_ns, lone_ns, lone_ns, repeated[0].count, True)])


def _frames(old: Profile, new: Profile) -> Iterator[Change]:
    olds, news = old.frame_times, new.frame_times
    # Two builds of one program often differ in name.
    if len(olds) == len(news) == 1:
        olds = dict(zip(news, olds.values(), strict=True))
    for name in news | olds:
        before, after = olds.get(name), news.get(name)
        count = after.count if after else olds[name].count
        label = "step time" if name == STEPS else f"frame time of {name}"
        totals = (time and scaled(time, count) for time in (before, after))
        yield _each(change_of("frames", name, label, *totals), before, after)
