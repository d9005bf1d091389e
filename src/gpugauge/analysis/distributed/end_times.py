"""Pairs two ranks' collectives by when they end, although the ranks' clocks may disagree."""

import math

import numpy as np

from gpugauge.columns.arrays import Floats, Ints, Rows

# A collective ends on all ranks within this, and well within the time to the next one.
_SAME_END_NS = 1_000_000
# An all-to-all ends at different times on different ranks, so real jobs can leave many without a partner.
_LEAST_MATCHED = 0.25
_LARGEST_CHANCE = 0.001
# Offsets are tried between a few of one rank's rows and the other's rows within this many places.
_ANCHORS, _PLACES = 6, 48


def match_ends(rows: Rows, reference: Rows) -> tuple[Ints, Ints]:
    """The indices of the pairs in each, which are sorted by end. Empty if chance could explain them."""
    end, theirs = rows["end"], reference["end"]
    spacing_ns = max(1, int(np.median(np.diff(theirs)))) if len(theirs) > 1 else 1000 * _SAME_END_NS
    tolerance_ns = max(1, min(_SAME_END_NS, spacing_ns // 10))
    offset_ns = _clock_offset(end, theirs, tolerance_ns)
    nearest = _nearest(theirs, end + offset_ns)
    error_ns = np.abs(theirs[nearest] - end - offset_ns)
    own = np.flatnonzero((error_ns <= tolerance_ns) & (reference["name"][nearest] == rows["name"]))
    own = own[np.unique(nearest[own], return_index=True)[1]]
    if len(own) < _LEAST_MATCHED * min(len(end), len(theirs)):
        return own[:0], own[:0]
    # An offset that was searched for matches one pair by construction, and is the best of many.
    free, tried = (1, min(len(end), _ANCHORS) * min(len(theirs), 2 * _PLACES)) if offset_ns else (0, 1)
    closeness = (2 * int(error_ns[own].max()) + 1) / spacing_ns
    if _log_chance(len(own) - free, len(end) - free, closeness) > math.log(_LARGEST_CHANCE / tried):
        return own[:0], own[:0]
    return own, nearest[own]


def _log_chance(hits: int, tries: int, each: float) -> float:
    """The log of an upper bound on the chance of `hits` in `tries`, each of which hits with chance `each`."""
    ways = math.lgamma(tries + 1) - math.lgamma(hits + 1) - math.lgamma(tries - hits + 1)
    return ways + hits * math.log(each)


def _clock_offset(end: Ints, theirs: Ints, tolerance_ns: int) -> int:
    """The shift under which most ends coincide, tried among those that pair rows of about the same place."""
    # Both ends of the list are in the sample, since only they tell a steady loop from itself a step later.
    sample = np.unique(np.concatenate((end[:16], end[:: -(-len(end) // 96)], end[-16:])))

    def fit(offsets: Ints) -> Floats:
        shifted = sample + offsets[:, None]
        error = np.abs(theirs[_nearest(theirs, shifted)] - shifted) / tolerance_ns
        scores: Floats = np.where(error <= 1, 1 - error / 2, 0).mean(axis=1)
        return scores

    offsets = np.array([0, theirs[0] - end[0], theirs[-1] - end[-1]])
    as_stated, *lined_up = fit(offsets)
    if max(as_stated, *lined_up) < 0.9:
        anchors = np.linspace(0, len(end) - 1, _ANCHORS).astype(np.int64)
        partners = (anchors * len(theirs) // len(end))[:, None] + np.arange(-_PLACES, _PLACES)
        more = theirs[np.clip(partners, 0, len(theirs) - 1)] - end[anchors, None]
        offsets = np.unique(np.append(offsets, more))
    scores = fit(offsets)
    best = int(offsets[np.lexsort((np.abs(offsets), -scores))[0]])
    # Clocks that agree need no offset, and that they do is evidence in itself.
    return 0 if abs(best) <= tolerance_ns and as_stated >= scores.max() / 2 else best


def _nearest(ordered: Ints, values: Ints) -> Ints:
    after = np.searchsorted(ordered[:-1], values)
    before = np.maximum(after - 1, 0)
    return np.where(values - ordered[before] <= ordered[after] - values, before, after)
