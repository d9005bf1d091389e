"""Nests the named ranges that a trace gives as a flat list."""

from collections.abc import Sequence

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import rows_by_key
from gpugauge.model.trees import ROOT, Name, Tree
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


def nest(parent: Ints, code: Ints, names: Sequence[Name], tree: Tree[Name], deepest: int = DEEPEST) -> Ints:
    """Each range's node in `tree`. Range i is named `names[code[i]]` and lies in range `parent[i]`, or -1."""
    node = np.full(len(parent) + 1, -1)
    node[-1] = ROOT
    waiting = np.arange(len(parent))
    for _ in range(deepest):
        ready = node[parent[waiting]] >= 0
        level, waiting = waiting[ready], waiting[~ready]
        node[level] = tree.children(node[parent[level]], code[level], names)
        if not len(waiting):
            return node[:-1]
    above = parent.copy()
    while len(deep := waiting[node[above[waiting]] < 0]):
        above[deep] = above[above[deep]]
    node[waiting] = tree.children(node[above[waiting]], code[waiting], names)
    return node[:-1]
