"""The container: header types, pointer widths, extended data, clocks, order and compression."""

import random

import pytest

from gpugauge.importers import spool
from gpugauge.importers.etl import buffers, presents, scan, xpress
from gpugauge.importers.formats import FORMATS
from gpugauge.model.errors import InputError
from tests.importers.etl import container
from tests.importers.etl.writer import DXGKRNL, KERNEL, Trace, busy_game

CONTEXT = KERNEL + 0x100
COLUMNS = ("queue", "pid", "frame", "submit_ns", "queued_ns", "start_ns", "end_ns")


def timeline(result):
    frames = result.rows(
        "frames", "start_ns", "end_ns", "gpu_busy_ns", "display_ns", "cpu_wait_ns", "displayed_for_ns", "id"
    )
    return (
        sorted(result.rows("work", *COLUMNS), key=lambda row: row[-3:]),
        frames,
        result.rows("telemetry", "time_ns"),
        result.source.processes,
    )


def test_only_traces_are_recognised():
    assert FORMATS["etl"].recognises(Trace().bytes())
    assert not any(
        map(FORMATS["etl"].recognises, [b"", bytes(4096), b"\xff" * 4096, b'{"traceEvents": []}' * 40])
    )


@pytest.mark.parametrize("wide", [False, True])
def test_every_header_type_is_counted_and_passed(read, wide):
    trace, ticks = Trace(cpus=1), container.ORIGIN
    for record in (
        container.system_record(ticks, 5, 1, b"abc", wide),
        container.compact_record(ticks, 5, 1, b"abcde", wide),
        container.perfinfo_record(ticks, 5, 1, b"", wide),
        container.classic_record(ticks, b"abcdefghi", wide),
        container.instance_record(ticks, b"a", wide),
        container.message_record(b"formatted later"),
    ):
        trace.add(1, record)
    trace.packet(10, 30, CONTEXT)
    result = read(trace)
    assert (result.source.records, result.source.complete) == (1 + 6 + 3, True)
    assert result.rows("work", "start_ns", "end_ns") == [(10, 30)]


@pytest.mark.parametrize(
    "options",
    [
        {"wide": False},
        {"clock": 2, "counter_hz": 1_818_300},
        {"clock": 3, "cpu_mhz": 4700},
        {"compression": 3},
        {"buffer_bytes": 1 << 20},
        {"buffer_bytes": 1024, "cpus": 300},
    ],
    ids=str,
)
def test_how_a_trace_was_recorded_does_not_change_its_timeline(read, options):
    plain = timeline(read(busy_game()))
    assert len(plain[0]) == 120
    assert timeline(read(busy_game(**options))) == plain


def test_pointer_width_is_each_records_own(read):
    trace = Trace()
    trace.packet(10, 20, CONTEXT)
    trace.wide = False
    trace.packet(30, 40, 0x8000_0200)
    assert read(trace).rows("work", "context") == [(CONTEXT,), (0x8000_0200,)]


def test_ticks_stay_exact_after_months_at_an_odd_frequency(read):
    trace, late_us = Trace(counter_hz=3_119_142), 200 * 86_400 * 10**6
    trace.packet(late_us, late_us + 10**6, CONTEXT)
    (work,) = read(trace).tables["work"]
    assert work["start_ns"].to_pylist() == [late_us * 1000]


def test_extended_data_is_passed_over(read):
    trace = Trace()
    trace.dma_start(10, CONTEXT, 7, extended=[bytes(16), b"\xff" * 45])
    trace.dma_end(30, CONTEXT, 7, extended=[b"stack"])
    assert read(trace).rows("work", "context", "submission_id") == [(CONTEXT, 7)]


def test_payloads_that_look_like_records_are_not_counted(read):
    trace, choose = Trace(), random.Random(1).choice
    inner = container.padded(container.perfinfo_record(container.ORIGIN, 5, 1, b""))
    # The second decoy claims to end exactly where the next real record begins.
    decoys = [inner * 3 + bytes(8), inner, container.message_record(bytes(200))[:16], b""]
    for us in range(500):
        trace.add(us, container.event_record(container.ORIGIN, DXGKRNL, 1, 0, choose(decoys)))
    source = read(trace).source
    assert (source.records, source.complete) == (501, True)


def test_an_end_marker_inside_the_filled_bytes_ends_the_buffer(read):
    session = container.Session()
    body = container.padded(container.classic_record(container.ORIGIN, b"x")) + b"\xff" * 64
    source = read(session.first_buffer(2) + session.buffer(0, body)).source
    assert (source.records, source.complete) == (2, True)


@pytest.mark.parametrize("slice_rows", [16, 200])
def test_small_chunks_and_slices_give_the_same_timeline(read, monkeypatch, slice_rows):
    trace = busy_game()
    trace.dma_start(1500, CONTEXT, 1, cpu=9)  # an idle CPU, whose buffer is written last
    trace.dma_end(38_800, CONTEXT, 1)
    whole = read(trace)
    monkeypatch.setattr(buffers, "CHUNK_BYTES", 2048)
    monkeypatch.setattr(scan, "SLICE_ROWS", slice_rows)
    monkeypatch.setattr(spool, "ROWS_PER_SAMPLE", 4)
    monkeypatch.setattr(presents, "MARGIN_NS", 2_500_000)
    sliced = read(trace)
    assert len(sliced.tables["work"]) > 2
    assert timeline(sliced) == timeline(whole)
    assert sliced.source == whole.source


def test_the_header_describes_the_machine_and_the_losses(read):
    source = read(busy_game(frames=1, events_lost=12, buffers_lost=1)).source
    assert (source.os, source.cores, source.lost) == ("Windows 10.0.22631", 4, 12)
    assert source.clock.origin_unix_ns == 1_577_836_800 * 10**9
    assert "lost 1 buffer " in source.warnings[0]


def test_an_unknown_clock_is_named(read):
    with pytest.raises(InputError, match="clock type 7"):
        read(Trace(clock=7))


@pytest.mark.parametrize(
    ("number", "name"), [(2, "LZNT1"), (4, "Huffman"), (9, r"unknown method \(number 9")]
)
def test_other_compression_is_named(read, number, name):
    with pytest.raises(InputError, match=name):
        read(busy_game(frames=1, compression=number))


@pytest.mark.parametrize("run", [0, 40_000, 70_000])
def test_xpress_unpacks_matches_of_every_length(run):
    noise = random.Random(run).randbytes(400)
    data = b"".join(noise[:length] + bytes([length % 251]) for length in range(0, 400, 7)) + b"ab" * (
        run // 2
    )
    assert xpress.decompress(container.xpress(data), len(data)) == data
