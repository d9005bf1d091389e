"""Trees of scopes and of stack frames, in which each distinct chain is one numbered node."""

import functools
import json
import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import labels_by
from gpugauge.columns.codes import map_distinct

Name = TypeVar("Name", bound=Hashable)
# The node above all others. It stands for no scope, or for an unknown stack.
ROOT = 0
# A path without stored levels is cut at every slash that leaves no level empty.
_BETWEEN_LEVELS = re.compile(r"(?<=[^/])/(?=.)", re.DOTALL)


class Tree(Generic[Name]):
    """Nodes are numbered as they are added, so a parent's number is below its children's.

    `names` and `parents` are indexed by node. ROOT is its own parent.
    """

    def __init__(self, root_name: Name) -> None:
        self.names: list[Name] = [root_name]
        self.parents: list[int] = [ROOT]
        self.depths: list[int] = [0]
        self._nodes: dict[tuple[int, Name], int] = {}

    def __len__(self) -> int:
        return len(self.names)

    def child(self, parent: int, name: Name) -> int:
        """The node of this name directly under `parent`, which is added if it is new."""
        node = self._nodes.setdefault((parent, name), len(self.names))
        if node == len(self.names):
            self.names.append(name)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
        return node

    def add(self, chain: Iterable[Name]) -> int:
        """The node at the end of a chain of names, which is given outermost first."""
        node = ROOT
        for name in chain:
            node = self.child(node, name)
        return node

    def add_all(self, chains: Iterable[Iterable[Name]]) -> list[int]:
        """`add` for each chain, without a call for each name."""
        nodes, ends = self._nodes, []
        for chain in chains:
            node = ROOT
            for name in chain:
                node = nodes.setdefault((node, name), len(nodes) + 1)
            ends.append(node)
        for parent, name in reversed(list(islice(reversed(nodes), len(nodes) + 1 - len(self)))):
            self.names.append(name)
            self.parents.append(parent)
            self.depths.append(self.depths[parent] + 1)
        return ends

    def children(self, parents: Ints, codes: Ints, names: Sequence[Name]) -> Ints:
        """`child(parents[i], names[codes[i]])` for each i, with one call for each distinct pair."""
        pairs, pair = np.unique(parents * len(names) + codes, return_inverse=True)
        nodes = [self.child(key // len(names), names[key % len(names)]) for key in pairs.tolist()]
        return np.array(nodes, np.int64)[pair]

    def lineage(self, node: int) -> list[int]:
        """The nodes from the outermost down to `node` itself, without ROOT."""
        nodes = []
        while node != ROOT:
            nodes.append(node)
            node = self.parents[node]
        return nodes[::-1]

    def chain(self, node: int) -> tuple[Name, ...]:
        """The reverse of `add`. Unlike its number, it identifies a node in other trees too."""
        return tuple(map(self.names.__getitem__, self.lineage(node)))

    def nearest(self, wanted: Bools) -> Ints:
        """For each node, the innermost node of its lineage that is `wanted`, or ROOT."""
        found = np.where(wanted, np.arange(len(self)), self.parents)
        while ((further := found[found]) != found).any():
            found = further
        return found

    def inclusive(self, own: NDArray[Any]) -> NDArray[Any]:
        """For each node, the sum of its own value and those of all the nodes under it."""
        totals = own.tolist() + [0] * (len(self) - len(own))
        for node in range(len(self) - 1, ROOT, -1):
            totals[self.parents[node]] += totals[node]
        return np.array(totals, own.dtype)


class ScopeTree(Tree[str]):
    """Scopes by their names. A path such as "step/forward" is only the text that stands for a node.

    A name may hold a slash, so a capture stores `scope_levels` beside each path that would be misread.
    """

    def __init__(self) -> None:
        super().__init__("")

    def path(self, node: int) -> str:
        return self.names[node] if self.parents[node] == ROOT else "/".join(self.chain(node))

    def node(self, path: str | None, scope_levels: str | None = None) -> int:
        """The node of one stored path. A null path gives ROOT."""
        return self.add(levels_of(path, scope_levels))

    def nodes(self, rows: pa.Table, path_column: str) -> NDArray[np.int32]:
        """The node of each stored row, from `path_column` and `scope_levels`."""
        return map_distinct(
            lambda *stored: self.add_all(map(levels_of, *stored)), rows[path_column], rows["scope_levels"]
        )

    def columns(self, nodes: NDArray[Any], path_column: str) -> dict[str, pa.Array]:
        """The reverse of `nodes`: the two columns to store."""
        chain = functools.cache(self.chain)
        return {
            path_column: labels_by(nodes, lambda node: "/".join(chain(node)) or None),
            "scope_levels": labels_by(nodes, lambda node: stored_levels(chain(node))),
        }


def stored_levels(names: Sequence[str]) -> str | None:
    """What `scope_levels` holds for a scope with these names: null unless its path would be misread."""
    if all(name and "/" not in name for name in names):
        return None
    return json.dumps(list(names), ensure_ascii=False)


def levels_of(path: str | None, scope_levels: str | None = None) -> Sequence[str]:
    """The names in a stored path, outermost first. Levels that do not spell the path are ignored."""
    if not path:
        return ()
    if "/" not in path:
        return (path,)
    if scope_levels is not None:
        try:
            if "/".join(names := json.loads(scope_levels)) == path and isinstance(names, list):
                return names
        except (ValueError, TypeError, RecursionError):
            pass
    return _BETWEEN_LEVELS.split(path)
