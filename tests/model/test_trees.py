import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.model.locations import Location
from gpugauge.model.stacks import Frame, StackTree, stack_column
from gpugauge.model.tables import SCHEMAS, conform
from gpugauge.model.trees import ROOT, ScopeTree, levels_of


@settings(derandomize=True, max_examples=150)
@given(st.lists(st.lists(st.text('a/"\\é', min_size=1, max_size=3), max_size=3), min_size=1, max_size=5))
def test_any_names_come_back_from_their_stored_columns(chains):
    written, read = ScopeTree(), ScopeTree()
    rows = pa.table(written.columns(np.array([written.add(chain) for chain in chains]), "path"))
    assert rows["path"].to_pylist() == ["/".join(chain) or None for chain in chains]
    assert [list(read.chain(node)) for node in read.nodes(rows, "path")] == chains
    assert len(read) == len(written)


def test_a_path_without_usable_levels_is_cut_at_its_slashes():
    for levels in (None, "{", '["a", "c"]', "[1, 2]", '"a/b"', "[" * 100_000):
        assert levels_of("a/b", levels) == ["a", "b"]
    assert levels_of("/v1//chat/") == ["/v1", "/chat/"]


def test_values_add_up_towards_the_root():
    tree = ScopeTree()
    inner, other = tree.add("abc"), tree.add("ad")
    totals = tree.inclusive(np.bincount([inner, inner, other]))
    assert {tree.path(node): total for node, total in enumerate(totals)} == {
        "": 3,
        "a": 3,
        "a/b": 2,
        "a/b/c": 2,
        "a/d": 1,
    }


MAIN, STEP = Frame("train.py", 9, "<module>", True), Frame("train.py", 4, "step", True, checksum="1-2")
LINEAR = Frame("torch/nn/linear.py", 125, "forward", False, "Linear")


def test_each_stack_is_stored_once_and_equal_stacks_of_two_sources_are_read_as_one():
    first, second, read = StackTree(), StackTree(), StackTree()
    deep = first.add([MAIN, STEP, LINEAR])
    parts = [first.new_rows()]
    nodes = np.array([first.add([MAIN, STEP, LINEAR]), first.add([LINEAR]), first.add([MAIN]), ROOT])
    parts += [first.new_rows(), first.new_rows()]
    assert nodes[0] == deep and list(map(len, parts)) == [3, 1, 0]
    other = np.array([second.add([Frame()]), second.add([MAIN, STEP, LINEAR])])

    found = read.read(conform(pa.concat_tables(parts), SCHEMAS["stacks"])).nodes(stack_column(nodes))
    assert list(map(read.chain, found)) == [(MAIN, STEP, LINEAR), (LINEAR,), (MAIN,), ()]
    assert read.read(second.new_rows()).nodes(stack_column(other))[1] == found[0]
    users = [Location("train.py", 4, "step"), None, Location("train.py", 9, "<module>"), None]
    assert list(map(read.user_location, found)) == users
    assert [read.names[node].location for node in read.user_nodes()[found]] == users


def test_damaged_stacks_make_no_circle_and_no_wrong_stack():
    rows = pa.table({"id": [7, 3, None, 2**31 - 1], "parent": [3, 7, 3, 99], "function": list("abcd")})
    tree = StackTree()
    found = tree.read(conform(rows, SCHEMAS["stacks"])).nodes(pa.array([7, 2**31 - 1, 5, None, -4]))
    assert [[frame.function for frame in tree.chain(node)] for node in found] == [
        ["b", "a"],
        ["d"],
        [],
        [],
        [],
    ]


def test_many_chains_get_the_nodes_that_they_would_one_by_one():
    chains = [("a", "b"), (), ("c",), ("a", "d", "b"), ("a",), ("a", "b")]
    one, many = ScopeTree(), ScopeTree()
    assert [*many.add_all(chains[:2]), *many.add_all(chains[2:])] == list(map(one.add, chains))
    assert vars(many) == vars(one)
