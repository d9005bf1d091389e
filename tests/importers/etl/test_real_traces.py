"""Real files, against the figures of an independent reader and against Windows' own account."""

import hashlib
import io
import json
import struct
import zipfile
from collections import Counter

import pytest

import gpugauge as gg
from gpugauge.importers.etl import buffers, records
from gpugauge.importers.etl.buffers import parse_header
from gpugauge.importers.plumbing.arrays import Memory
from tests.importers.etl.writer import read

STEAMVR = "etl/gpuvis_steamvr.etl.zip"
WITHOUT_GPU = [
    "etl/perfview_net452_x86_compressed.etl.zip",
    "etl/perfview_SelfDescribingSingleEvent.etl",
    "etl/perfview_smallEtlFile.etl",
    "etl/etlparser_AMSITrace.etl",
    "etl/tx_HTTP_Server_win7.etl",
]


@pytest.fixture(scope="module")
def expected(shared):
    return json.loads((shared / "traces/expected-etl.json").read_text())


@pytest.fixture(scope="module")
def steamvr(shared):
    return read(shared / "traces" / STEAMVR)


def unzipped(path):
    if path.suffix != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith(".etl")))


def busy_ms(result, column):
    total = Counter()
    for key, start, end in result.rows("work", column, "start_ns", "end_ns"):
        total[key] += (end - start) / 1000
    return total


@pytest.mark.parametrize("name", [STEAMVR, *WITHOUT_GPU])
def test_every_record_has_the_right_time_and_payload(shared, expected, name):
    data, damage, digest = unzipped(shared / "traces" / name), buffers.Damage(), hashlib.sha256()
    for chunk in buffers.read_chunks(io.BytesIO(data), parse_header(data, name), name, damage):
        found, memory = records.find_records(chunk, damage), Memory(chunk.data)
        starts = found.at + records.HEADER_BYTES[found.type]
        is_event = (found.type == records.EVENT[0]) | (found.type == records.EVENT[1])
        starts[is_event] = records.payload_starts(
            memory, found[is_event], memory.read(found.at[is_event] + 4, 2)
        )
        ticks = memory.read(found.at + records.TIME_AT[found.type], 8)
        for time, start, end in zip(ticks.tolist(), starts.tolist(), found.end.tolist(), strict=True):
            digest.update(struct.pack("<qI", time, end - start) + chunk.data.data[start:end])
    assert digest.hexdigest() == expected[name]["records_sha256"]


@pytest.mark.parametrize("name", [STEAMVR, *WITHOUT_GPU])
def test_info_counts_records_and_losses(cli, shared, expected, name):
    (source,) = cli("info", shared / "traces" / name, "--json").json()["sources"]
    assert (source["records"], source["lost"]) == (expected[name]["records"], expected[name]["events_lost"])
    assert source["complete"]


def test_engines_are_busy_from_running_to_the_interrupt(steamvr, expected):
    engines = expected[STEAMVR]["timeline"]["engines"]
    assert Counter(steamvr.rows("work", "queue")) == {
        (f"node {n}",): e["packets"] for n, e in engines.items()
    }
    wanted = {f"node {node}": engine["busy_ms"] for node, engine in engines.items()}
    assert busy_ms(steamvr, "queue") == pytest.approx(wanted, abs=1e-3)


def test_application_contexts_agree_with_the_running_time_that_windows_logs(steamvr, expected):
    contexts = expected[STEAMVR]["timeline"]["contexts"]
    logged = {
        int(h, 16): c["windows_scheduler_running_ms_event113"] for h, c in contexts.items() if c["pid"] != 4
    }
    measured = busy_ms(steamvr, "context")
    assert len(logged) == 7
    assert {context: measured[context] for context in logged} == pytest.approx(logged, rel=0.005)


def test_packets_keep_their_identity(steamvr, expected):
    first = expected[STEAMVR]["timeline"]["first_work_packets"]
    assert steamvr.rows("work", "context", "submission_id", "queue_sequence", "packet_type")[:3] == [
        (int(packet["context"], 16), packet["id"], packet["seq"], "client paging") for packet in first
    ]
    assert Counter(steamvr.rows("work", "preempted")) == {(False,): 2362, (True,): 25}
    times = steamvr.rows("work", "submit_ns", "queued_ns", "start_ns", "end_ns")
    assert all(list(each) == sorted(each) for each in times)


def test_the_packet_that_began_before_the_trace_is_counted_and_is_no_cause_for_warning(steamvr):
    assert steamvr.unpaired() == (1, 0)
    assert (steamvr.source.warnings, steamvr.source.flags) == ([], [])


def test_presents_flips_and_vsyncs(steamvr, expected):
    timeline = expected[STEAMVR]["timeline"]
    presents = timeline["present_184_by_pid"] | timeline["mpo_flip_252_by_pid"]
    assert Counter(steamvr.rows("frames", "pid")) == {(int(pid),): p["count"] for pid, p in presents.items()}
    assert Counter(steamvr.rows("telemetry", "name", "value")) == {("vsync", 0): 309, ("vsync", 1): 129}
    shown = [row for row in steamvr.rows("frames", "pid", "end_ns", "display_ns") if row[2] is not None]
    assert len(shown) == 332
    assert all(pid == 1072 and 0 < display - end < 2 * 16_667 for pid, end, display in shown)


def test_frames_account_for_the_time_of_their_packets(steamvr):
    in_packets = busy_ms(steamvr, "frame")
    known = {id: busy / 1000 for id, busy in steamvr.rows("frames", "id", "gpu_busy_ns") if busy is not None}
    assert len(known) == 849 - 7  # all but each stream's first
    assert known == pytest.approx({id: in_packets[id] for id in known})


def test_summary_gives_each_process_its_time(cli, shared, expected):
    summary = cli("summary", shared / "traces" / STEAMVR, "--json").json()
    timeline = expected[STEAMVR]["timeline"]
    assert summary["work_count"] == 2387
    assert summary["devices"][0]["busy_ns"] / 1e6 == pytest.approx(timeline["any_engine_busy_ms"], abs=1e-3)
    busy = {str(process["pid"]): process["busy_ns"] / 1e6 for process in summary["processes"]}
    assert busy == pytest.approx(timeline["process_busy_ms"], abs=1e-3)
    assert {process["pid"]: process["frames"] for process in summary["processes"]}[14808] == 194


def test_open_reads_the_zip(shared):
    assert len(gg.open(shared / "traces" / STEAMVR).table("work")) == 2387


def test_process_names_come_from_kernel_events(shared):
    names = {
        process.pid: process.name for process in read(shared / "traces" / WITHOUT_GPU[0]).source.processes
    }
    assert (names[0], names[4]) == ("Idle", "System")
    assert {"PerfView.exe", "svchost.exe", "dwm.exe"} <= set(names.values())


def test_summary_without_gpu_events_says_how_to_record_them(cli, shared):
    done = cli("summary", shared / "traces" / WITHOUT_GPU[0])
    assert (done.status, done.out) == (2, "")
    message = " ".join(done.err.split())
    assert "168,298 events, but none from the GPU scheduler" in message
    assert "wpr -start GPU -filemode" in message


def test_a_windows_7_trace_is_named_as_one(shared):
    assert "Windows 7" in read(shared / "traces" / WITHOUT_GPU[4]).source.no_work_reason


def test_half_of_the_file_gives_the_same_packets_within_its_window(shared, steamvr, tmp_path):
    data = unzipped(shared / "traces" / STEAMVR)
    (tmp_path / "half.etl").write_bytes(data[: len(data) // 2 + 1234])
    half = read(tmp_path / "half.etl")
    until = half.source.window_end_ns / 1000

    def within(result):
        return [row for row in result.rows("work", "pid", "queue", "start_ns", "end_ns") if row[3] <= until]

    assert within(half) == within(steamvr)
    assert len(within(half)) > 1000
    assert not half.source.complete
