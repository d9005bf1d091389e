"""What the page's timeline and the exports call a row of any table."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from gpugauge.analysis.summary.flames import StackTime
from gpugauge.capture.parts import read_columns
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers, labels, labels_by, labels_from, same_label
from gpugauge.columns.codes import compact, distinct_rows
from gpugauge.model.stacks import Frame, StackIds, StackTree
from gpugauge.model.tables import SCHEMAS
from gpugauge.model.trees import ROOT, levels_of
from gpugauge.query.groups import Member


def row_noun(table: str) -> str:
    """What one row is, as in "stack_sample"."""
    return table.removesuffix("s")


def frame_text(frame: Frame) -> str:
    """As in "forward (model.py:12)"."""
    if frame.function and frame.location:
        return f"{frame.function} ({frame.location})"
    return frame.function or str(frame.location or "unknown")


def leaf_text(stack: StackTime) -> str:
    """What lies at the end of a stack: the work that it launched, or why the GPU was idle."""
    return stack.work or f"[idle: {stack.cause}]"


def or_else(column: pa.DictionaryArray, otherwise: str) -> pa.DictionaryArray:
    """The labels with `otherwise` in place of null, in a dictionary of only those in use."""
    used = compact(column)
    if not used.null_count:
        return used
    return labels(integers(used.indices, len(used.dictionary)), [*used.dictionary.to_pylist(), otherwise])


def scope_levels(rows: pa.RecordBatch, path_column: str) -> tuple[Ints, list[list[str]]]:
    """A code for each row, and for each code the names in its scope's path."""
    columns = rows[path_column], rows["scope_levels"]
    code, first = distinct_rows(columns, len(rows))
    stored = zip(*(column.take(first).to_pylist() for column in columns), strict=True)
    return code, [list(levels_of(path, levels)) for path, levels in stored]


class RowNames:
    """Names the rows of one source. Its stacks are added to `tree` when they are first needed."""

    def __init__(self, member: Member, tree: StackTree | None = None) -> None:
        self.member = member
        self._tree = StackTree() if tree is None else tree

    def of_rows(self, table: str, rows: pa.RecordBatch) -> pa.DictionaryArray:
        """Each row's `name`, or else its scope's name, its stack's line or its table's noun."""
        columns = SCHEMAS[table].names
        if "name" in columns:
            return or_else(rows["name"], "unnamed")
        if "path" in columns:
            code, levels = scope_levels(rows, "path")
            return labels_from(code, [names[-1] if names else "unnamed" for names in levels])
        if "stack" in columns:
            return or_else(self.lines(rows["stack"]), "unknown")
        return same_label(row_noun(table), len(rows))

    def nodes(self, stack: pa.Array) -> Ints:
        """The node of the tree for each value of a `stack` column."""
        return self._ids.nodes(stack) if self.member.parts["stacks"] else np.full(len(stack), ROOT)

    def lines(self, stack: pa.Array) -> pa.DictionaryArray:
        """The text of each stack's innermost frame in the user's own code, or else of its innermost."""
        nodes = self.nodes(stack)
        own = self._user_nodes[nodes]
        shown = np.where(own == ROOT, nodes, own)
        return labels_by(shown, lambda node: None if node == ROOT else frame_text(self._tree.names[node]))

    @cached_property
    def _ids(self) -> StackIds:
        return self._tree.read(
            read_columns(self.member.parts["stacks"], "stacks", SCHEMAS["stacks"].names[1:])
        )

    @cached_property
    def _user_nodes(self) -> Ints:
        return self._tree.user_nodes()
