"""The rows of a diff in their order. A row becomes an object only when it is asked for."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np

from gpugauge.analysis.diff.results import KINDS, OUTCOMES, Change, Kind, Outcome
from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import rows_of_each
from gpugauge.query.sweep import Rows, join, take

_AT_ONCE = 4096


@dataclass(frozen=True)
class Batch:
    """Changes in columns: "key", "kind" and "verdict" (places in KINDS and OUTCOMES), "weight" and "gated".

    The weight is the size of the effect, and `make` gives the changes that have some of the keys.
    """

    columns: Rows
    make: Callable[[Ints], list[Change]]


def batch_of(changes: Sequence[Change]) -> Batch:
    columns: Rows = {
        "key": np.arange(len(changes), dtype=np.int32),
        "kind": np.array([KINDS.index(change.kind) for change in changes], np.int8),
        "verdict": np.array([OUTCOMES.index(change.verdict) for change in changes], np.int8),
        "weight": np.array([abs(change.effect_ns) for change in changes]),
        "gated": np.ones(len(changes), np.bool_),
    }
    # What stayed the same comes last, unless its span did not.
    for at, change in enumerate(changes):
        if change.verdict == "same" and change.span and change.span_differs:
            columns["weight"][at] = -abs(change.span.new.value - change.span.old.value)
    return Batch(columns, lambda keys: [changes[key] for key in keys.tolist()])


class Changes(Sequence[Change]):
    """Reads like a list: the largest effect first, and what stayed the same last."""

    def __init__(self, makers: Sequence[Callable[[Ints], list[Change]]], columns: Rows) -> None:
        self._makers, self._columns = makers, columns

    @classmethod
    def ranked(cls, *batches: Batch) -> "Changes":
        numbered = [
            b.columns | {"batch": np.full(len(b.columns["key"]), n, np.int8)} for n, b in enumerate(batches)
        ]
        columns = join(numbered)
        weight = columns.pop("weight")
        same = (columns["verdict"] == OUTCOMES.index("same")) & (weight >= 0)
        return cls([batch.make for batch in batches], take(columns, np.lexsort((-np.abs(weight), same))))

    def __len__(self) -> int:
        return len(self._columns["key"])

    @overload
    def __getitem__(self, at: int) -> Change: ...
    @overload
    def __getitem__(self, at: slice) -> "Changes": ...
    def __getitem__(self, at: int | slice) -> "Change | Changes":
        picked = Changes(self._makers, take(self._columns, at if isinstance(at, slice) else np.array([at])))
        return picked if isinstance(at, slice) else next(iter(picked))

    def __iter__(self) -> Iterator[Change]:
        for first in range(0, len(self), _AT_ONCE):
            rows = take(self._columns, slice(first, first + _AT_ONCE))
            made = np.empty(len(rows["key"]), object)
            for batch, own in rows_of_each(rows["batch"]):
                made[own] = self._makers[batch](rows["key"][own])
            yield from made

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (list(self),)

    def __repr__(self) -> str:
        return f"<{len(self):,} changes>"

    def of_kind(self, *kinds: Kind) -> "Changes":
        wanted = np.isin(self._columns["kind"], [KINDS.index(kind) for kind in kinds])
        return Changes(self._makers, take(self._columns, wanted))

    def moved(self) -> "Changes":
        """Those that are slower or faster, or that appeared or vanished."""
        still = [OUTCOMES.index("same"), OUTCOMES.index("undecided")]
        return Changes(self._makers, take(self._columns, ~np.isin(self._columns["verdict"], still)))

    def gated(self) -> "Changes":
        """Those that the gate has to look at."""
        return Changes(self._makers, take(self._columns, self._columns["gated"]))

    def verdicts(self) -> Counter[Outcome]:
        counts = np.bincount(self._columns["verdict"], minlength=len(OUTCOMES)).tolist()
        return +Counter(dict(zip(OUTCOMES, counts, strict=True)))


def _restored(changes: list[Change]) -> Changes:
    return Changes.ranked(batch_of(changes))
