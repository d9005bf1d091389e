from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from gpugauge.columns.arrow import python_values
from gpugauge.columns.codes import Numbering, PairTotals, map_rows

COLUMNS = {
    "null": pa.nulls(4, pa.int64()),
    "one number": pa.array([7] * 4),
    "numbers": pa.array([3, None, 2, 3]),
    "one label": pa.array(["a"] * 4).dictionary_encode(),
    "one label or none": pa.array(["a", None, "a", "a"]).dictionary_encode(),
    "labels": pa.array(["b", "a", None, "b"]).dictionary_encode(),
}


def test_many_keys_are_numbered_as_they_would_be_one_by_one():
    numbering = Numbering("ab")
    assert numbering.numbers("cadcb") == [2, 0, 3, 2, 1]
    assert numbering.numbers("a") == [0]
    assert (numbering.number("e"), numbering.keys) == (4, list("abcde"))


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("second", COLUMNS)
@pytest.mark.parametrize("first", COLUMNS)
def test_a_function_is_asked_once_for_each_combination(first, second, rows):
    columns = [pa.chunked_array([COLUMNS[name][:rows]]) for name in (first, second)]
    asked = []
    found = map_rows(lambda *values: asked.append(values) or len(asked) - 1, *columns)
    expected = list(zip(*(column.to_pylist() for column in columns), strict=True))
    assert [asked[at] for at in found] == expected
    assert len(asked) == len(set(expected))


@pytest.mark.parametrize("name", COLUMNS)
def test_python_values_are_those_of_arrow(name):
    column = pa.chunked_array([COLUMNS[name], COLUMNS[name][1:]])
    assert python_values(column) == column.to_pylist()


def test_pair_totals_add_up_over_many_batches():
    random, totals, expected = np.random.default_rng(0), PairTotals(), Counter()
    for size in (0, 5, 300, 1, 40, 0):
        first, second, values = random.integers(0, 9, (3, size))
        totals.add(first, second << 27, values if size % 2 else None)
        for *pair, value in zip(first.tolist(), (second << 27).tolist(), values.tolist(), strict=True):
            expected[tuple(pair)] += value if size % 2 else 1
    assert list(zip(*totals.columns(), strict=True)) == sorted((*pair, n) for pair, n in expected.items())
