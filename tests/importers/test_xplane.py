import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpugauge as gg
from gpugauge.importers.plumbing.arrays import padded
from gpugauge.importers.xplane import planes
from gpugauge.importers.xplane.protobuf import varint, varints
from gpugauge.model.errors import InputError
from tests.importers.profiler_files import contents, damaged, gives_rows_or_an_input_error, opened, rows
from tests.importers.xplane_files import Hlo, Ref, XSpace, space

US = 10**6
SHAPE = Ref("regs:32 static_shared:16 dynamic_shared:1024 grid:66,2,1 block:384,1,1 occ_pct:18.75")
XLA = {"tf_op": Ref("XlaModule:"), "hlo_module": Ref("jit_step"), "program_id": 7, "occupancy": 0.5}
REPLAYED = {**XLA, "correlation_id": 3, "hlo_op": Ref("command_buffer_1"), "cuda_graph_id": 12}
INSTRUCTIONS = [
    {"name": "fusion.1", "metadata": {"op_name": "jit(step)/encoder/up/tanh"}},
    {
        "name": "fusion.2",
        "metadata": {"op_name": "jit(step)/encoder/down/tanh"},
    },
    {"name": "add.3", "metadata": {"op_name": "jit(step)/update/sub"}},
]
WORK = [
    (
        "gemm",
        20 * US + 999,
        5 * US,
        {**XLA, "correlation_id": 1, "kernel_details": SHAPE, "name": "jit(step)/jvp(a/b)/dot"},
    ),
    ("MemcpyH2D", 30 * US, US, {"correlation_id": 2, "memcpy_details": "kind_src:pageable size:64 async:1"}),
    *(
        (name, (40 + at) * US, US, REPLAYED)
        for at, name in enumerate(["fusion_1", "add_3", "cublas", "fusion_1"])
    ),
    ("relu", 50 * US, US, {"correlation_id": 9, "tf_op": "model/dense/Relu:Relu"}),
]
HOST = [
    ("$train.py:3 main", 0, 90 * US, {}),
    ("train", 0, 15 * US, {"_r": 1, "step_num": 4}),
    ("compute", US, 9 * US, {"note": "long " * 4000}),
    ("PjitFunction(step)", 2 * US, 7 * US, {}),
    ("Handle inputs", 3 * US, 5 * US, {}),
    ("gemm", 4 * US, US, {"correlation_id": 1}),
    ("MemcpyH2D", 11 * US, US, {"correlation_id": 2}),
    ("cuGraphLaunch (CudaGraph:12)", 16 * US, US, {"correlation_id": 3}),
]
PLANES = {
    "/host:metadata": (
        [],
        {"jit_step(7)": Hlo(module={"computations": [{"instructions": INSTRUCTIONS}]}).SerializeToString()},
    ),
    "/device:GPU:1": (
        [(14, "Stream #14(Compute)", WORK), (-5, "XLA Ops", WORK)],
        {"device_vendor": Ref("Nvidia"), "gpu_device_name": "H100"},
    ),
    "/host:CPU": ([(-(2**62), "python3", HOST)], {"process_id": 857}),
    "Task Environment": ([], {"profile_start_time": 1_700_000_000 * 10**9}),
}
CLEAN = space(PLANES)


def test_work_has_its_step_scopes_and_operator(tmp_path):
    capture = opened(tmp_path, CLEAN)
    assert rows(capture, "work", "name submit_ns start_ns frame scope op") == [
        ("gemm", 4000, 20_000, 0, "compute/jit(step)/jvp(a/b)", "dot"),
        ("MemcpyH2D", 11_000, 30_000, 0, None, None),
        ("fusion_1", 16_000, 40_000, None, "jit(step)/encoder", "tanh"),
        ("add_3", 16_000, 41_000, None, "jit(step)/update", "sub"),
        ("cublas", 16_000, 42_000, None, "jit(step)", None),
        ("fusion_1", 16_000, 43_000, None, "jit(step)/encoder", "tanh"),
        ("relu", None, 50_000, None, "model/dense", "Relu"),
    ]
    assert rows(capture, "work", "scope_levels")[0] == ('["compute", "jit(step)", "jvp(a/b)"]',)
    assert rows(capture, "scopes", "path") == [("compute",)]
    assert rows(capture, "calls", "name kind")[::2] == [
        ("kernel launch", "launch"),
        ("cuGraphLaunch", "launch"),
    ]


def test_work_and_source_keep_their_details(tmp_path):
    capture = opened(tmp_path, CLEAN)
    kernel, copy, *_ = rows(
        capture, "work", "kind device queue pid grid registers shared_bytes bytes direction pageable"
    )
    assert kernel == ("kernel", 1, "stream 14", 857, [66, 2, 1], 32, 1040, None, None, None)
    assert copy == ("copy", 1, "stream 14", 857, None, None, None, 64, "HtoD", True)
    (source,) = capture.sources
    assert (source.host, source.api, source.devices[0].name) == ("node1", "CUDA", "H100")
    assert source.clock.origin_unix_ns == 1_700_000_000 * 10**9 + 1000
    assert "--xla_gpu_enable_command_buffer=" in source.warnings[0]


def test_any_size_of_batch_and_a_gzip_give_the_same(tmp_path, monkeypatch):
    whole = contents(opened(tmp_path, CLEAN))
    monkeypatch.setattr(planes, "_BATCH_BYTES", 70)
    assert contents(opened(tmp_path, gzip.compress(CLEAN), "packed")) == whole


def test_the_folder_of_a_trace_counts_it_once(tmp_path):
    folder = tmp_path / "plugins/profile/2026_01_02"
    folder.mkdir(parents=True)
    viewer = '{"traceEvents":[{"name":"process_name","args":{"name":"/device:GPU:0"}}]}'
    with pytest.raises(InputError, match=r"Open the \.xplane\.pb"):
        opened(folder, gzip.compress(viewer.encode()), "node1.trace.json.gz")
    (folder / "node1.xplane.pb").write_bytes(CLEAN)
    assert [source.file for source in gg.open(tmp_path).sources] == ["node1.xplane.pb"]


def test_a_file_cut_short_gives_the_planes_that_are_whole(tmp_path):
    capture = opened(tmp_path, CLEAN[: CLEAN.index(b"long long")])
    assert len(capture.table("work")) == len(WORK) and not capture.sources[0].complete


def test_only_tensorflows_groups_that_call_the_gpu_are_steps(tmp_path):
    host = [
        ("FunctionRun", US, 9 * US, {"group_id": 1}),
        ("gemm", 4 * US, US, {"correlation_id": 1, "group_id": 1}),
        ("FunctionRun", 12 * US, US, {"group_id": 2}),
    ]
    capture = opened(tmp_path, space(PLANES | {"/host:CPU": ([(1, "python3", host)], {})}))
    assert rows(capture, "frames", "start_ns end_ns") == [(0, 9000)]


def test_a_trace_without_a_gpu_says_so(tmp_path):
    capture = opened(tmp_path, space({"/device:TPU:0": ([(1, "XLA Ops", WORK)], {})}))
    assert "TPUs are not read" in capture.sources[0].no_work_reason


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("jax_te_attn", [(150, 12_133_127)]),
        ("tf_gpu_multiworker", [(19, 33_792), (759, 14_983_622), (778, 15_050_451)]),
    ],
)
def test_files_from_the_field(shared, name, figures):
    devices = gg.open(shared / f"field/real/{name}.xplane.pb").summary().devices
    assert [(device.work_count, device.busy_ns) for device in devices] == figures


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), min_size=1))
def test_varints_are_those_that_the_library_wrote(numbers):
    encoded = [XSpace(planes=[{"lines": [{"id": number}]}]).SerializeToString()[5:] for number in numbers]
    ends = np.cumsum([len(each) for each in encoded])
    values, after = varints(padded(b"".join(encoded)), np.append(0, ends[:-1]))
    assert (values.tolist(), after.tolist()) == (numbers, ends.tolist())
    assert [varint(each, 0) for each in encoded] == [
        (n, len(each)) for n, each in zip(numbers, encoded, strict=True)
    ]


@settings(derandomize=True, max_examples=150, deadline=None)
@given(data=damaged(space({**PLANES, "/host:CPU": ([(1, "python3", HOST[3:])], {})}), keep_length=True))
def test_damaged_bytes_give_rows_or_an_input_error(tmp_path_factory, data):
    gives_rows_or_an_input_error("xplane", data, tmp_path_factory.getbasetemp() / "damaged.pb")
