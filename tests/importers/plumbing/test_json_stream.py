import json
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpugauge.importers.plumbing import json_stream
from gpugauge.importers.plumbing.json_stream import mend

TEXT = st.text('"\\{}[],: nai\né', max_size=6) | st.just("},{")
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(TEXT, st.lists(VALUES, max_size=6) | VALUES, max_size=3), st.integers(1, 60))
def test_any_document_reads_the_same_wherever_it_is_cut(expected, size):
    data = json.dumps(expected).encode()
    document = json_stream.JsonStream((data[at : at + size] for at in range(0, len(data), size)), "test")
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "PIECE_BYTES", size)
        patch.setattr(json_stream, "_FIRST_LOOK_BYTES", size)
        for key in document.keys():  # noqa: SIM118
            pieces = document.pieces(Any) if document.at_array() else None
            found[key] = [value for piece in pieces for value in piece] if pieces else document.value(Any)
    document.expect_end()
    assert found == expected


@settings(derandomize=True, max_examples=100)
@given(VALUES)
def test_mending_leaves_valid_json_as_it_is(value):
    data = json.dumps(value).encode()
    assert mend(data) == data
