import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpugauge as gg
from gpugauge.capture import inventory, parts
from gpugauge.capture.parts import Part
from tests.capture.odd_captures import set_fields
from tests.capture.recordings import ID, ROWS, SECOND, forget_tables, part, record


@pytest.fixture(params=["listed", "unlisted"])
def root(request, tmp_path):
    root = record(tmp_path / "a.gauge", 6)
    return root if request.param == "listed" else forget_tables(root)


def assert_damaged(root):
    capture = gg.open(root)
    summary = capture.summary()
    assert not capture.sources[0].complete
    assert any("The capture is damaged: it lacks" in warning for warning in summary.warnings)
    assert "idle_gaps" not in [finding.kind for finding in summary.findings]
    return summary


def test_a_whole_capture_is_complete(root):
    (source,) = gg.open(root).sources
    assert (source.complete, source.warnings) == (True, [])


@pytest.mark.parametrize("lost", [[0], [2], [5], [1, 2, 4], [4, 5]])
def test_missing_work_is_noticed_and_is_not_idle_time(root, lost):
    for number in lost:
        part(root, "work", number).unlink()
    (device,) = assert_damaged(root).devices
    assert device.work_count == ROWS * (6 - len(lost))
    assert device.busy_share == pytest.approx(0.995, abs=0.001)


def test_a_missing_table_is_noticed_and_so_it_is_in_a_copy(root, tmp_path):
    shutil.rmtree(root / "scopes")
    assert_damaged(root)
    assert_damaged(gg.open(root).save(tmp_path / "b.gauge"))


def test_a_damaged_capture_never_passes_the_gate(root, tmp_path):
    whole = shutil.copytree(root, tmp_path / "whole.gauge")
    assert gg.diff(whole, root, fail_above=5).gate.passed
    part(root, "work", 3).unlink()
    assert not gg.diff(whole, root, fail_above=5).gate.passed
    assert not gg.diff(root, whole, fail_above=5).gate.passed
    assert gg.open(root, whole).sources[0].complete


def test_a_part_that_has_lost_rows_is_noticed(root):
    pq.write_table(pq.read_table(part(root, "work", 5))[:2], part(root, "work", 5))
    assert_damaged(root)


def test_an_import_that_lacks_a_part_has_no_known_idle_time(tmp_path):
    part(record(tmp_path, 4, kind="import"), "work", 1).unlink()
    assert assert_damaged(tmp_path).devices[0].busy_share is None


def test_an_older_import_that_ends_before_its_window_lacks_its_last_part(tmp_path):
    forget_tables(record(tmp_path, 4, kind="import", format="kineto"))
    set_fields(tmp_path, ID, window_end_ns=4 * SECOND - 500_000)
    assert gg.open(tmp_path).sources[0].complete
    part(tmp_path, "work", 3).unlink()
    assert_damaged(tmp_path)


def test_a_part_that_was_cut_short_fails_only_the_windows_that_need_it(root):
    part(root, "work", 4).write_bytes(part(root, "work", 4).read_bytes()[:900])
    capture = gg.open(root)
    assert not capture.sources[0].complete
    assert capture.summary(to_ns=SECOND).work_count == ROWS
    with pytest.raises(gg.InputError, match=r"00004\.parquet is damaged"):
        capture.summary(from_ns=3 * SECOND)


def test_a_second_copy_of_a_part_is_refused_but_a_table_may_be_rewritten_whole(root):
    stray = shutil.copy(part(root, "work", 1), str(part(root, "work", 1)).replace(".parquet", " (1).parquet"))
    with pytest.raises(gg.InputError, match=r"\(1\).parquet is not a part"):
        gg.open(root)
    numbered = [part(root, "work", number) for number in range(6)]
    pq.write_table(pq.read_table(numbered), stray)
    for path in numbered:
        path.unlink()
    assert gg.open(root).sources[0].complete and len(gg.open(root).table("work")) == 6 * ROWS


@pytest.mark.parametrize("rows_in_group", [3, 1000])
@pytest.mark.parametrize("submits", [[None] * 200, [-(2**63), None] * 100, [2**40] * 200])
def test_searching_a_footer_gives_what_parsing_it_does(tmp_path, monkeypatch, submits, rows_in_group):
    monkeypatch.setattr(parts, "PART_ROWS", rows_in_group)
    times = {
        "submit_ns": pa.array(submits, pa.int64()),
        "start_ns": range(-5, 195),
        "end_ns": [None, 999] * 100,
    }
    path = parts.write_part(tmp_path, "work", "a", range(1), pa.table(times)).path
    searched, parsed, reader = (
        Part(path, "work", range(1)),
        Part(path, "work", range(1)),
        inventory.Footers("work"),
    )
    reader._parse(parsed)
    assert (parsed.rows, parsed.first_ns, parsed.last_ns) == (200, -5, 999)
    assert reader._search(searched, inventory._tail(path)) == (rows_in_group > 200)
    assert rows_in_group < 200 or searched == parsed
