import contextlib
import gzip
import io
import os
import pickle
import random
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpugauge import InputError
from gpugauge.importers.plumbing.files import find_files
from gpugauge.importers.protocol import HEAD_BYTES
from gpugauge.model.expansion import ALLOWANCE_BYTES

DATA = random.Random(1).randbytes(100_000).hex().encode()


def zipped(entries, method=zipfile.ZIP_DEFLATED):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return out.getvalue()


@pytest.fixture
def found(tmp_path):
    def write_and_find(data):
        (tmp_path / "named.txt").write_bytes(data)
        return find_files([tmp_path / "named.txt"])

    return write_and_find


def read(file):
    with file.open() as stream:
        return stream.read()


PACKINGS = {
    "plain": DATA,
    "gzip": gzip.compress(DATA),
    "gzip twice": gzip.compress(gzip.compress(DATA)),
    "gzip in members": gzip.compress(DATA[:999]) + gzip.compress(DATA[999:]),
    "gzip with padding": gzip.compress(DATA[:999]) + bytes(70_000) + gzip.compress(DATA[999:]) + bytes(9),
    "zip": zipped({"a/trace": DATA, "__MACOSX/a/._trace": b"x", "a/.DS_Store": b"x", "a/": b""}),
    "stored zip": zipped({"trace": DATA}, zipfile.ZIP_STORED),
    "gzip in zip": zipped({"trace.gz": gzip.compress(DATA)}),
}


@pytest.mark.parametrize("how", PACKINGS)
def test_packing_is_told_by_content_and_gives_the_same_bytes(found, how):
    (file,) = pickle.loads(pickle.dumps(found(PACKINGS[how])))
    assert (file.head, read(file), file.cut_short) == (DATA[:HEAD_BYTES], DATA, False)
    with file.on_disk() as path:
        assert path.read_bytes() == DATA
    assert path.exists() == (how == "plain")


def test_a_gzip_cut_short_gives_all_that_is_whole(found):
    (file,) = found(PACKINGS["gzip"][:-1000])
    data = read(file)
    assert DATA.startswith(data)
    assert len(data) > len(DATA) - 2500
    assert file.cut_short


def test_a_gzip_that_lacks_only_its_trailer_is_whole_but_marked(found):
    for missing in range(1, 9):
        (file,) = found(PACKINGS["gzip"][:-missing])
        assert (read(file), file.cut_short) == (DATA, True)


def test_a_members_header_may_straddle_two_reads(found, monkeypatch):
    out = io.BytesIO()
    for part in (DATA[:300], DATA[300:600]):
        with gzip.GzipFile("a name", "wb", fileobj=out) as member:
            member.write(part)
    for size in range(1, 40):
        monkeypatch.setattr("gpugauge.importers.plumbing.files._PACKED_BLOCK_BYTES", size)
        (file,) = found(out.getvalue())
        assert (read(file), file.cut_short) == (DATA[:600], False)


def test_a_gzip_with_a_wrong_checksum_is_refused(found):
    with pytest.raises(InputError, match=r"named\.txt is damaged"):
        read(found(PACKINGS["gzip"][:-8] + bytes(8))[0])


def test_neighbours_are_the_files_of_the_same_folder(tmp_path, found):
    files = found(zipped({"a\\1": b"one", "a\\2": b"two", "b\\3": b"three"}))
    assert [(file.name, file.head) for file in files[0].neighbours()] == [
        (f"{tmp_path}/named.txt/a/2", b"two")
    ]
    (tmp_path / "other").write_bytes(b"other")
    assert [file.head for file in found(b"plain")[0].neighbours()] == [b"other"]


def test_a_file_that_is_reached_twice_is_found_once(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    (tmp_path / "latest").symlink_to("a")
    (tmp_path / "loop").symlink_to(".")
    assert [file.named for file in find_files([tmp_path, tmp_path / "a"])] == [True]


def test_a_pipe_is_refused_without_waiting_on_it(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert find_files([tmp_path]) == []
    with pytest.raises(InputError, match="is a pipe"):
        find_files([tmp_path / "pipe"])


def test_a_bomb_is_refused_soon_after_the_allowance_however_large_it_is(found):
    bomb = gzip.compress(bytes(1 << 24)) * 1000
    given_bytes = 0
    with pytest.raises(InputError, match="over 400 times its size"), found(bomb)[0].open() as stream:
        while block := stream.read(1 << 20):
            given_bytes += len(block)
    assert ALLOWANCE_BYTES <= given_bytes < 3 * ALLOWANCE_BYTES


def test_small_bombs_in_one_zip_share_the_allowance(found):
    bomb = gzip.compress(bytes(1 << 24))
    files = found(zipped({f"{n}.gz": bomb for n in range(200)}))
    with pytest.raises(InputError, match="times its size"):
        read(files[0])


@pytest.mark.parametrize("name", ["../trace", "a/../../trace", "/tmp/trace", "C:\\trace", "..\\trace"])
def test_an_entry_that_points_outside_is_refused(found, name):
    with pytest.raises(InputError, match="points outside its folder"):
        found(zipped({name: b"x"}))


def test_entries_that_share_their_bytes_are_refused(found):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("trace", DATA)
        archive.filelist *= 50
    with pytest.raises(InputError, match="zip bomb"):
        found(out.getvalue())


def test_zips_that_cannot_be_read_say_why(found):
    with pytest.raises(InputError, match="cut short or damaged"):
        found(PACKINGS["zip"][:-200])
    with pytest.raises(InputError, match="zip method 12"):
        read(found(zipped({"trace": b"x"}, zipfile.ZIP_BZIP2))[0])


_SMALL = [gzip.compress(DATA[:99]), zipped({"a/b": DATA[:99], "c.gz": gzip.compress(DATA[:99])})]


@settings(derandomize=True, max_examples=400, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(_SMALL), st.randoms(use_true_random=True))
def test_damaged_archives_give_bytes_or_an_input_error(found, sample, chance):
    data = bytearray(sample)
    for _ in range(chance.randint(1, 3)):
        data[chance.randrange(4, len(data))] = chance.choice([0, 255, chance.randrange(256)])
    with contextlib.suppress(InputError):
        assert all(len(read(file)) < 100_000 for file in found(data))
