"""Traces that the profilers themselves wrote."""

import gzip
import json
from collections import Counter
from decimal import Decimal

import pytest

import gpugauge as gg
from tests.importers.profiler_files import contents, opened, rows

FIGURES = ("work_count", "span_ns", "busy_ns", "comm_ns", "overlap_ns")
# The reference figures for this file leave its kernels unnamed, and so miss its 1,310 RCCL kernels.
ROCPROF_JSON = "rocprof/v3_908_results.json.gz"


@pytest.fixture
def traces(shared):
    return shared / "traces"


@pytest.mark.parametrize("profiler", ["kineto", "nsys", "rocprof", "presentmon"])
def test_the_summary_has_every_reference_figure(cli, traces, profiler):
    reference = json.loads((traces / "expected.json").read_text())
    names = [name for name in reference if name.startswith(profiler)]
    assert names
    for name in names:
        summary, expected = cli("summary", traces / name, "--json").json(), reference[name]
        if profiler == "presentmon":
            assert {str(row["pid"]): row["frames"] for row in summary["processes"]} == expected[
                "frames_by_pid"
            ]
            continue
        figures = FIGURES[:3] if name == ROCPROF_JSON else FIGURES
        assert summary["work_count"] == expected["work_count"], name
        assert [[device[figure] for figure in figures] for device in summary["devices"]] == [
            [device[figure] for figure in figures] for device in expected["devices"]
        ], name


def test_rocprof_json_names_its_kernels_and_its_gpu(traces):
    capture = gg.open(traces / ROCPROF_JSON)
    names = Counter(capture.table("work")["name"].to_pylist())
    assert names["ncclDevKernel_Generic_1(ncclDevKernelArgsStorage<4096ul>)"] == 1310
    (source,) = capture.sources
    assert [device.name for device in source.devices] == ["AMD Instinct MI350X"]
    assert "max_steps" not in repr(source)


@pytest.mark.parametrize("name", ["amd_mi250_minitoy", "graph_replay_vllm_decode", "nvidia_multirank/rank-1"])
def test_every_kineto_time_is_what_decimal_arithmetic_gives(traces, name):
    path = traces / "kineto" / f"{name}.json.gz"
    document = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)
    base_ns = document.get("baseTimeNanoseconds", 0)
    events = [(event.get("cat"), event) for event in document["traceEvents"]]
    launched = {e["args"]["correlation"]: e["ts"] for category, e in events if category == "cuda_runtime"}
    expected = [
        tuple(
            int(us * 1000) + base_ns
            for us in (launched[e["args"]["correlation"]], e["ts"], e["ts"] + e["dur"])
        )
        for category, e in events
        if category in ("kernel", "gpu_memcpy", "gpu_memset")
    ]
    capture = gg.open(path)
    origin_ns = capture.sources[0].clock.origin_unix_ns
    found = [
        tuple(origin_ns + ns for ns in row) for row in rows(capture, "work", "submit_ns start_ns end_ns")
    ]
    assert sorted(found) == sorted(expected)


def test_a_trace_from_2021_has_steps_scopes_and_operators(traces):
    capture = gg.open(traces / "kineto" / "nvidia_2021_oldcats_resnet50.json.gz")
    work = rows(capture, "work", "frame scope op queue")
    assert Counter(frame for frame, *_ in work) == dict.fromkeys(range(6), 9258 // 6)
    assert {scope for _, scope, *_ in work} == {
        None,
        "Optimizer.step#SGD.step",
        "Optimizer.zero_grad#SGD.zero_grad",
    }
    assert all(op.startswith("aten::") and queue.startswith("stream ") for *_, op, queue in work)


def test_nsys_graph_launches_are_work_and_the_environment_is_left_behind(traces):
    capture = gg.open(traces / "nsys" / "nsight-2025.5.2.sqlite")
    assert Counter(rows(capture, "work", "kind")) == {("kernel",): 3, ("graph",): 2, ("copy",): 1}
    (source,) = capture.sources
    assert source.devices[0].uuid == "GPU-b15c2a57-42ed-1d24-2c84-067081698645"
    assert "PATH=" not in repr(source) and "/tmp" not in repr(source)


def test_rocprof_kernels_find_their_calls_in_the_file_beside_them(traces):
    work = gg.open(traces / "rocprof" / "v3_decode_kernel_trace.csv").table("work")
    assert len(work) - work["submit_ns"].null_count == 27


def test_times_that_a_spreadsheet_ruined_are_refused(cli, traces):
    done = cli("summary", traces / "rocprof" / "ruined_by_spreadsheet.csv")
    assert done.status == 2 and "spreadsheet" in done.err and "8.1097E+14" in done.err


def test_presentmons_three_column_sets_agree(traces):
    def frames(version):
        capture = gg.open(traces / "presentmon" / f"case0_{version}.csv")
        found = rows(
            capture, "frames", "pid stream start_ns end_ns cpu_wait_ns gpu_busy_ns display_ns dropped"
        )
        return [(pid, chain, None if start is None else end - start, wait, busy or 0,
                 shown and shown - end, dropped)
                for pid, chain, start, end, wait, busy, shown, dropped in found]  # fmt: skip

    assert frames("current") == frames("v2")
    # Version 1 does not say when the first frame of each of the ten swap chains began.
    assert len(set(frames("v2")) - set(frames("v1"))) <= 10


def test_presentmon_saved_by_a_european_spreadsheet(traces, tmp_path):
    path = traces / "presentmon" / "case0_current.csv"
    saved = path.read_text(encoding="utf-8-sig").replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    assert contents(opened(tmp_path, saved.encode("utf-16"))) == contents(gg.open(path))
