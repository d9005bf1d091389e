"""`--memory` through the real probe and collector, on a simulated GPU."""

import os
from pathlib import Path

from tests.probe import stand_in

MIB = 1 << 20
WITH_TORCH = {
    "PYTHONPATH": os.pathsep.join(
        map(str, [Path(__file__).parent / "fake_torch/site-packages", stand_in.HERE / "programs"])
    )
}
RUNS_OUT = """
    import torch
    weights = [torch.empty(100 << 20) for _ in range(4)]
    torch.free(torch.empty(50 << 20)); add()
    cache = torch.empty(200 << 20); add()
    assert "_inductor" not in torch.imported_lazily
    torch.empty(900 << 20)
"""


def by_line(summary):
    return [(line.line, line.bytes // MIB, line.blocks) for line in summary.memory.lines]


def test_cudas_own_allocations_have_a_peak_by_line(tmp_path):
    code = """
        kept = gpu.allocate(3 << 20)
        for _ in range(5):
            scratch = [gpu.allocate(4 << 20), gpu.allocate(1 << 20)]
            add()
            for each in scratch: gpu.free(each)
        gpu.allocate(2 << 20)
    """
    run = stand_in.recorded(tmp_path, code, "--memory")
    summary = run.capture.summary()
    assert (summary.memory.allocator, summary.memory.peak_bytes) == ("cuda", 8 * MIB)
    assert by_line(summary) == [(4, 5, 2), (2, 3, 1)]
    assert "peaked at 8.000 MiB" in run.err
    assert run.sql("select count(distinct address) from allocations") == [(12,)]


def test_a_refusal_by_cuda_counts_unless_another_try_succeeds(tmp_path):
    code = """
        for size in (1 << 41, 1 << 20): gpu.allocate(size)
        add()
        if os.environ["REFUSED"]: gpu.allocate(1 << 42)
    """
    for folder in ("retried", "refused"):
        (tmp_path / folder).mkdir()
    retried = stand_in.recorded(tmp_path / "retried", code, REFUSED="")
    refused = stand_in.recorded(tmp_path / "refused", code, REFUSED="1")
    assert (retried.status, "out of memory" in retried.err) == (0, False)
    assert "program.py:4 asked for 4.000 TiB" in refused.err


def test_an_error_says_what_was_asked_for_and_who_held_the_rest(tmp_path):
    run = stand_in.recorded(tmp_path, RUNS_OUT, "--memory", **WITH_TORCH)
    summary = run.capture.summary()
    assert "MemoryError" in run.err
    assert (summary.memory.allocator, summary.memory.reserved_bytes) == ("pytorch", 600 * MIB)
    assert by_line(summary) == [(3, 400, 4), (5, 200, 1)]
    finding = summary.findings[0]
    assert (finding.kind, str(finding.location)) == ("out_of_memory", "program.py:7")
    assert "asked for 900.0 MiB" in finding.evidence
    assert "400.0 MiB from program.py:3, 200.0 MiB from program.py:5" in finding.evidence


def test_without_the_option_an_error_says_how_to_learn_more(tmp_path):
    summary = stand_in.recorded(tmp_path, RUNS_OUT, **WITH_TORCH).capture.summary()
    assert summary.memory is None
    assert (summary.findings[0].kind, summary.findings[0].location.line) == ("out_of_memory", 7)
    assert "--memory" in summary.findings[0].next_step


def test_a_block_counts_what_was_there_before_it_and_gives_the_history_back(tmp_path):
    code = """
        import torch, gpugauge as gg
        before = torch.empty(8 << 20)
        with gg.record("t.gauge", memory=True):
            first = torch.empty(2 << 20); add(); time.sleep(1.2)
            torch.free(first); torch.empty(3 << 20); add()
        assert not torch._C._cuda_isHistoryEnabled() and torch._C._cuda_record_memory_history is torch._record
    """
    run = stand_in.alone(tmp_path, code, **WITH_TORCH)
    assert run.status == 0, run.err
    assert by_line(run.capture.summary()) == [(None, 8, 1), (6, 3, 1)]


def test_a_program_that_keeps_its_own_history_gets_all_of_it(tmp_path):
    code = """
        import torch
        torch.empty(1 << 20); add()
        torch.cuda.memory._record_memory_history_impl()
        torch.empty(2 << 20); time.sleep(1.2)
        assert [event["size"] for event in torch._history] == [2 << 20] * 2
    """
    run = stand_in.recorded(tmp_path, code, "--memory", **WITH_TORCH)
    assert run.status == 0, run.err
    assert "keeps PyTorch's memory history itself" in run.err
