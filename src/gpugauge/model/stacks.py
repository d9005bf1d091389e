"""Call stacks as a tree, and that tree as rows of the `stacks` table."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, labels_from, python_values
from gpugauge.model.locations import Location
from gpugauge.model.trees import ROOT, Tree


class Frame(NamedTuple):
    """One frame of a stack. Its fields are columns of `stacks`."""

    file: str | None = None
    line: int | None = None
    function: str | None = None
    user: bool | None = None
    module: str | None = None
    checksum: str | None = None

    @property
    def location(self) -> Location | None:
        return None if self.file is None else Location(self.file, self.line, self.function)


class StackTree(Tree[Frame]):
    """Each node is a frame, and stands for the stack that ends in it. ROOT is the unknown stack.

    A writer calls `add` or `child`, stores nodes with `stack_column`, and writes `new_rows` first.
    A reader calls `read` with each source's rows, so that equal stacks of several sources become one node.
    """

    def __init__(self) -> None:
        super().__init__(Frame())
        self._stored = ROOT + 1

    def new_rows(self) -> pa.Table:
        """Rows of `stacks` for the nodes that were added since the last call."""
        first, self._stored = self._stored, len(self)
        frames, each = self.names[first:], np.arange(len(self) - first)
        line = np.array([-1 if frame.line is None else frame.line for frame in frames], np.int32)
        user = np.array([-1 if frame.user is None else frame.user for frame in frames], np.int8)
        texts = ("file", "function", "module", "checksum")
        return pa.table(
            {
                "id": stack_column(each + first),
                "parent": stack_column(np.array(self.parents[first:], np.int64)),
                "line": column(line, line < 0),
                "user": column(user > 0, user < 0),
                **{name: labels_from(each, [getattr(frame, name) for frame in frames]) for name in texts},
            }
        )

    def read(self, stacks: pa.Table) -> "StackIds":
        """Add all the `stacks` rows of one source. A frame whose parent is missing counts as outermost."""
        ids = integers(stacks["id"])
        parents = stacks["parent"].to_pylist()
        frames = list(map(Frame, *(python_values(stacks[name]) for name in Frame._fields)))
        order = np.argsort(ids, kind="stable")
        order = order[ids[order] >= 0]
        node_of: dict[int, int] = {}
        for row, stored in zip(order.tolist(), ids[order].tolist(), strict=True):
            node_of[stored] = self.child(node_of.get(parents[row], ROOT), frames[row])
        return StackIds(np.array(list(node_of), np.int64), np.array(list(node_of.values()), np.int64))

    def user_nodes(self) -> Ints:
        """For each node, that of its innermost frame in the user's own code, or ROOT if it has none."""
        return self.nearest(np.array([bool(frame.user) for frame in self.names]))

    def user_location(self, node: int) -> Location | None:
        """Where the innermost frame of this stack lies that is the user's own code."""
        while node != ROOT and not self.names[node].user:
            node = self.parents[node]
        return self.names[node].location


class StackIds(NamedTuple):
    """Which node of a `StackTree` each of one source's stored ids stands for."""

    ids: Ints  # ascending
    node: Ints

    def nodes(self, stack: pa.Array | pa.ChunkedArray) -> Ints:
        """The node for each value of a `stack` column: ROOT for null, or for an id that is not stored."""
        wanted = integers(stack)
        if not len(self.ids):
            return np.full(len(wanted), ROOT)
        first, last = self.ids[[0, -1]]
        dense = last - first + 1 == len(self.ids)
        at = (wanted - first if dense else np.searchsorted(self.ids, wanted)).clip(0, len(self.ids) - 1)
        return np.where(self.ids[at] == wanted, self.node[at], ROOT)


def stack_column(nodes: Ints) -> pa.Array:
    """A `stack` column, which is null for ROOT."""
    return column(nodes.astype(np.int32), nodes <= ROOT)
