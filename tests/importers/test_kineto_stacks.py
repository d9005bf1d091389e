import pytest
from hypothesis import given, settings

import gpugauge as gg
from gpugauge.model.stacks import StackTree
from tests.importers.profiler_files import (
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
NODE = "autograd::engine::evaluate_function: "


def python(name, ts, dur, caller=None, **where):
    return event("python_function", name, ts, dur, **where, **({"CallFrom": caller} if caller else {}))


def operator(name, ts, dur, sequence, forward_thread=0, **more):
    numbers = {"Sequence number": sequence, "Fwd thread id": forward_thread}
    return event("cpu_op", name, ts, dur, **numbers, **more)


INPUTS = {"Input Dims": [[64, 128], [128, 10], []], "Input type": ["float", "c10::BFloat16", "Scalar"]}
EVENTS = [
    python("/home/someone/work/train.py(30): step", 0, 1000),
    python("<built-in function sleep>", 10, 90, "/home/someone/work/train.py:31"),
    python("<built-in method relu of type object at 0x7f>", 100, 30, "/home/someone/work/train.py:32"),
    operator("aten::to", 101, 2, 5),
    python("nn.Module: Net_0", 200, 100, "/home/someone/work/train.py:33"),
    python("models/net.py(7): forward", 210, 80, "torch/nn/modules/module.py:1790"),
    python("<built-in function linear>", 220, 60, "models/net.py:9"),
    operator("aten::mm", 230, 40, 5, **INPUTS),
    launch(240, 1),
    python("torch/_tensor.py(570): backward", 400, 400, "/home/someone/work/train.py:34"),
    python("<built-in method run_backward of object at 0x7f>", 410, 380, "torch/_tensor.py:625"),
    operator(f"{NODE}MmBackward0", 420, 100, 5, 1, tid=AUTOGRAD),
    launch(430, 2, tid=AUTOGRAD),
    event("cpu_op", f"{NODE}torch::autograd::AccumulateGrad", 600, 50, tid=AUTOGRAD),
    launch(610, 3, tid=AUTOGRAD),
    launch(700, 4, tid=AUTOGRAD),
    launch(2000, 5),
    *(kernel("k", 3000 + 10 * number, 5, number) for number in range(1, 6)),
]


def chains(capture, table):
    tree = StackTree()
    ids = tree.read(capture.table("stacks"))
    nodes = ids.nodes(capture.table(table).sort_by("start_ns")["stack"])
    return [" ".join(frame.module or str(frame.location) for frame in tree.chain(node)) for node in nodes]


def test_work_has_the_line_that_launched_it_and_backward_work_that_of_its_forward(tmp_path):
    capture = opened(tmp_path, kineto(EVENTS))
    forward, in_backward = "train.py:33 Net_0 models/net.py:9", "train.py:34 torch/_tensor.py:625"
    assert (
        chains(capture, "work")
        == chains(capture, "calls")
        == [forward, forward, in_backward, in_backward, ""]
    )
    assert rows(capture, "work", "shapes dtypes")[0] == ("[[64, 128], [128, 10]]", "float32, bfloat16")


def test_a_trace_without_call_sites_gives_the_first_line_of_each_function(tmp_path):
    capture = opened(tmp_path, kineto(EVENTS).replace("CallFrom", "Other"))
    assert chains(capture, "work")[0] == "train.py:30 Net_0 models/net.py:7"


def test_samples_cover_the_thread_without_overlap(tmp_path):
    capture = opened(tmp_path, kineto(EVENTS))
    spans = rows(capture, "stack_samples", "start_ns end_ns")
    assert [start for start, _ in spans] == [0, *(end for _, end in spans[:-1])] and spans[-1][1] == 1_000_000
    assert (spans[1], chains(capture, "stack_samples")[1]) == ((10_000, 100_000), "train.py:31")


@pytest.mark.parametrize(
    ("path", "file", "user"),
    [
        ("train.py", "train.py", True),
        ("home/someone/work/train.py", "train.py", True),
        ("C:\\Users\\someone\\train.py", "train.py", True),
        ("torch/optim/sgd.py", "torch/optim/sgd.py", False),
        ("threading.py", "threading.py", False),
        ("/home/someone/venv/lib/python3.12/site-packages/other/a.py", "other/a.py", False),
        ("/tmp/torchinductor_someone/ab/cab.py", "cab.py", False),
    ],
)
def test_files_are_named_without_a_home_folder(tmp_path, path, file, user):
    capture = opened(tmp_path, kineto([python(f"{path}(3): run", 0, 9), launch(1, 1), kernel("k", 5, 1, 1)]))
    assert capture.table("stacks", ["file", "user"]).to_pylist() == [{"file": file, "user": user}]


def test_endless_recursion_is_cut_off(tmp_path):
    calls = [python("a.py(1): again", depth, 4000 - 2 * depth) for depth in range(1500)]
    capture = opened(tmp_path, kineto([*calls, launch(2000, 1), kernel("k", 5000, 1, 1)]))
    assert 500 < len(chains(capture, "work")[0].split()) < 600


def test_a_real_trace_has_a_stack_for_every_launch(shared):
    capture = gg.open(shared / "traces/kineto/graph_replay_vllm_decode.json.gz")
    assert all("vllm/v1/worker/gpu_model_runner.py:3380" in chain for chain in chains(capture, "work"))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(damaged(kineto(EVENTS).encode()))
def test_damaged_bytes_give_rows_or_an_input_error(data):
    gives_rows_or_an_input_error("kineto", data)
