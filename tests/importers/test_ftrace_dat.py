import contextlib
import gzip
import io
import re
import shutil
import struct
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpugauge as gg
from gpugauge.importers.ftrace_dat import MAGIC, read_dat
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, conform
from tests.importers.ftrace_files import FORMATS, PAGE, as_dat, as_zlib_dat, job

T0 = 10**12
TIMES = [(T0 + n * 10**6, T0 + n * 10**6 + 10, T0 + n * 10**6 + 500) for n in range(300)]
TIMES.append((T0 + 10**10, T0 + 10**10 + 10, T0 + 10**10 + 500))  # too long a pause for a plain delta
EVENTS = [event for n, times in enumerate(TIMES) for event in job("new", n, times)]
SPANS = [(run - T0, end - T0) for _, run, end in TIMES]
needs_trace_cmd = pytest.mark.skipif(not shutil.which("trace-cmd"), reason="needs trace-cmd")


@pytest.fixture
def opened(tmp_path):
    def write_and_open(data):
        (tmp_path / "trace.dat").write_bytes(data)
        return gg.open(tmp_path / "trace.dat")

    return write_and_open


def spans(capture):
    return sorted(zip(*capture.table("work", ["start_ns", "end_ns"]).to_pydict().values(), strict=True))


def to_version_7(data, folder, compression):
    (folder / "6.dat").write_bytes(data)
    command = ["trace-cmd", "convert", "-i", "6.dat", "-o", "7.dat", "--file-version", "7"]
    done = subprocess.run(
        [*command, "--compression", compression], cwd=folder, capture_output=True, text=True
    )
    if "not supported" in done.stderr and compression == "zstd":
        return to_version_7(data, folder, "any")
    assert done.returncode == 0, done.stderr
    return (folder / "7.dat").read_bytes()


@pytest.fixture(scope="module")
def real(shared):
    return gzip.decompress((shared / "traces" / "ftrace" / "amdgpu_steamvr.dat.gz").read_bytes())


@pytest.mark.parametrize("options", [{}, {"order": ">"}, {"long_bytes": 4}, {"stamps": True}], ids=str)
def test_byte_orders_word_sizes_and_kinds_of_time(opened, options):
    assert spans(opened(as_dat(EVENTS, **options))) == SPANS


@needs_trace_cmd
@pytest.mark.parametrize("options", [{}, {"order": ">"}, {"stamps": True}], ids=str)
def test_trace_cmd_reads_the_same_events_from_the_files_that_these_tests_write(tmp_path, options):
    (tmp_path / "trace.dat").write_bytes(as_dat(EVENTS, **options))
    report = subprocess.run(
        ["trace-cmd", "report", "-t"], cwd=tmp_path, capture_output=True, text=True
    ).stdout
    found = [(int(s + ns), name) for s, ns, name in re.findall(r" (\d+)\.(\d{9}): (\w+):", report)]
    assert found == [(event.time_ns, event.name) for event in EVENTS]


def test_version_7_with_zlib(opened):
    assert spans(opened(as_zlib_dat(EVENTS))) == SPANS


@needs_trace_cmd
@pytest.mark.parametrize("compression", ["none", "zstd"])
def test_version_7_of_the_real_trace_equals_version_6_even_without_its_index(
    opened, real, tmp_path, compression
):
    expected = opened(real).table("work").drop_columns("source")
    data = to_version_7(real, tmp_path, compression)
    capture = opened(data)
    assert (capture.sources[0].details["file_version"], capture.sources[0].complete) == (7, True)
    assert capture.table("work").drop_columns("source") == expected

    cut = opened(data[:-200])
    assert spans(cut) == spans(capture)
    assert not cut.sources[0].complete
    assert "cut short" in cut.sources[0].warnings[0]


def test_a_cut_file_gives_what_is_whole_and_claims_no_idle_time_after_it(opened):
    capture = opened(as_dat(EVENTS)[: -PAGE - 100])
    found, source = spans(capture), capture.sources[0]
    assert 0 < len(found) < len(SPANS)
    assert found == SPANS[: len(found)]
    assert source.window_end_ns == found[-1][1]
    assert not source.complete
    assert f"{source.records:,} events that are whole" in source.warnings[0]


def test_a_page_with_a_wrong_length_is_left_out_and_counted(opened):
    data = bytearray(as_dat(EVENTS))
    struct.pack_into("<Q", data, len(data) - PAGE + 8, 1 << 20)
    capture = opened(data)
    assert set(spans(capture)) < set(SPANS)
    assert "1 damaged pages" in capture.sources[0].warnings[0]


def test_dropped_events_are_counted(opened):
    source = opened(as_dat(EVENTS, missed={(1, 2): 77})).sources[0]
    assert source.lost == 77
    assert "dropped events at 1 places" in source.warnings[0]


@pytest.mark.parametrize(("overrun", "window_start_ns"), [(0, 0), (9, 500)])
def test_a_quiet_cpu_that_lost_nothing_covers_the_whole_trace(opened, overrun, window_start_ns):
    stats = [(2, f"CPU: {cpu}\noverrun: {overrun}\nread events: 301\n\0".encode()) for cpu in range(3)]
    source = opened(as_dat(EVENTS, options=stats)).sources[0]
    assert (source.window_start_ns, source.lost) == (window_start_ns, 3 * overrun)


def test_option_8_may_be_a_table_from_thread_to_process(opened):
    capture = opened(as_dat(EVENTS, options=[(8, b"100 200\n9 9\n")]))
    assert capture.table("work", ["pid", "thread"]).to_pylist()[0] == {"pid": 200, "thread": 100}


def test_tsc_counts_are_converted_or_refused(opened):
    clock = (4, b"local global [x86-tsc]\n\0")
    with pytest.raises(gg.InputError, match=r"x86-tsc, does not count nanoseconds.*-C mono"):
        opened(as_dat(EVENTS, options=[clock]))
    halving = (14, struct.pack("<IIQ", 1 << 19, 20, 0))
    assert spans(opened(as_dat(EVENTS, options=[clock, halving]))) == [(s // 2, e // 2) for s, e in SPANS]


def test_a_ring_known_only_by_address_does_not_double_amdgpus_jobs(opened):
    by_address = ([("void *", "fence", "Q"), ("const char *", "name", "Q")], "")
    formats = FORMATS | {"drm_sched_job": by_address, "drm_run_job": by_address}
    old, amdgpu = job("old", 1, (0, 10, 50)), job("amdgpu", 1, (0, 10, 50))
    assert opened(as_dat(old, formats=formats)).table("work")["queue"].to_pylist() == ["ring at ffff1234"]
    assert opened(as_dat(old + amdgpu, formats=formats)).table("work")["queue"].to_pylist() == ["gfx"]


def test_an_event_of_an_unknown_version_is_named(opened):
    formats = FORMATS | {"drm_sched_job_done": ([("u64", "cookie", "Q")], "")}
    capture = opened(as_dat(EVENTS, formats=formats))
    assert spans(capture) == []
    assert "301 drm_sched_job_done events were left out" in capture.sources[0].warnings[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (as_zlib_dat(EVENTS, method="lz4"), "compressed with 'lz4'"),
        (MAGIC + b"8\0" + bytes(99), "version '8'"),
        (as_dat(EVENTS)[:500], "cut short or is damaged"),
        (as_dat(EVENTS)[:30] + b"\xff" * 8 + bytes(99), "claims 18,446,744"),
    ],
    ids=["compression", "version", "cut", "size"],
)
def test_what_cannot_be_read_is_named(opened, data, message):
    with pytest.raises(gg.InputError, match=rf"trace\.dat.*{message}"):
        opened(data)


_FEW = EVENTS[:30] + job("old", 1, (T0, T0 + 1, T0 + 2), ring="sdma")
SAMPLES = [as_dat(_FEW, options=[(2, b"CPU: 0\noverrun: 0\n")]), as_zlib_dat(_FEW)]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(SAMPLES), st.randoms(use_true_random=True), st.booleans())
def test_damaged_bytes_give_rows_or_an_input_error(sample, random, cut):
    data = bytearray(sample)
    for at in random.sample([at for at, byte in enumerate(sample) if byte], random.randint(1, 4)):
        data[at] = random.choice([0, 255, random.randrange(256)])
    stream = io.BytesIO(data[: random.randrange(len(data))] if cut else data)
    stream.seek(len(MAGIC))
    with contextlib.suppress(gg.InputError):
        for table, rows in read_dat(stream, Source()):
            work = conform(rows, SCHEMAS[table]).to_pydict()
            assert table != "work" or all(map(int.__le__, work["start_ns"], work["end_ns"]))
