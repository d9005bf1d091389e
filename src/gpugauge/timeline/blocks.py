"""Merging slices that are too many to draw into blocks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints


class Blocks(NamedTuple):
    """Slices, or runs of them, on lanes. Sorted by lane and start; on one lane none overlap."""

    lane: Ints
    start: Ints
    end: Ints
    slices: Ints  # how many it stands for
    busy: Ints  # their lengths together
    longest: Ints  # the length of the longest one


def merge_short(blocks: Blocks, cell_ns: int) -> tuple[Blocks, Ints]:
    """Join the neighbours that start in one cell of time. A slice as long as a cell stays as it is.

    Also gives, for each new block, the index of the old one that held its longest slice. Merging again
    with a multiple of the cell gives what merging with that multiple would have given at once.
    """
    lane, start, end, slices, busy, longest = blocks
    if not len(lane):
        return blocks, lane
    cell, alone = start // cell_ns, longest >= cell_ns
    begins = np.r_[True, (lane[1:] != lane[:-1]) | (cell[1:] != cell[:-1]) | alone[1:] | alone[:-1]]
    first = np.flatnonzero(begins)
    merged = Blocks(
        lane[first],
        start[first],
        np.maximum.reduceat(end, first),
        np.add.reduceat(slices, first),
        np.add.reduceat(busy, first),
        np.maximum.reduceat(longest, first),
    )
    holders = np.flatnonzero(longest == merged.longest[np.cumsum(begins) - 1])
    return merged, holders[np.searchsorted(holders, first)]


class Pile:
    """Collects slices, each with a row of integer tags. Once they are too many, it merges the short ones.

    A block keeps the tags of its longest slice. `cell_ns` is None for as long as nothing is merged.
    """

    def __init__(self, most_slices: int, most_blocks: int) -> None:
        self.cell_ns: int | None = None
        self._most_slices, self._most_blocks = most_slices, most_blocks
        self._pieces: list[tuple[Blocks, Ints]] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, lane: Ints, start: Ints, end: Ints, tags_of: Callable[[Ints], Ints]) -> None:
        """Slices are sorted by start. `tags_of` is asked only about the rows that are kept."""
        rows = np.argsort(lane, kind="stable")
        start, end = start[rows], end[rows]
        blocks = Blocks(lane[rows], start, end, np.ones_like(start), end - start, end - start)
        if self.cell_ns is not None:
            blocks, longest = merge_short(blocks, self.cell_ns)
            rows = rows[longest]
        self._pieces.append((blocks, tags_of(rows)))
        self._count += len(rows)
        if len(self) > (self._most_slices if self.cell_ns is None else 2 * self._most_blocks):
            self.shrink_to(self._most_blocks)

    def contents(self) -> tuple[Blocks, Ints]:
        if len(self._pieces) > 1:
            joined = Blocks(*map(np.concatenate, zip(*(blocks for blocks, _ in self._pieces), strict=True)))
            order = np.lexsort((joined.start, joined.lane))
            tags = np.concatenate([tags for _, tags in self._pieces])
            self._pieces = [(Blocks(*(column[order] for column in joined)), tags[order])]
        return self._pieces[0]

    def shrink_to(self, most: int) -> bool:
        """Merge until `most` blocks are left, or one for each lane. False if none could be merged."""
        blocks, tags = self.contents()
        before, span_ns = len(tags), int(blocks.end.max() - blocks.start.min())
        # Powers of two, so that each cell is a multiple of those before it.
        cell_ns = self.cell_ns or 1 << (span_ns // (8 * before)).bit_length()
        while len(tags) > most and cell_ns <= span_ns:
            cell_ns *= 2
            blocks, longest = merge_short(blocks, cell_ns)
            tags = tags[longest]
        if len(tags) < before:
            self.cell_ns, self._pieces, self._count = cell_ns, [(blocks, tags)], len(tags)
        return len(tags) < before


def peaks(values: NDArray[Any], most: int) -> Ints:
    """The index of the largest value in each of at most `most` equal runs, so that no spike is lost."""
    run = max(1, -(-len(values) // most))
    padded = np.pad(values, (0, -len(values) % run), mode="edge") if len(values) else values
    found: Ints = padded.reshape(-1, run).argmax(axis=1) + np.arange(0, len(padded), run)
    return found


def evenly(count: int, most: int) -> Ints:
    """At most `most` indices below `count`, equally far apart, which keeps a distribution's shape."""
    return np.arange(0, count, max(1, -(-count // most)))
