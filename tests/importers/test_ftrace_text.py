import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpugauge as gg
from gpugauge.importers.ftrace_text import MAX_LINE_BYTES, read
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS, conform
from tests.importers.ftrace_files import as_text, job
from tests.importers.profiler_files import InMemory

EVENTS = job("new", 1, (1000, 2000, 9000)) + job("old", 2, (3000, 4000, 12_000), ring="sdma0")
EVENTS += job("amdgpu", 3, (5000, 6000, 15_000))
CLEAN = as_text(EVENTS)
WORK = [("gfx", 100, 1000, 8000), ("sdma0", 100, 3000, 11_000), ("gfx", 100, 8000, 14_000)]


@pytest.fixture
def opened(tmp_path):
    def write_and_open(data):
        (tmp_path / "trace.txt").write_bytes(data)
        return gg.open(tmp_path / "trace.txt")

    return write_and_open


def work(capture):
    rows = capture.table("work", ["queue", "pid", "start_ns", "end_ns"]).sort_by("end_ns")
    return [tuple(row.values()) for row in rows.to_pylist()]


FORMS = {
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "bom": CLEAN.decode().encode("utf-8-sig"),
    "utf-16": CLEAN.decode().replace("\n", "\r\n").encode("utf-16"),
    "no header": CLEAN.partition(b"\n")[2],
    "blank lines and a title": b"My trace\n\n" + CLEAN.replace(b"\n", b"\n\n"),
    "microseconds": re.sub(rb"000: ", b": ", CLEAN),
    "no flags": CLEAN.replace(b" d.h1. ", b""),
    "latency format": re.sub(rb"\[00(\d)\] d", rb"  \1d", CLEAN),
    "hashed addresses": CLEAN.replace(b"0xffff8880", b"00000000"),
    "amdgpu from 6.17": CLEAN.replace(b"context=5, seqno=3", b"fence=5:3"),
    "a name that is not UTF-8": CLEAN.replace(b"game", b"g\xe4me"),
    "a job in a comment": CLEAN + b"#" + as_text(job("new", 9, (None, 1, None)), header=""),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_work(opened, form):
    capture = opened(FORMS[form])
    assert work(capture) == WORK
    assert (capture.sources[0].records, capture.sources[0].warnings) == (9, [])


def test_record_tgid_gives_threads_their_process(opened):
    capture = opened(as_text(EVENTS, process_of_thread={100: 200}))
    assert capture.table("work", ["pid", "thread"]).to_pylist()[0] == {"pid": 200, "thread": 100}
    assert [process.name for process in capture.sources[0].processes] == ["tmux: server-2"]


@pytest.mark.parametrize(("written", "window_start_ns", "lost"), [(9, 0, 0), (50, 8000, 41)])
def test_the_kernels_header_tells_whether_buffers_were_overwritten(opened, written, window_start_ns, lost):
    header = f"# tracer: nop\n#\n# entries-in-buffer/entries-written: 9/{written}   #P:16\n"
    source = opened(as_text(EVENTS, header)).sources[0]
    assert (source.window_start_ns, source.lost, source.cores) == (window_start_ns, lost, 16)


def test_losses_are_counted_and_otherwise_unknown(opened):
    assert opened(CLEAN).sources[0].lost is None
    source = opened(CLEAN + b"CPU:1 [LOST 12 EVENTS]\nCPU:2 [30 EVENTS DROPPED]\n").sources[0]
    assert source.lost == 42
    assert "dropped events at 2 places" in source.warnings[0]


def test_a_cut_line_is_left_out_with_a_warning(opened):
    capture = opened(CLEAN[:-12])
    assert work(capture) == WORK[:2]
    assert not capture.sources[0].complete
    assert "cut short" in capture.sources[0].warnings[0]


def test_addresses_that_the_kernel_hid_are_named(opened):
    capture = opened(re.sub(rb"fence=0x\w+", b"fence=(____ptrval____)", CLEAN))
    assert "1 drm_sched_job events were left out" in capture.sources[0].warnings[0]


def test_a_clock_that_counts_is_refused(opened):
    with pytest.raises(gg.InputError, match="counts, not seconds"):
        opened(re.sub(rb"0\.0+", b"", CLEAN))


def test_an_endless_line_is_refused(opened):
    with pytest.raises(gg.InputError, match="a line of over"):
        opened(CLEAN + b"x" * (MAX_LINE_BYTES + 1))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.randoms(use_true_random=True))
def test_damaged_text_gives_rows_or_an_input_error(random):
    data = bytearray(CLEAN)
    for _ in range(random.randint(1, 6)):
        at = random.randrange(len(data))
        data[at : at + random.randrange(4)] = random.choice(
            [b"", b"\n", b"\xff", b": ", b"9" * 18, b"\0", b"-"]
        )
    with contextlib.suppress(gg.InputError):
        for table, rows in read(InMemory(bytes(data)), Source()):
            assert table != "work" or all(
                row["start_ns"] <= row["end_ns"] for row in conform(rows, SCHEMAS[table]).to_pylist()
            )
