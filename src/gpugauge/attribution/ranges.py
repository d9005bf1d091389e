"""Named ranges on the host: scopes, a framework's operators and steps.

A table of ranges has `thread`, `name`, `start_ns` and `end_ns`, and `pid` if there are several processes.
A task's scope is one range for each time that it ran. All but the last are `suspended`, and the last has the
time at which the scope was entered as its `entered_ns`.
"""

import re
from collections.abc import Sequence

import pyarrow as pa

from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import column, integers, integers_of, with_columns
from gpugauge.columns.codes import named, relabelled
from gpugauge.model.tables import LABEL
from gpugauge.timeline.nesting import innermost_by_key

# The `end_ns` of a range that has not ended, and the horizon that is past every other range.
STILL_OPEN = 2**62
# Not from `Schema.empty_table`, which imports pandas where that is installed.
_NO_RANGES = pa.table(
    {"name": pa.nulls(0, LABEL), **dict.fromkeys(("thread", "start_ns", "end_ns"), pa.nulls(0, pa.int64()))}
)
STEP_NAME = re.compile(r"ProfilerStep#\d+")
# PyTorch numbers each NVTX range that it makes, which would make every one a scope of its own.
_NUMBERING = (", seq = ", ", stashed seq = ", ", op_id = ", ", sizes = [")
_SIZES = r", sizes = (?P<sizes>\[[][\d, ]*\])"
# Of the ranges that PyTorch makes, all others come from `record_function`.
_OPERATOR = re.compile(r".*::.*|\w*Backward\w*|detach_?|record_param_comms", re.DOTALL)
_SURELY_OPERATOR = re.compile(r"(aten|autograd::engine)::.*", re.DOTALL)
# XLA appends facts, as in "Thunk:#hlo_op=fusion.1,program_id=7#". The first of them names the thing.
_XLA_FACTS = re.compile(r":#\w+=([^,#]*).*#$", re.DOTALL)


def is_operator_name(name: str) -> bool:
    """Whether a range that PyTorch made is an operator, and not a `record_function` of the user's."""
    return bool(_OPERATOR.fullmatch(name))


def from_nvtx(ranges: pa.Table) -> pa.Table:
    """Ranges whose `name` is NVTX's raw text, with plain names, and with `operator` and `shapes` added."""
    import pyarrow.compute as pc  # it is slow to import, and most programs make no NVTX ranges

    text = ranges["name"].cast(pa.string()).combine_chunks()
    # Searching all the bytes at once is far quicker than matching each text.
    name, all_bytes = text, bytes(text.buffers()[2] or b"")
    for mark in _NUMBERING:
        if mark.encode() in all_bytes:
            name = pc.list_element(pc.split_pattern(name, mark, max_splits=1), 0)
    numbered = integers(pc.not_equal(name, text), 0) > 0
    ranges = with_columns(
        ranges, name=relabelled(name, lambda each: _XLA_FACTS.sub(r" \1", each) or "unnamed")
    )
    operator = named(ranges, _SURELY_OPERATOR) | (numbered & named(ranges, _OPERATOR))
    sized = text if b", sizes = [" in all_bytes else pa.nulls(len(text), pa.string())
    shapes = pc.struct_field(pc.extract_regex(sized, _SIZES), "sizes").dictionary_encode()
    return with_columns(ranges, operator=column(operator), shapes=shapes)


def thread_keys(rows: pa.Table) -> Ints:
    """A number for each row that is equal for one thread of one process."""
    return (integers_of(rows, "pid") << 32) ^ integers_of(rows, "thread")


def innermost_of(at_ns: Ints, key: Ints, ranges: pa.Table, range_key: Ints) -> Ints:
    """For each moment, the row of the innermost range around it that has the same key, or -1."""
    return innermost_by_key(at_ns, key, integers(ranges["start_ns"]), integers(ranges["end_ns"]), range_key)


def only(rows: pa.Table, wanted: Bools) -> pa.Table:
    """`rows.filter`, which copies nothing where it keeps all rows or none."""
    if wanted.all():
        return rows
    return rows.filter(column(wanted)) if wanted.any() else rows.slice(0, 0)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Tables that may differ in their columns as one."""
    return pa.concat_tables(tables, promote_options="permissive")


class HeldRanges:
    """Ranges that are kept for as long as work that was launched in them can still arrive."""

    def __init__(self) -> None:
        self._closed, self.still_open = [_NO_RANGES], list[pa.Table]()

    def add(self, closed: pa.Table) -> None:
        if len(closed):
            self._closed.append(closed)

    def rows(self) -> pa.Table:
        """The closed ranges, and then those that are still open."""
        return joined([*self._closed, *self.still_open])

    def forget(self, horizon_ns: int) -> Bools:
        """Drop the ranges that ended before the horizon, and tell which of `rows` they were.

        Ranges that were open when a recording ended are given that time as their end, and count too.
        """
        closed = joined(self._closed)
        ended = integers(self.rows()["end_ns"]) < horizon_ns
        self._closed = [only(closed, ~ended[: len(closed)]).combine_chunks()]
        return ended
