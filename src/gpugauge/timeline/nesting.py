"""Paths such as "step/forward" for named ranges that a trace gives as a flat list."""

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import rows_by_key
from gpugauge.timeline.assign import previous_that_ends_later

# Ranges that lie deeper keep only these outer levels and their own name, so paths cannot grow without end.
DEEPEST = 64


def enclosing(start: Ints, end: Ints, thread: Ints) -> Ints:
    """For each range, the index of the innermost other range of its thread that holds it, or -1."""
    parent = np.full(len(start), -1)
    for own in rows_by_key(thread).values():
        parent[own] = np.append(own, -1)[_enclosing(start[own], end[own])]
    return parent


def _enclosing(start: Ints, end: Ints) -> Ints:
    order = np.lexsort((-end, start))
    # Ranks in place of ends: of two ranges that end together, the earlier one holds the later.
    ranks = np.empty(len(order) + 1, np.int64)
    ranks[np.lexsort((-np.arange(len(order)), end[order]))] = np.arange(len(order))
    ranks[-1] = len(order)
    parent = np.empty(len(order), np.int64)
    parent[order] = np.append(order, -1)[previous_that_ends_later(ranks)]
    return parent


def paths(parent: Ints, name: Ints, names: list[str]) -> tuple[Ints, list[str]]:
    """Each range's path, as an index into the list of distinct paths that comes with it."""
    code = np.full(len(parent) + 1, -1)  # the last is the parent of the outermost
    found: dict[str, int] = {}
    waiting = np.arange(len(parent))
    for _ in range(DEEPEST):
        ready = (parent[waiting] < 0) | (code[parent[waiting]] >= 0)
        level, waiting = waiting[ready], waiting[~ready]
        code[level] = _extended(code[parent[level]], name[level], names, found)
        if not len(waiting):
            return code[:-1], list(found)
    above = parent.copy()
    while len(deep := waiting[code[above[waiting]] < 0]):
        above[deep] = above[above[deep]]
    code[waiting] = _extended(code[above[waiting]], name[waiting], names, found)
    return code[:-1], list(found)


def _extended(outer: Ints, name: Ints, names: list[str], found: dict[str, int]) -> Ints:
    pairs, pair = np.unique((outer + 1) * len(names) + name, return_inverse=True)
    prefixes = ["", *(f"{path}/" for path in found)]
    texts = (prefixes[key // len(names)] + names[key % len(names)] for key in pairs.tolist())
    return np.array([found.setdefault(text, len(found)) for text in texts], np.int64)[pair]
