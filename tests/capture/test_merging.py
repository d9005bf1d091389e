import itertools
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import gpugauge as gg
from gpugauge.capture import parts, writer
from tests.capture.recordings import ROWS, SECOND, add_second, forget_tables, record, writer_of


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(writer, "_MERGED_AT_ONCE", 3)
    monkeypatch.setattr(writer, "_FEWEST_WORTH_MERGING", 2)
    monkeypatch.setattr(writer, "PART_ROWS", 20 * ROWS)


def ids(capture):
    found = capture.table("work")["id"].to_pylist()
    assert capture.sql("select id from work")["id"].to_pylist() == found
    return found


def test_small_parts_are_merged_and_every_row_stays(tmp_path):
    capture = gg.open(record(tmp_path, 50))
    names = [path.stem.partition("-")[2] for path in sorted((tmp_path / "work").iterdir())]
    assert names == ["00000_00019", "00020_00039", "00040_00048", "00049"]
    assert ids(capture) == list(range(50 * ROWS))
    assert (capture.sources[0].complete, capture.sources[0].warnings) == (True, [])


def test_a_reader_keeps_the_rows_that_it_opened_while_they_are_merged(tmp_path):
    live, readers = writer_of(tmp_path / "a.gauge"), []
    for second in range(24):
        add_second(live, second)
        readers.append(gg.open(live.root))
    for second, reader in enumerate(readers):
        assert ids(reader) == list(range((second + 1) * ROWS))
    assert ids(gg.open(readers[4].save(tmp_path / "b.gauge")))[: 5 * ROWS] == list(range(5 * ROWS))


@pytest.mark.parametrize("keep_ns", [None, 2 * SECOND])
def test_a_kill_at_any_change_to_the_folder_leaves_each_row_once(tmp_path, monkeypatch, keep_ns):
    def checked(change):
        def first_look(*arguments, **options):
            if (tmp_path / "work").exists():
                capture = gg.open(tmp_path)
                found = capture.table("work")["id"].to_pylist()
                assert found == list(range(found[0], found[-1] + 1)) if found else not seen
                assert not any("damaged" in warning for warning in capture.sources[0].warnings)
                assert keep_ns or found[: len(seen[-1]) if seen else 0] == (seen[-1] if seen else [])
                seen.extend([found] if found else [])
            return change(*arguments, **options)

        return first_look

    seen = []
    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, checked(getattr(Path, name)))
    record(tmp_path, 10, keep_ns=keep_ns)
    assert len(seen) > 50 and seen[-1][-1] == 10 * ROWS - 1


WRITER = """
import sys, pathlib
from gpugauge.capture import writer
from tests.capture.recordings import add_second, writer_of
writer._MERGED_AT_ONCE = 2
live = writer_of(pathlib.Path(sys.argv[1]))
for second in range(10**6):
    add_second(live, second)
    if not second:
        print(flush=True)
"""


def test_readers_beside_a_writer_in_another_process_see_whole_captures(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path], stdout=subprocess.PIPE) as live:
        try:
            live.stdout.readline()
            for attempt in itertools.count():
                capture = gg.open(tmp_path)
                found = capture.table("work", ["id"])["id"].to_pylist()
                assert (found, capture.sources[0].warnings) == (list(range(len(found))), [])
                if (attempt > 100 and len(found) > 40 * ROWS) or live.poll() is not None:
                    break
        finally:
            live.kill()
    assert ids(gg.open(tmp_path))[: len(found)] == found and len(found) > 40 * ROWS


def test_keep_holds_the_latest_window_in_bounded_disk_and_says_what_it_dropped(tmp_path):
    live, files = writer_of(tmp_path, keep_ns=32 * SECOND), []
    for second in range(120):
        add_second(live, second)
        files.append(len(list(tmp_path.glob("*/*.parquet"))))
        if second == 40:
            early = gg.open(tmp_path)
        elif second == 45:
            assert ids(early)[-1] == 41 * ROWS - 1
    live.close()
    assert max(files[60:]) <= max(files[:60])
    with pytest.raises(gg.InputError, match="drops its oldest rows"):
        early.summary()
    capture = gg.open(tmp_path)
    (source,), summary, kept = capture.sources, capture.summary(), ids(capture)
    assert (
        source.complete and kept == list(range(kept[0], 120 * ROWS)) and 32 * ROWS <= len(kept) <= 35 * ROWS
    )
    assert source.window_start_ns == pytest.approx(kept[0] / ROWS * SECOND, abs=SECOND / 1000)
    assert capture.reader.info().rows["scopes"] == len(kept)
    assert any(f"{kept[0]} rows of work" in warning for warning in summary.warnings)
    assert summary.devices[0].busy_share == pytest.approx(0.995, abs=0.001)


@pytest.fixture
def unmerged(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MERGED_AT_ONCE", 10**6)
    monkeypatch.setattr(writer, "PART_ROWS", 10**6)
    return forget_tables(record(tmp_path / "old.gauge", 60))


def test_a_window_reads_only_the_parts_around_it(unmerged, monkeypatch):
    capture, read, original = gg.open(unmerged), set(), parts._read
    monkeypatch.setattr(
        parts, "_read", lambda part, *rest: read.add(part.numbers[0]) or original(part, *rest)
    )
    summary = capture.summary(from_ns=30 * SECOND, to_ns=32 * SECOND)
    assert (summary.work_count, summary.devices[0].window_ns) == (2 * ROWS, 2 * SECOND)
    assert {30, 31} <= read <= set(range(10, 50))
    with pytest.raises(gg.NoWorkError, match=r"It runs from 0 ns to 60\.00 s"):
        capture.summary(from_ns=99 * SECOND)


def test_a_summary_and_a_diff_open_each_of_many_tiny_parts_once(unmerged, monkeypatch):
    capture, read, original = gg.open(unmerged), Counter(), parts._read
    expected = capture.summary(), gg.diff(capture, capture)
    monkeypatch.setattr("gpugauge.query.scan._TINY_PARTS", 60)
    monkeypatch.setattr(parts, "_read", lambda part, *rest: read.update([part.path]) or original(part, *rest))
    assert capture.summary() == expected[0]
    assert (len(read), set(read.values())) == (120, {1})
    assert gg.diff(capture, capture) == expected[1]
    assert set(read.values()) == {3}


def test_a_query_reads_no_parts_beyond_its_limit_or_outside_its_times(unmerged, monkeypatch):
    monkeypatch.setattr("gpugauge.query.sql._RUN_ROWS", ROWS)
    capture, read, original = gg.open(unmerged), set(), parts._read
    assert capture.sql("select distinct path from scopes limit 3").num_rows == 3
    monkeypatch.setattr(
        parts, "_read", lambda part, *rest: read.add(part.numbers[0]) or original(part, *rest)
    )
    late = capture.sql(f"select id from work where start_ns >= {58 * SECOND}")
    assert (late["id"].to_pylist(), read) == (list(range(58 * ROWS, 60 * ROWS)), {58, 59})
    next(unmerged.glob("work/*-00030.parquet")).write_bytes(b"")
    first = capture.sql("set threads = 1; select id, name from work where id >= 2 limit 20")
    assert first["id"].to_pylist() == list(range(2, 22))
    with pytest.raises(gg.InputError, match=r"00030\.parquet is damaged"):
        capture.sql("from work")


def test_saving_merges_the_parts_of_an_older_recording_but_not_across_a_gap(unmerged, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MANY_SMALL_PARTS", 5)
    next(unmerged.glob("work/*-00020.parquet")).unlink()
    saved = gg.open(gg.open(unmerged).save(tmp_path / "new.gauge"))
    assert [len(saved.reader.parts(table)) for table in ("work", "scopes")] == [2, 1]
    assert saved.table("work") == gg.open(unmerged).table("work") and not saved.sources[0].complete
