import pytest

from gpugauge.capture import parts
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.model.tables import SCHEMAS
from tests.capture.recordings import part, record


@pytest.fixture
def stored(tmp_path):
    return CaptureReader(record(tmp_path / "a.gauge", 7)).parts("scopes")


def test_parts_that_several_threads_read_keep_their_order(stored, monkeypatch):
    in_turn = parts.read_parts(stored, SCHEMAS["scopes"])
    monkeypatch.setattr(parts, "_PARTS_FOR_A_THREAD", 2)
    assert len(stored) == 7
    assert parts.read_parts(stored, SCHEMAS["scopes"]).to_pylist() == in_turn.to_pylist()


def test_damage_that_a_thread_meets_is_named(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_PARTS_FOR_A_THREAD", 2)
    part(tmp_path / "a.gauge", "scopes", 5).write_bytes(b"no Parquet")
    with pytest.raises(InputError, match=r"00005\.parquet is damaged"):
        parts.read_parts(stored, SCHEMAS["scopes"])
