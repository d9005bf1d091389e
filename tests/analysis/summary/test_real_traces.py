"""The summary of real traces against figures that were worked out independently."""

import functools
import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from gpugauge.analysis.summary.build import summarise
from gpugauge.capture.writer import SourceWriter
from gpugauge.importing.opening import open_reader
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from tests.analysis.captures import MS, summary

ROCPROF_WITH_RCCL = "rocprof/v3_908_results.json.gz"
# What each trace is known to suffer from, the worst first. Anything more would be a false alarm.
FINDINGS = {
    "kineto/amd_mi250_minitoy.json.gz": ["idle_gaps", "launch_bound"],
    "kineto/graph_replay_vllm_decode.json.gz": [],
    "kineto/nvidia_2021_oldcats_resnet50.json.gz": ["no_tensor_cores", "launch_bound"],
    "kineto/nvidia_df_index_resolver.json.gz": ["launch_bound", "exposed_communication", "no_tensor_cores"],
    "kineto/nvidia_multirank": ["idle_gaps", "exposed_communication", "straggler"],
    "nsys/h100_2gpu_1s.sqlite": ["blocking_copies"],
    "nsys/nsight-2025.5.2.sqlite": [],
    "ftrace/amdgpu_steamvr.dat.gz": [],
}


@pytest.fixture(scope="module")
def real(shared):
    return functools.cache(lambda name: summarise(open_reader(shared / "traces" / name)))


def test_every_expected_figure(shared, real):
    expected = json.loads((shared / "traces" / "expected.json").read_text())
    # The reference counts no communication in this file, whose busiest kernel is RCCL's. See the next test.
    for figure in ("comm_ns", "overlap_ns"):
        del expected[ROCPROF_WITH_RCCL]["devices"][0][figure]
    for name, figures in expected.items():
        found = real(name)
        if "frames_by_pid" in figures:
            assert {str(p.pid): p.frames for p in found.processes} == figures["frames_by_pid"], name
            continue
        assert found.work_count == figures["work_count"], name
        for device, wanted in zip(found.devices, figures["devices"], strict=True):
            assert {figure: getattr(device, figure) for figure in wanted} == wanted, name


def test_rccl_kernels_are_communication(real):
    found = real(ROCPROF_WITH_RCCL)
    assert (found.work[0].short_name, found.work[0].count) == ("ncclDevKernel_Generic_1", 1_310)
    assert found.devices[0].comm_ns == found.work[0].total_ns == 4_158_756_678


@pytest.mark.parametrize("name", FINDINGS)
def test_no_false_alarms(real, name):
    assert [finding.kind for finding in real(name).findings] == FINDINGS[name]


def test_windows_engines_and_processes(shared, real):
    name = "etl/gpuvis_steamvr.etl.zip"
    expected = json.loads((shared / "traces" / "expected-etl.json").read_text())[name]["timeline"]
    found = real(name)
    assert found.devices[0].busy_ns / MS == pytest.approx(expected["any_engine_busy_ms"], abs=0.001)
    assert [round(queue.busy_ns / MS, 2) for queue in found.queues] == [433.62, 220.11, 3.69]
    busy_ms = {str(process.pid): process.busy_ns / MS for process in found.processes}
    assert busy_ms == pytest.approx(expected["process_busy_ms"], abs=0.001)
    # The two VR programs hold 90 and 45 frames a second; a window on the desktop hangs once for 354 ms.
    stutters = {stream.pid: stream.stutters for stream in found.frames}
    assert stutters[14808] == stutters[15524] == []
    assert (stutters[2092][0].time_ns // MS, stutters[2092][0].others[0].pid) == (354, 14808)


def test_the_real_straggler_is_the_same_when_a_hosts_clock_is_wrong(shared, real, tmp_path):
    reader = open_reader(shared / "traces" / "kineto/nvidia_multirank")
    for source in reader.sources:
        work = reader.table("work", ["name", "start_ns", "end_ns"], source.id)
        moved = {name: pc.add(work[name], source.rank * 7_654 * MS) for name in ("start_ns", "end_ns")}
        with SourceWriter(tmp_path, Source(rank=source.rank)) as writer:
            writer.write(Batch("work", pa.table({"name": work["name"], **moved})))
    found, as_recorded = summary(tmp_path), real("kineto/nvidia_multirank")
    assert found.straggler == as_recorded.straggler == 1
    assert [rank.kept_waiting_ns for rank in found.ranks] == [248_000, 32_017_000]
    assert as_recorded.missing_ranks == list(range(2, 128))
