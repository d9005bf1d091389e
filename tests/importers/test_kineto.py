import json

import pytest
from hypothesis import given, settings

from gpugauge.importers.formats import format_of
from gpugauge.importers.plumbing import json_stream
from gpugauge.model.errors import InputError
from tests.importers.profiler_files import (
    contents,
    damaged,
    event,
    gives_rows_or_an_input_error,
    kernel,
    kineto,
    launch,
    opened,
    rows,
)

AUTOGRAD = 11
EVENTS = [
    event("user_annotation", "ProfilerStep#3", 100, 100),
    event("user_annotation", "train", 101, 90),
    event("user_annotation", "forward", 102, 20),
    event("user_annotation", "backward", 130, 61),
    event("cpu_op", "aten::linear", 103, 15, grid="grid(8,)", nested=[{"a": 1}, {"b": "},{"}]),
    event("cpu_op", "aten::addmm", 104, 10),
    event("cpu_op", "aten::mm", 140, 10, tid=AUTOGRAD),
    launch(105, 1),
    launch(141, 2, tid=AUTOGRAD),
    launch(195, 3, "cudaGraphLaunch"),
    kernel("gemm", 110.001, 5.5, 1, grid=[4, 2, 1], block=[128, 1, 1], **{"registers per thread": 32}),
    kernel("gemm_backward", 150, 10, 2),
    kernel("node_a", 210, 10, 3),
    kernel("node_b", 215, 10, 3),
    kernel("Memcpy HtoD (Pinned -> Device)", 230, 1, 99, cat="gpu_memcpy", bytes=4096),
    kernel("forward", 110, 6, 1, cat="gpu_user_annotation"),
    kernel("Stream Sync", 110, 90, 4, cat="cuda_sync"),
    {"ph": "s", "id": 1, "pid": 10, "tid": 10, "ts": 105, "cat": "ac2g", "name": "ac2g"},
    {"ph": "i", "cat": "kernel", "name": "an instant", "pid": 0, "tid": 7, "ts": 120},
    {"ph": "M", "name": "process_name", "pid": 10, "tid": 0, "args": {"name": "python3"}},
]
HEADER = {
    "deviceProperties": [{"id": 0, "name": "H100"}, {"id": 1, "name": "unused"}],
    "distributedInfo": {"rank": 3, "world_size": 8},
    "baseTimeNanoseconds": 1_700_000_000_000_000_000,
    "traceName": "/home/someone/trace.json",
}
CLEAN = kineto(EVENTS, **HEADER)


def test_work_gets_its_launch_scope_operator_and_step(tmp_path):
    capture = opened(tmp_path, CLEAN)
    assert rows(capture, "work", "name thread submit_ns start_ns end_ns scope op frame") == [
        ("gemm", 10, 5000, 10_001, 15_501, "train/forward", "aten::addmm", 0),
        ("gemm_backward", AUTOGRAD, 41_000, 50_000, 60_000, "train/backward", "aten::mm", 0),
        ("node_a", 10, 95_000, 110_000, 120_000, None, None, 0),
        ("node_b", 10, 95_000, 115_000, 125_000, None, None, 0),
        ("Memcpy HtoD (Pinned -> Device)", None, None, 130_000, 131_000, None, None, None),
    ]
    assert rows(capture, "frames", "stream start_ns end_ns gpu_busy_ns") == [("steps", 0, 100_000, 30_500)]
    assert rows(capture, "scopes", "path") == [("train",), ("train/forward",), ("train/backward",)]
    assert len(capture.table("calls")) == 3


def test_work_keeps_its_details(tmp_path):
    first, *_, last = rows(opened(tmp_path, CLEAN), "work", "kind queue pid grid registers bytes direction")
    assert first == ("kernel", "stream 7", 10, [4, 2, 1], 32, None, None)
    assert last == ("copy", "stream 7", 10, None, None, 4096, "HtoD")


def test_the_source_describes_the_job(tmp_path):
    (source,) = opened(tmp_path, CLEAN).sources
    assert (source.rank, source.world_size, source.program, source.records) == (3, 8, "python3", len(EVENTS))
    assert [(device.name, device.vendor) for device in source.devices] == [("H100", "NVIDIA")]
    assert source.clock.origin_unix_ns == 1_700_000_000_000_100_000
    assert (source.window_start_ns, source.window_end_ns) == (10_001, 131_000)
    assert "someone" not in repr(source)


def test_epoch_microseconds_keep_their_nanoseconds(tmp_path):
    text = kineto([kernel("a", "A", 0.001, 1), kernel("b", "B", 0.002, 2)])
    capture = opened(
        tmp_path, text.replace('"A"', "1712867402348256.001").replace('"B"', "1712867402348256.004")
    )
    assert rows(capture, "work", "start_ns end_ns") == [(0, 1), (3, 5)]
    assert capture.sources[0].clock.origin_unix_ns == 1712867402348256001


def test_collectives_keep_group_and_sequence_but_sends_have_no_sequence(tmp_path):
    def collective(name, ts):
        return kernel("nccl", ts, 1, ts, **{"Collective name": name, "Process Group Name": "2", "Seq": 41})

    capture = opened(
        tmp_path, kineto([collective("allreduce", 1), collective("send", 2), kernel("k", 3, 1, 3)])
    )
    assert rows(capture, "work", "collective_group collective_sequence") == [
        ("2", 41),
        ("2", None),
        (None, None),
    ]


def test_a_launch_that_two_processes_could_have_made_is_unknown(tmp_path):
    events = [
        launch(1, 1),
        launch(2, 1, pid=20),
        launch(3, 2, pid=20),
        kernel("a", 9, 1, 1),
        kernel("b", 11, 1, 2),
    ]
    assert rows(opened(tmp_path, kineto(events)), "work", "pid submit_ns") == [(None, None), (20, 2000)]


def test_records_without_valid_times_are_counted_as_lost(tmp_path):
    now = 1_700_000_000_000_000
    times = [(now, 1), (0, 0), (now, -5), (None, 1), (now, None), (float("nan"), 1)]
    capture = opened(tmp_path, kineto([kernel("k", ts, dur, 1) for ts, dur in times]))
    assert rows(capture, "work", "start_ns end_ns") == [(0, 1000)]
    assert capture.sources[0].lost == 5 and "5 are GPU work" in capture.sources[0].warnings[0]


def test_a_trace_of_the_cpu_alone_says_how_to_record_the_gpu(tmp_path):
    assert "ProfilerActivity.CUDA" in opened(tmp_path, kineto(EVENTS[:6])).sources[0].no_work_reason


def test_device_events_of_an_unknown_kind_are_named(tmp_path):
    capture = opened(tmp_path, kineto([*EVENTS[:6], kernel("k", 1, 1, 1, cat="npu_task")]))
    assert "were not read: npu_task" in capture.sources[0].no_work_reason


def test_copies_tell_whether_their_host_memory_is_pageable(tmp_path):
    names = ["HtoD (Pageable -> Device)", "DtoH (Device -> Pinned)", "HtoD (Host -> Device)"]
    copies = [kernel(f"Memcpy {name}", at, 1, at, cat="gpu_memcpy") for at, name in enumerate(names)]
    assert rows(opened(tmp_path, kineto(copies)), "work", "pageable") == [(True,), (False,), (None,)]


def test_mtia_has_kernels_and_copies(tmp_path):
    def on_device(name, ts, **args):
        return event("mtia_ccp_events", name, ts, 4, pid=9, tid=4, stream=1, **args)

    events = [
        event("mtia_runtime", "runFunction", 0, 1, correlation=1),
        on_device("add", 10, correlation=1),
        on_device("dma_request", 20, direction="DEVICE_TO_HOST", size=16),
        on_device("event_wait", 30),
    ]
    assert rows(opened(tmp_path, kineto(events)), "work", "kind device submit_ns direction bytes") == [
        ("kernel", 9, 0, None, None),
        ("copy", 9, None, "DtoH", 16),
    ]


@pytest.mark.parametrize("label", ["[TP0{rank}-DP00] {pid}", "rank{rank}_{pid}", "{pid}_{rank}"])
def test_merged_ranks_become_a_source_each(tmp_path, label):
    merged = [{**each, "pid": label.format(rank=rank, pid=each["pid"])} for rank in (2, 5) for each in EVENTS]
    capture = opened(tmp_path, kineto(merged, **HEADER))
    assert [source.rank for source in capture.sources] == [2, 5]
    assert contents(capture)["work"] == 2 * contents(opened(tmp_path, CLEAN, "one"))["work"]
    assert len(capture.summary().devices) == 2


def test_merged_ranks_with_shifted_pids_keep_their_gpus_apart(tmp_path):
    events = [kernel("k", 0, 5, 1), {**kernel("k", 1, 5, 2), "pid": 1_000_000}]
    assert rows(opened(tmp_path, kineto(events)), "work", "device") == [(0,), (1,)]


def test_amd_grids_count_blocks_whatever_launched_them(tmp_path):
    events = [
        launch(1, 1, "hipExtModuleLaunchKernel"),
        launch(2, 2, "hipLaunchKernel"),
        *(kernel("k", 10 * at, 1, at, grid=[1024, 2, 1], block=[256, 1, 1]) for at in (1, 2)),
    ]
    assert rows(opened(tmp_path, kineto(events)), "work", "grid") == [([4, 2, 1],), ([1024, 2, 1],)]


def test_rocm_transfer_kernels_are_copies_and_memsets(tmp_path):
    names = [
        "MEMORY_COPY_HOST_TO_DEVICE",
        "__amd_rocclr_copyBuffer",
        "__amd_rocclr_fillBufferAligned",
        "gemm",
    ]
    events = [launch(0, 1, "hipMemcpyAsync"), *(kernel(name, at, 1, at) for at, name in enumerate(names))]
    found = rows(opened(tmp_path, kineto(events)), "work", "kind direction")
    assert found == [("copy", "HtoD"), ("copy", None), ("memset", None), ("kernel", None)]


@pytest.mark.parametrize(
    ("call", "second_launch", "end_ns"),
    [("hipLaunchKernel", 2, 100_000), ("hipGraphLaunch", 1, 2 * 10**9), ("cudaLaunchKernel", 2, 2 * 10**9)],
)
def test_an_impossible_duration_on_amd_is_clipped_and_told(tmp_path, call, second_launch, end_ns):
    events = [launch(0, 1, call), kernel("late", 0, 2e6, 1), kernel("next", 100, 50, second_launch)]
    capture = opened(tmp_path, kineto(events))
    assert rows(capture, "work", "end_ns")[0] == (end_ns,)
    assert any("clipped" in warning for warning in capture.sources[0].warnings) == (end_ns == 100_000)


@pytest.mark.parametrize(("wait", "end_ns"), [(2, 230_000), (0, 2 * 10**9)])
def test_the_last_kernel_on_amd_cannot_outlast_a_later_wait_for_the_device(tmp_path, wait, end_ns):
    waiting = launch(130, wait, "hipDeviceSynchronize") | {"dur": 100}
    capture = opened(tmp_path, kineto([launch(0, 1, "hipLaunchKernel"), kernel("late", 0, 2e6, 1), waiting]))
    assert rows(capture, "work", "end_ns") == [(end_ns,)]


def reordered(value):
    return {key: reordered(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


FORMS = {
    "compact": json.dumps(json.loads(CLEAN), separators=(",", ":")),
    "indented with CRLF": json.dumps(json.loads(CLEAN), indent=4).replace("\n", "\r\n"),
    "reordered": json.dumps(reordered({**HEADER, "traceEvents": list(map(reordered, EVENTS))})),
    "bare array": json.dumps(EVENTS),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "a Windows path": CLEAN.replace("/home/someone/", "C:\\Users\\xavier\\"),
    "a bandwidth of inf": CLEAN.replace('"bytes": 4096', '"bytes": 4096, "GB/s": inf, "x": -nan, "y": N/A'),
    "a last comma": CLEAN.replace("}}]}", "}},]}"),
    "numbers as text": CLEAN.replace('"tid": 10', '"tid": "10"').replace('"ts": 150', '"ts": "150"'),
    "exponents": CLEAN.replace('"ts": 150', '"ts": 1.5e2').replace('"device": 0', '"device": 0.0'),
}


@pytest.fixture(params=[1 << 19, 300], ids=["one piece", "many pieces"])
def piece_size(request, monkeypatch):
    monkeypatch.setattr(json_stream, "PIECE_BYTES", request.param)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, piece_size, form):
    capture = opened(tmp_path, FORMS[form])
    assert contents(capture) == contents(opened(tmp_path, CLEAN, "clean"))
    assert capture.sources[0].warnings == []


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b"a\x01\tb\n", "a\x01\tb\n"),
        (b'say "hi', 'say "hi'),
        (b'{"a": "b", "c": [1]}, "]', '{"a": "b", "c": [1]}, "]'),
        (b"caf\xe9", "caf\ufffd"),
        (b"\\ud800x", "?x"),
        (b"\\ud83d\\ude00\x01", "😀\x01"),
    ],
)
def test_a_flawed_name_costs_nothing_else(tmp_path, piece_size, written, read):
    capture = opened(tmp_path, CLEAN.encode().replace(b"node_a", written))
    assert [name for (name,) in rows(capture, "work", "name")][:4] == [
        "gemm",
        "gemm_backward",
        read,
        "node_b",
    ]


@pytest.mark.parametrize("padding", ["", "\0" * 5000], ids=["bare", "padded with zeros"])
@pytest.mark.parametrize("before", [', {"ph": "X", "cat": "kernel", "name": "node_b"', "de_b"])
def test_a_trace_cut_short_gives_what_is_whole(tmp_path, piece_size, before, padding):
    capture = opened(tmp_path, CLEAN[: CLEAN.index(before)] + padding)
    (source,) = capture.sources
    assert len(capture.table("work")) == 3
    assert not source.complete and "cut short" in source.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace('"name": "node_b"', '"name" "node_b"'), "expected ':'.*node_b"),
        (CLEAN.replace('"dur": 5.5', '"dur": []'), "got `array`.*dur"),
        (CLEAN.replace('"ts": 150', '"ts": "soon"'), "ts should be a number.*soon"),
        (CLEAN.replace('"device": 0', '"device": 99999999999'), "no GPU gives"),
        (CLEAN + CLEAN, "more text follows"),
        ('{"traceEvents": [' + "[" * 100_000, "levels deep"),
        (CLEAN.replace('"grid(8,)"', "[" * 5000 + "]" * 5000), "levels deep"),
    ],
    ids=["syntax", "type", "time", "device", "two documents", "deep and open", "deep in an event"],
)
def test_damage_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, text)


def test_a_value_without_end_is_refused_before_it_fills_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "LONGEST_VALUE_BYTES", 1 << 20)
    with pytest.raises(InputError, match="more than 1 MiB"):
        opened(tmp_path, '{"traceEvents": [{"name": "' + "x" * (3 << 20))


def test_other_json_is_not_taken_for_a_trace():
    assert not format_of(b'{"schemaVersion": 1, "learning_rate": 0.1}')


@settings(derandomize=True, max_examples=250, deadline=None)
@given(damaged(CLEAN.encode()))
def test_damaged_bytes_give_rows_or_an_input_error(data):
    gives_rows_or_an_input_error("kineto", data)
