"""Recognises the same dispatch from one call of a workload to the next."""

from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, label_codes

_DESCRIBED = ("name", "kind", "grid", "block", "registers", "shared_bytes", "graph")


class DispatchBook:
    """Numbers dispatches. The n-th of one name in one scope is the same in every call."""

    def __init__(self) -> None:
        # The path's number and the description of each, as first seen.
        self.described: list[tuple[int, dict[str, Any]]] = []
        self._numbers: dict[tuple[int, int, str, int], int] = {}

    def __len__(self) -> int:
        return len(self.described)

    def identify(
        self, work: pa.Table | None, workload: Ints, path: Ints, in_range: Ints, calls_in_range: int
    ) -> Ints:
        """The number of each row, where rows are in launch order."""
        if work is None or not len(work):
            return np.empty(0, np.int64)
        name, names = label_codes(work["name"])
        same_name = _pair_key(_pair_key(workload, path + 1), name)
        nth = _occurrences(_pair_key(in_range, same_name), calls_in_range)
        _, first_rows, distinct = np.unique(_pair_key(same_name, nth), return_index=True, return_inverse=True)
        keys = {
            row: (int(workload[row]), int(path[row]), names[name[row]], int(nth[row]))
            for row in sorted(first_rows.tolist())
        }
        if new := [row for row, key in keys.items() if key not in self._numbers]:
            present = [name for name in _DESCRIBED if name in work.column_names]
            for row, facts in zip(new, _rows(work.select(present), new), strict=True):
                self._numbers[keys[row]] = len(self.described)
                self.described.append((keys[row][1], facts))
        return np.array([self._numbers[keys[row]] for row in first_rows.tolist()])[distinct]


def _pair_key(major: Ints, minor: Ints) -> Ints:
    """One integer for each distinct pair."""
    return major * (int(minor.max()) + 1) + minor


def _occurrences(group: Ints, calls: int) -> Ints:
    """0, 1, 2 ... within each group, beginning again for each of the calls that share it."""
    order = np.argsort(group, kind="stable")
    _, begins, sizes = np.unique(group[order], return_index=True, return_counts=True)
    counts = np.empty_like(group)
    counts[order] = (np.arange(len(group)) - np.repeat(begins, sizes)) % np.repeat(-(-sizes // calls), sizes)
    return counts


def _rows(table: pa.Table, rows: list[int]) -> list[dict[str, Any]]:
    # A slice needs no compute kernels, whose import would delay the first measurement.
    head = table.slice(0, len(rows)) if rows[-1] == len(rows) - 1 else table.take(column(np.array(rows)))
    return [{k: tuple(v) if isinstance(v, list) else v for k, v in row.items()} for row in head.to_pylist()]
