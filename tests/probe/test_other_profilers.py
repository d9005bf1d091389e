"""CUPTI has one subscriber, which torch.profiler remains once it has run."""

import pytest

from tests.probe import stand_in

PROGRAM = """
    import ctypes, types, gpugauge as gg
    if {has_torch}: sys.modules["torch"] = types.SimpleNamespace(version=types.SimpleNamespace(cuda=None))
    def subscribe(): return gpu.driver.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), gpu.start, None)
    subscribe()
    if {is_tracing}: gpu.driver.cuptiActivityEnable(10)
    try:
        with gg.record("t.gauge"): add()
    except gg.DeviceError as error:
        print(str(error)[:16], subscribe(), gpu.driver.cuptiActivityEnable(3))
"""


def test_an_idle_torch_profiler_does_not_cost_a_recording_its_stacks(tmp_path):
    run = stand_in.alone(tmp_path, PROGRAM.format(has_torch=True, is_tracing=False))
    assert run.sql("select name, line from work join stacks on stacks.id = stack") == [("add", 8)], run.err


@pytest.mark.parametrize(("has_torch", "is_tracing"), [(True, True), (False, False)])
def test_a_profiler_at_work_or_an_unknown_one_is_left_alone(tmp_path, has_torch, is_tracing):
    run = stand_in.alone(tmp_path, PROGRAM.format(has_torch=has_torch, is_tracing=is_tracing))
    assert run.out == f"Another profiler 39 {14 if is_tracing else 0}\n", run.err


def test_a_child_that_is_not_recorded_finds_no_nvtx_tool(tmp_path):
    """XLA gives its operators' names to an NVTX tool if there is one, and then not to JAX's profiler."""
    code = """
        import subprocess, gpugauge as gg
        with gg.record("t.gauge"): add()
        push = f"import ctypes; print(ctypes.CDLL({gpu.driver._name!r}).nvtxRangePushA(b'range'))"
        print(gpu.driver.nvtxRangePushA(b"range"), flush=True)
        subprocess.run([sys.executable, "-c", push])
    """
    run = stand_in.alone(tmp_path, code)
    assert run.out.split() == ["0", "-2"], run.err
