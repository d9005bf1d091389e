import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import gpugauge as gg
from tests.simulated import Simulated


class WithRanges(Simulated):
    ranges = ()

    def poll(self, wait):
        ranges, self.ranges = self.ranges, ()
        return replace(super().poll(wait), ranges=ranges)


def test_ranges_and_scopes_nest_in_one_another():
    on = WithRanges()

    def step():
        began = on.mark()
        with gg.scope("a/b"), gg.scope("own"):
            inner = on.mark()
            on.launch(1000)
            on.ranges += (("inner", threading.get_native_id(), inner, on.mark()),)
        on.launch(500)
        on.ranges += (("outer", threading.get_native_id(), began, on.mark()),)
        on.launch(100)

    m = gg.measure(step, on=on, iterations=3)
    assert [d.path for d in m.dispatches] == ["outer/a/b/own/inner", "outer", None]
    assert (m.scopes["outer"].time.value, m.scopes["inner"].calls) == (1500, 1)


def test_pytorchs_ranges_are_scopes_only_while_measuring(gpu, monkeypatch):
    class RecordFunction(SimpleNamespace):
        def __enter__(self):
            return "theirs"

        def __exit__(self, *error):
            pass

    nvtx = SimpleNamespace(rangePushA=print, rangePop=print)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(_C=SimpleNamespace(_nvtx=nvtx)))
    monkeypatch.setitem(
        sys.modules, "torch.autograd.profiler", SimpleNamespace(record_function=RecordFunction)
    )
    own_enter = RecordFunction.__enter__

    def step():
        with RecordFunction(name="forward") as given:
            assert given == "theirs"
            nvtx.rangePushA("attention")
            gpu.launch(1000)
            nvtx.rangePop()
        nvtx.rangePop()

    assert [d.path for d in gg.measure(step, on=gpu, iterations=2).dispatches] == ["forward/attention"]
    assert (nvtx.rangePushA, RecordFunction.__enter__) == (print, own_enter)


def test_a_name_with_a_slash_is_not_the_nested_scope_that_is_spelled_alike(gpu):
    def step():
        with gg.scope("fwd/bwd"):
            gpu.launch(1000)
        with gg.scope("fwd"), gg.scope("bwd"):
            gpu.launch(70)

    scopes = gg.measure(step, on=gpu, iterations=3).scopes
    found = {path: (scope.time.value, scope.calls) for path, scope in scopes.items()}
    assert found == {"fwd/bwd": (1000, 1), "fwd": (70, 1), "fwd/bwd #2": (70, 1)}
