import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.model.trees import ScopeTree
from gpugauge.timeline.nesting import DEEPEST, enclosing, nest


@settings(derandomize=True, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=12))
def test_a_range_lies_in_the_last_one_that_holds_it(ranges):
    spans = [(start, start + length) for start, length in ranges]
    order = sorted(range(len(spans)), key=lambda at: (spans[at][0], -spans[at][1]))
    expected = [
        next((outer for outer in reversed(order[: order.index(at)]) if spans[outer][1] >= spans[at][1]), -1)
        for at in range(len(spans))
    ]
    start, end = np.array(spans, np.int64).reshape(-1, 2).T
    assert enclosing(start, end, np.zeros_like(start)).tolist() == expected


def test_ranges_of_other_threads_hold_nothing():
    start, end, thread = np.array([[0, 1, 2, 3], [9, 8, 7, 6], [5, 6, 5, 6]])
    assert enclosing(start, end, thread).tolist() == [-1, -1, 0, 1]


def test_equal_paths_share_a_node():
    tree = ScopeTree()
    nodes = nest(np.array([-1, 0, -1, 2, -1]), np.array([0, 1, 0, 1, 1]), ["step", "forward"], tree)
    assert list(map(tree.path, nodes)) == ["step", "step/forward", "step", "step/forward", "forward"]
    assert len(set(nodes)) == 3


def test_paths_stop_growing_in_a_deep_recursion():
    tree = ScopeTree()
    nodes = nest(np.arange(10_000) - 1, np.zeros(10_000, np.int64), ["f"], tree)
    assert tree.depths[nodes[-1]] == DEEPEST + 1
