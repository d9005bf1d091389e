"""Truncated and damaged files give what is whole."""

import gzip
import struct

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpugauge.model.errors import InputError
from gpugauge.model.tables import SCHEMAS, conform
from tests.importers.etl import container
from tests.importers.etl.writer import KERNEL, Trace, busy_game

BUFFER = 4096
PLAIN, PACKED = busy_game().bytes(), busy_game(compression=3).bytes()
SMALL = [busy_game(frames=4, buffer_bytes=2048, compression=method).bytes() for method in (None, 3)]


def patched(data, at, layout, *values):
    data = bytearray(data)
    struct.pack_into(layout, data, at, *values)
    return data


def buffer_offsets(data):
    offsets = [0]
    while (following := offsets[-1] + struct.unpack_from("<I", data, offsets[-1])[0]) < len(data):
        offsets.append(following)
    return offsets


def packets(result):
    return set(result.rows("work", "queued_ns", "end_ns"))


@pytest.mark.parametrize("data", [PLAIN, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize("into_buffer", [0, 30, 500])
def test_a_truncated_file_gives_its_whole_records(read, data, into_buffer):
    at = buffer_offsets(data)[14]
    whole, cut = read(data), read(data[: at + into_buffer])
    assert set() < packets(cut) < packets(whole)
    assert not cut.source.complete
    assert "truncated" in cut.source.warnings[0]
    assert f"{cut.source.records} whole records" in cut.source.warnings[0]
    assert (cut.source.records > read(data[:at]).source.records) == (into_buffer == 500)


def test_a_truncated_file_claims_no_idle_time_or_long_frame_where_a_cpu_is_missing(read):
    cut = read(PLAIN[: 14 * BUFFER])
    assert cut.source.window_end_ns / 1000 < max(end for (end,) in cut.rows("work", "end_ns"))
    assert {end - start for start, end in cut.rows("frames", "start_ns", "end_ns") if start} == {1000}


def test_a_wrapped_circular_file_is_whole_from_where_every_cpu_is(read):
    result = read(busy_game(circular=True, overwritten=6))
    since = result.source.window_start_ns / 1000
    assert since > min(queued for queued, _ in packets(result))
    assert {p for p in packets(read(PLAIN)) if p[0] >= since} <= packets(result)
    assert result.source.complete


def test_a_truncated_gzip_is_a_truncated_trace(cli, tmp_path):
    (tmp_path / "cut.etl.gz").write_bytes(gzip.compress(PLAIN)[:-2000])
    summary = cli("summary", tmp_path / "cut.etl.gz", "--json").json()
    assert 0 < summary["work_count"] < 120
    assert "truncated" in " ".join(summary["warnings"])


@pytest.mark.parametrize("data", [PLAIN, PACKED], ids=["plain", "packed"])
@pytest.mark.parametrize("field", [0x00, 0x30], ids=["stored", "filled"])
@pytest.mark.parametrize("size", [0, 8, 2 * BUFFER, 0xFFFF_FFFF])
def test_a_bad_buffer_size_costs_only_that_buffer(read, data, field, size):
    start, end = buffer_offsets(data)[5:7]
    source = read(patched(data, start + field, "<I", size)).source
    assert source.records == read(data[:start] + data[end:]).source.records
    assert f"damaged in 1 place: {end - start:,} bytes" in source.warnings[0]
    assert not source.complete


def test_a_buffer_that_does_not_unpack_is_skipped(read):
    start, end = buffer_offsets(PACKED)[5:7]
    source = read(patched(PACKED, start + 72, "<IH", 0xFFFF_FFFF, 0xFFF8)).source
    assert source.records == read(PACKED[:start] + PACKED[end:]).source.records
    assert source.details["damaged_buffers"] == 1


@pytest.mark.parametrize("size", [0, 8, 0xFFF0])
def test_a_bad_record_size_costs_only_the_rest_of_its_buffer(read, size):
    source = read(patched(PLAIN, 5 * BUFFER + 72, "<H", size)).source
    assert source.records == read(PLAIN[: 5 * BUFFER] + PLAIN[6 * BUFFER :]).source.records
    assert "damaged in 1 place" in source.warnings[0]


def test_zeros_after_the_last_buffer_are_no_damage(read):
    source = read(PLAIN + bytes(3 << 20)).source
    assert (source.complete, source.warnings) == (True, [])


def test_short_payloads_bad_extended_data_and_wild_times_are_counted(read):
    trace, context = Trace(cpus=1), KERNEL + 0x100
    trace.select(1, context, node=0)
    trace.event(10, 175, 1, "PP", context, context)
    trace.dma_start(20, context, id=1, extended=[b"x"])
    trace.records[-1] = (20, 0, bytes(patched(trace.records[-1][2], 80, "<HHH", 0, 6, 1)))
    for us, error_ticks in [(100, 1 << 32), (300, 1 << 60)]:
        trace.packet(us, us + 50, context)
        wild = patched(trace.records[-2][2], 16, "<q", container.ORIGIN + error_ticks)
        trace.records[-2] = (us + 50, 0, bytes(wild))
    trace.packet(500, 600, context)
    result = read(trace)
    assert packets(result) == {(500, 600)}
    assert "4 damaged GPU events" in result.source.warnings[0]
    assert result.source.window_end_ns == 600_000


def test_a_file_cut_inside_its_header_is_refused(read):
    with pytest.raises(InputError, match="inside its logfile header"):
        read(PLAIN[:200])


def test_a_few_bytes_cannot_claim_a_huge_buffer(read):
    session = container.Session(buffer_bytes=16 << 20, compression=3)
    bomb = struct.pack("<I44xIH18x", 88, 16 << 20, 0x60) + struct.pack(
        "<IBHBBHI", 1 << 30, 0, 7, 15, 255, 0, 1 << 23
    )
    source = read(session.first_buffer(1) + (bomb + b"\0") * 20_000).source
    assert (source.records, source.complete) == (1, False)


@settings(max_examples=300, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    data=st.sampled_from(SMALL),
    patches=st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=8)), min_size=1, max_size=30),
    kept=st.floats(0, 2),
)
def test_damaged_bytes_give_rows_or_an_input_error(read, data, patches, kept):
    data = bytearray(data)
    for place, patch in patches:
        at = int(place * len(data))
        data[at : at + len(patch)] = patch
    try:
        result = read(data[: int(kept * len(data))])
    except InputError:
        return
    for table, parts in result.tables.items():
        for part in parts:
            conform(part, SCHEMAS[table]).validate(full=True)
    assert all(start <= end for start, end in result.rows("work", "start_ns", "end_ns"))
