"""GPU and idle time by line, function, module and stack."""

import json

import pytest

import gpugauge as gg
from gpugauge.analysis.summary.flames import time_by_stack
from gpugauge.capture.reader import CaptureReader
from gpugauge.columns import arrow
from gpugauge.model.locations import checksum
from gpugauge.model.stacks import Frame
from tests.analysis.captures import MS, US, add_source, between, kernel, summary
from tests.analysis.simulation import at, run

LINEAR = "torch/nn/modules/linear.py:Linear.forward"


def step(program, _):
    inner = at(7, LINEAR, function="Block.forward")
    program.launch(at(3, inner), 300, "gemm", shapes="[[64, 128], [128, 10]]", dtypes="float32, float32")
    program.launch(at(3, at(8, inner, function="Block.forward")), 200, "gemm")
    program.launch(at(4), 100, "flash_fwd")
    program.wait(at(5))
    program.host(at(6, at(12, function="log")), 10_000)


@pytest.fixture
def root(tmp_path):
    return run(step, 10).save(tmp_path / "train.gauge")


def test_work_is_charged_to_the_users_innermost_line_and_idle_time_to_where_the_host_was(root):
    found = summary(root)
    lines = {line.line: line for line in found.lines}
    assert (lines[7].work_count, lines[7].gpu_ns, lines[7].step_gpu_ns) == (20, 5 * MS, 500 * US)
    assert (lines[7].function, lines[7].main_work, lines[7].dtypes) == (
        "Block.forward",
        "gemm",
        "float32, float32",
    )
    assert (found.lines[0].line, found.lines[0].idle_cause) == (12, "host work")
    assert found.lines[0].step_idle_ns == pytest.approx(10 * MS, rel=0.05)
    assert (lines[3].idle_ns, lines[3].unsteady_idle_ns) == (0, pytest.approx(400 * MS, rel=0.01))
    assert sum(line.work_count for line in found.lines) == found.work_count
    assert sum(line.idle_ns + line.unsteady_idle_ns for line in found.lines) == found.devices[0].idle_ns


def test_functions_and_modules_include_what_they_call_and_recursion_counts_once(root):
    found = summary(root)
    gpu_us = {function.function: function.step_gpu_ns // US for function in found.functions}
    assert gpu_us == {"main": 600, "Block.forward": 500, "log": 0}
    assert {module.module: module.work_count for module in found.modules} == {"Block": 20, "Linear": 20}


def test_lines_of_libraries_come_on_request(root):
    found = summary(root, library=True)
    assert [line.work_count for line in found.lines if line.file.startswith("torch/nn")] == [20]
    assert "Linear.forward" in [function.function for function in found.functions]
    assert found.findings[0].location.file == "train.py"


def test_the_budget_has_each_kind_of_work(root):
    budget = {part.part: part.ns for part in summary(root).budget}
    assert (budget["matrix products"], budget["attention"]) == (500 * US, 100 * US)
    assert "other kernels" not in budget


def test_overlapping_work_is_in_the_budget_once_and_compute_comes_first(tmp_path):
    work = [
        row
        for at_us in range(0, 10_000, 1_000)
        for row in (
            kernel(at_us, at_us + 600),
            kernel(at_us + 100, at_us + 1_000, name="ncclKernel", queue="b"),
        )
    ]
    budget = summary(add_source(tmp_path, work=work)).budget
    assert [(part.part, part.ns // US) for part in budget] == [
        ("matrix products", 600),
        ("exposed communication", 400),
    ]


def test_the_time_by_stack_adds_up_to_the_lines(root):
    stacks, found = time_by_stack(CaptureReader(root)), summary(root)
    assert sum(stack.gpu_ns for stack in stacks) == found.devices[0].busy_ns
    assert sum(stack.idle_ns for stack in stacks) == sum(line.idle_ns for line in found.lines)
    heaviest = max(stacks, key=lambda stack: stack.idle_ns)
    assert ([frame.line for frame in heaviest.frames], heaviest.cause) == ([6, 12], "host work")


def test_a_lines_text_comes_from_disk_and_is_never_in_json(tmp_path):
    source = tmp_path / "saving.py"
    source.write_text("import time\nsave_everything()\n")

    def slow(program, _):
        program.model()
        program.host([Frame("saving.py", 2, "<module>", True, None, checksum(source))], 20_000)

    capture = gg.open(run(slow).save(tmp_path / "train.gauge"))
    printed = repr(capture.summary())
    assert printed.splitlines()[1].startswith("A step takes 20.")
    assert "found from repetition" in printed
    assert "saving.py:2 in <module>:  save_everything()" in printed
    assert "save_everything" not in json.dumps(capture.summary().to_dict())


def test_where_nothing_repeats_the_summary_says_so(tmp_path):
    found = gg.open(add_source(tmp_path, work=[kernel(n, n + 1, name=f"k{n}") for n in range(20)])).summary()
    assert (found.steady, found.budget) == (None, [])
    assert "Nothing repeats" in repr(found)


def test_steps_can_be_chosen_afterwards_and_a_pattern_that_matches_nothing_is_refused(root):
    assert gg.open(root).summary(frame_on="flash").frames[0].origin == "pattern"
    with pytest.raises(gg.InputError, match="matches 'adam'"):
        gg.open(root).summary(frame_on="adam")


def test_an_outer_range_does_not_change_the_share_of_the_one_inside(tmp_path):
    work = [kernel(0, 100, name="frame", kind="range"), kernel(0, 75, name="shadows", kind="range")]
    assert [named.share for named in summary(add_source(tmp_path, work=work)).work] == [1.0, 0.75]


def test_the_printed_scopes_do_not_repeat_one_time_at_each_level(tmp_path):
    work = [kernel(0, 50, scope="epoch/step/forward/net"), kernel(50, 80, scope="epoch/step/backward")]
    printed = repr(gg.open(add_source(tmp_path, work=work)).summary())
    paths = [line.split()[0] for line in printed.splitlines() if line.startswith("epoch")]
    assert paths == ["epoch/step", "epoch/step/forward/net", "epoch/step/backward"]


def test_without_stacks_the_scope_of_pytorchs_loader_still_names_it(tmp_path):
    starts = range(0, 100_000, 10_000)
    path = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
    scopes = [between(at_us + 10, at_us + 9_980, path=path) for at_us in starts]
    work = [kernel(at_us, at_us + 2_000, at_us - 5) for at_us in starts]
    (found,) = summary(add_source(tmp_path, work=work, scopes=scopes)).findings
    assert (found.kind, found.location, found.step_at_stake_ns) == (
        "slow_loader",
        None,
        pytest.approx(8 * MS, rel=0.01),
    )


def test_names_are_classed_alike_when_there_are_enough_to_search_them_with_arrow(tmp_path, monkeypatch):
    names = ["ncclKernel", "FuncClamp", "small_reduce", "my_all_reduce", "nvjet_tst", "fmha", "relu"]
    root = add_source(tmp_path, work=[kernel(10 * n, 10 * n + 10, name=names[n % 7]) for n in range(70)])
    few = summary(root)
    monkeypatch.setattr(arrow, "_MANY_TEXTS", 0)
    assert summary(root).budget == few.budget
    assert [part.ns // US for part in few.budget] == [10, 10, 30, 20]


@pytest.mark.parametrize(("outermost", "charged"), [("train.py", "train.py"), ("<string>", "<string>")])
def test_code_from_a_string_is_the_users_only_under_python_c(tmp_path, outermost, charged):
    stack = [Frame(outermost, 1, "<module>", True), Frame("torch/fx.py", 9, "call", False)]
    program = run(lambda program, _: program.launch([*stack, Frame("<string>", 5, "forward", True)], 900))
    assert summary(program.save(tmp_path)).lines[0].file == charged
