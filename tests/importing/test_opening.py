import gc
import gzip
import pickle
import shutil
import tarfile
import tempfile
import zipfile

import pyarrow as pa
import pytest

import gpugauge as gg
from gpugauge.importing.opening import open_reader
from tests.importers.ftrace_files import as_text, job
from tests.parallel.rank_files import FAILS_WHEN_READ, kernels_by_rank, rank_trace, write_ranks

THREE_RANKS = {0: 3, 1: 3, 2: 3}


@pytest.fixture
def ranks(tmp_path):
    return write_ranks(tmp_path / "ranks", 3)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    return tmp_path / "scratch"


def warnings(capture):
    return [warning for source in capture.sources for warning in source.warnings]


def test_files_a_list_a_folder_and_a_zip_are_the_same_capture(ranks):
    files = sorted(ranks.iterdir())
    zipped = shutil.make_archive(ranks, "zip", ranks.parent, ranks.name)
    for arguments in (files, [files], [ranks.glob("*")], [ranks], [zipped], [ranks, files[0]]):
        capture = gg.open(*arguments)
        assert kernels_by_rank(capture) == THREE_RANKS
        assert [(s.file, s.format, s.kind) for s in capture.sources] == [
            (file.name, "kineto", "import") for file in files
        ]


def test_a_trace_beside_its_own_gzip_counts_once(ranks):
    (ranks / "rank-0.json").write_bytes(gzip.decompress((ranks / "rank-0.json.gz").read_bytes()))
    assert kernels_by_rank(gg.open(ranks)) == THREE_RANKS


def test_a_format_is_told_by_content(tmp_path):
    (tmp_path / "really-json.etl").write_bytes(rank_trace(0))
    (tmp_path / "really-text.json").write_bytes(as_text(job("new", 1, (1, 2, 3))))
    assert [source.format for source in gg.open(tmp_path).sources] == ["ftrace_text", "kineto"]


def test_tables_have_plain_strings(ranks):
    capture = gg.open(ranks)
    assert capture.table("work").schema.field("name").type == pa.string()
    assert capture.table("sources", ["rank"]).to_pydict() == {"rank": [0, 1, 2]}
    with pytest.raises(gg.InputError, match="no table 'kernels'"):
        capture.table("kernels")
    with pytest.raises(gg.InputError, match=r"no column 'duration'.*start_ns"):
        capture.table("work", ["duration"])


def test_litter_is_passed_over_and_what_might_be_a_trace_is_named(ranks):
    for name in (".DS_Store", "README.md", "Thumbs.db", "train.log", "._rank-0.json.gz"):
        (ranks / name).write_bytes(b"litter")
    assert warnings(gg.open(ranks)) == []
    (ranks / "config.json").write_text('{"layers": 2}')
    capture = gg.open(ranks)
    assert kernels_by_rank(capture) == THREE_RANKS
    assert ["config.json" in warning for warning in warnings(capture)] == [True]


@pytest.mark.parametrize(
    "data", [b"", b"garbage", FAILS_WHEN_READ, gzip.compress(b"x", mtime=0)[:-8] + bytes(8)]
)
def test_one_bad_file_among_many_is_named_and_nothing_is_left(ranks, scratch, data):
    (ranks / "rank-17.json").write_bytes(data)
    with pytest.raises(gg.InputError, match=r"rank-17\.json"):
        gg.open(ranks)
    assert list(scratch.iterdir()) == []


def test_a_companion_is_no_bad_file_and_no_source(shared):
    files = sorted((shared / "traces" / "rocprof").glob("v3_decode_*"))
    assert [source.file for source in gg.open(files).sources] == ["v3_decode_kernel_trace.csv"]
    with pytest.raises(gg.InputError, match="kernel"):
        gg.open(files[0])


def test_a_gzip_cut_short_is_incomplete_even_if_its_text_looks_whole(tmp_path):
    (tmp_path / "trace.gz").write_bytes(gzip.compress(as_text(job("new", 1, (1, 2, 3))))[:-6])
    capture = gg.open(tmp_path / "trace.gz")
    assert (len(capture.table("work")), capture.sources[0].complete) == (1, False)
    assert "cut short" in warnings(capture)[0]


def test_what_is_no_trace_says_what_it_is(ranks, tmp_path):
    with tarfile.open(tmp_path / "ranks.tgz", "w:gz") as archive:
        archive.add(ranks, "ranks")
    with zipfile.ZipFile(tmp_path / "outer.zip", "w") as archive:
        archive.write(shutil.make_archive(ranks, "zip", ranks), "inner.zip")
    (tmp_path / "empty").mkdir()
    causes = {
        "ranks.tgz": "tar -xf",
        "outer.zip": "inside an archive",
        "empty": "no files",
        "no": "not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(gg.InputError, match=f"{name}.*{cause}"):
            gg.open(tmp_path / name)


def test_a_saved_capture_opens_in_place_zipped_and_among_others(ranks, tmp_path):
    saved = gg.open(ranks).save(tmp_path / "out" / "job.gauge")
    assert gg.open(saved).reader.root == saved
    with_folder = shutil.make_archive(tmp_path / "a", "zip", saved.parent, saved.name)
    bare = shutil.make_archive(tmp_path / "b", "zip", saved)
    for paths in ([with_folder], [bare], [saved.parent], [saved, bare, saved]):
        assert kernels_by_rank(gg.open(paths)) == THREE_RANKS
    (tmp_path / "extra.json").write_bytes(rank_trace(9, kernels=5))
    assert kernels_by_rank(gg.open(saved, tmp_path / "extra.json")) == THREE_RANKS | {9: 5}
    assert kernels_by_rank(gg.open(saved)) == THREE_RANKS


def test_a_capture_saved_among_its_own_traces_does_not_double_them(ranks):
    gg.open(ranks).save(ranks / "all.gauge")
    capture = gg.open(ranks)
    assert kernels_by_rank(capture) == THREE_RANKS
    assert "all.gauge" in warnings(capture)[0]


def test_a_zipped_capture_of_a_later_version_is_refused_by_its_own_name(ranks, tmp_path):
    saved = gg.open(ranks).save(tmp_path / "job.gauge")
    (saved / "header.json").write_text('{"format": "gpugauge", "version": 99}')
    with pytest.raises(gg.InputError, match=r"job\.zip has format version 99"):
        gg.open(shutil.make_archive(tmp_path / "job", "zip", saved))


def test_saving_replaces_only_with_force_even_over_itself(ranks, tmp_path):
    capture = gg.open(gg.open(ranks).save(tmp_path / "job.gauge"))
    with pytest.raises(gg.InputError, match="exists"):
        capture.save(tmp_path / "job.gauge")
    capture.save(tmp_path / "job.gauge", force=True)
    assert kernels_by_rank(capture) == THREE_RANKS


def test_the_temporary_capture_lasts_as_long_as_its_reader(ranks, scratch):
    reader = open_reader([ranks])
    pickle.loads(pickle.dumps(reader))
    gc.collect()
    assert len(reader.table("work")) == 9
    del reader
    gc.collect()
    assert list(scratch.iterdir()) == []


def test_closing_deletes_a_temporary_capture_and_no_other(ranks, scratch, tmp_path):
    with gg.open(ranks) as capture:
        saved = capture.save(tmp_path / "job.gauge")
    assert list(scratch.iterdir()) == []
    with pytest.raises(gg.InputError, match="closed"):
        capture.table("work")
    gg.open(saved).close()
    assert kernels_by_rank(gg.open(saved)) == THREE_RANKS


def test_a_capture_prints_summarises_and_writes_itself(ranks, tmp_path):
    capture = gg.open(ranks)
    assert "rank-2.json.gz" in str(capture)
    assert capture._repr_html_().startswith("<")
    assert (capture.summary().work_count, capture.summary(from_ns=1_000_000).work_count) == (9, 6)
    assert "</html>" in capture.report(tmp_path / "page.html").read_text()
    assert len(capture.export(tmp_path / "work.csv").read_text().splitlines()) == 10


def test_not_even_force_saves_a_capture_over_its_own_trace(ranks):
    with pytest.raises(gg.InputError, match="would replace the input"):
        gg.open(ranks / "rank-0.json.gz").save(ranks / "rank-0.json.gz", force=True)
