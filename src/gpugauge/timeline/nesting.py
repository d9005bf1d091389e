"""Nested ranges of time: which one holds a moment, such as a launch, and which holds another."""

from collections.abc import Sequence

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import paired_rows, rows_by_key
from gpugauge.model.trees import ROOT, Name, Tree
from gpugauge.timeline.intervals import merge


def innermost(at: Ints, start: Ints, end: Ints) -> Ints:
    """For each moment, the index of the latest-started range with start <= at < end, or -1."""
    order = np.lexsort((-end, start))
    # Index -1 means that no range is left to try. An endless range there stops the search.
    ends = np.append(end[order], np.iinfo(np.int64).max)
    outer = previous_that_ends_later(ends)
    found = np.searchsorted(start[order], at, side="right") - 1
    walking = np.flatnonzero((found >= 0) & (ends[found] <= at))
    while len(walking):
        found[walking] = outer[found[walking]]
        walking = walking[(found[walking] >= 0) & (ends[found[walking]] <= at[walking])]
    return np.append(order, -1)[found]


def previous_that_ends_later(ends: Ints) -> Ints:
    """For each but the last, the nearest earlier index with a later end, or -1. The last is endless."""
    previous = np.arange(len(ends) - 1) - 1
    walking = np.arange(len(previous))
    while len(walking := walking[(previous[walking] >= 0) & (ends[previous[walking]] <= ends[walking])]):
        previous[walking] = previous[previous[walking]]
    return previous


def innermost_by_key(at: Ints, key: Ints, start: Ints, end: Ints, range_key: Ints) -> Ints:
    """`innermost`, among only the ranges that share the moment's key, such as its thread."""
    found = np.full(len(at), -1)
    for rows, own in paired_rows(key, range_key):
        found[rows] = np.append(own, -1)[innermost(at[rows], start[own], end[own])]
    return found


def assign_scopes(
    at: Ints,
    thread: Ints,
    scope_start: Ints,
    scope_end: Ints,
    scope_thread: Ints,
    with_tasks: Ints | Sequence[int] = (),
) -> Ints:
    """For work launched at `at` by `thread` (-1 if unknown), the index of its scope, or -1.

    Work belongs to its own thread's open scope. Failing that it belongs to the only scope open in the
    process, which is how autograd's thread inherits one. The threads `with_tasks` inherit nothing, as a
    scope that is open on another thread may be another task's.
    """
    if not len(with_tasks) and (scope_thread == scope_thread[:1]).all():
        return innermost(at, scope_start, scope_end)
    scopes = scope_start, scope_end, scope_thread
    found = innermost_by_key(at, thread, *scopes)
    # Where a single thread has scopes open, the latest-started of all is that thread's innermost.
    orphans = np.flatnonzero((found < 0) & ~np.isin(thread, with_tasks))
    heirs = orphans[_threads_in_scopes(at[orphans], *scopes) == 1]
    found[heirs] = innermost(at[heirs], scope_start, scope_end)
    return found


def _threads_in_scopes(at: Ints, start: Ints, end: Ints, thread: Ints) -> Ints:
    """For each moment, how many threads have a scope open."""
    spans = [merge(start[own], end[own]) for own in rows_by_key(thread).values()]
    begun, ended = (np.sort(np.concatenate(edges)) for edges in zip(*spans, strict=True))
    return np.searchsorted(begun, at, side="right") - np.searchsorted(ended, at, side="right")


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
