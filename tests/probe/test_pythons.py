"""Stacks in every CPython that this machine has. Name more in GPUGAUGE_TEST_PYTHONS, with colons between."""

import os
import random
import re
import sys
from pathlib import Path

import pytest

from gpugauge.backends.cuda.plan import PYTHONS
from gpugauge.probe.protocol import PythonLayout
from tests.probe import stand_in

CANDIDATES = [
    *Path.home().glob(".pyenv/versions/3.*/bin/python3.*"),
    *Path("/usr/bin").glob("python3.*"),
    *map(Path, filter(None, os.environ.get("GPUGAUGE_TEST_PYTHONS", "").split(os.pathsep))),
    Path(sys.executable).resolve(),
]
# Their own executables, outside our environment, so none has gpugauge.
FOUND = {path.name[6:]: path for path in CANDIDATES if re.fullmatch(r"python3\.(9|1\d)", path.name)}
PROGRAM = """
    class Module:
        def _wrapped_call_impl(self, *arguments):
            return self.forward()
    class Größe(Module):
        def __init__(self):
            add()
        def forward(self):
            (
                add
            )()
    def 生成():
        yield add()
        yield sorted([1], key=lambda _: add())
    for _ in range(100):
        Größe()._wrapped_call_impl()
        list(生成())
    print(sorted({name.partition(".")[0] for name in sys.modules} & {"gpugauge", "numpy", "pyarrow"}))
"""


def chains(run):
    """The lines of each stack that launched work, from the outermost, with how often it did."""
    frames = {id: rest for id, *rest in run.sql("select id, parent, line from stacks")}

    def chain(node):
        return () if node is None else (*chain(frames[node][0]), frames[node][1])

    return {chain(stack): count for stack, count in run.sql("select stack, count(*) from work group by 1")}


@pytest.mark.parametrize("version", sorted(FOUND))
def test_every_launch_has_its_lines_or_none_in_a_python_that_we_do_not_know(tmp_path, version):
    run = stand_in.recorded(tmp_path, PROGRAM, python=FOUND[version])
    assert (run.status, run.out) == (0, "[]\n"), run.err
    if f"{version}.".encode() not in [layout.version for layout in PYTHONS]:
        assert (chains(run), "There are no stacks" in run.capture.sources[0].warnings[0]) == ({(): 400}, True)
        return
    assert chains(run) == dict.fromkeys([(16, 7), (16, 4, 9), (17, 13), (17, 14, 14)], 100)
    assert run.sql("select distinct module from stacks where module is not null") == [("Größe",)]
    assert ("生成",) in run.sql("select function from stacks")


def test_a_python_that_ignores_its_environment_is_recorded_too(tmp_path):
    stand_in.write_program(
        tmp_path,
        "add()",
        f"import sys; sys.path.append({str(stand_in.HERE / 'programs')!r}); " + stand_in.PRELUDE,
    )
    run = stand_in.run(tmp_path, [*stand_in.gpugauge_run(), sys.executable, "-I", "-S", "program.py"])
    assert chains(run) == {(2,): 1}


@pytest.mark.parametrize(
    "call", [{"x86_64": 310, "aarch64": 270}[os.uname().machine]], ids=["process_vm_readv"]
)
def test_a_container_that_forbids_a_system_call_loses_nothing(tmp_path, call):
    code = f"""
        import ctypes, struct
        # A seccomp filter that answers this one call with EPERM.
        steps = [(0x20, 0, 0, 0), (0x15, 0, 1, {call}), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
        rules = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        prctl, wide = ctypes.CDLL(None).prctl, ctypes.c_ulong
        assert prctl(38, *map(wide, (1, 0, 0, 0))) == 0
        assert prctl(22, wide(2), struct.pack("HP", len(steps), ctypes.addressof(rules))) == 0
        import gpu; gpu.start(); gpu.kernel("add")()
    """
    run = stand_in.recorded(tmp_path, code, prelude="")
    assert (run.sql("select name from work"), chains(run)) == ([("add",)], {(8,): 1}), run.err


def test_a_wrong_layout_gives_no_stacks_and_no_crash(tmp_path):
    """As that of a free-threaded or a debug build would be. Each is tried in a child of its own."""
    ours = next(each for each in PYTHONS if sys.version.encode().startswith(each.version))
    fields, shuffle = [name for name, *_ in PythonLayout._fields_[2:]], random.Random(1)
    wrong = [{name: getattr(each, name) for name in fields} for each in PYTHONS if each.frame != ours.frame]
    wrong += [{name: getattr(ours, name) + 8} for name in ("frame", "previous", "code")]
    wrong += [{name: 8 * shuffle.randrange(40) for name in fields} for _ in range(20)]
    code = f"""
        import os, gpu
        from gpugauge.backends.cuda import control, plan
        from gpugauge.probe.channel import Channel
        from gpugauge.probe.protocol import Want
        control.cupti()
        def dive(depth): return dive(depth - 1) if depth else gpu.kernel("add")()
        for changes in {wrong}:
            if not os.fork():
                gpu.start()
                settings = plan.probe_settings(Want(0), for_collector=False)
                for layout in settings.pythons:
                    for name, offset in changes.items(): setattr(layout, name, offset)
                channel = Channel.open(settings)
                control.switch(channel, Want.CALLS | Want.STACKS | Want.NODES)
                for depth in range(100): dive(depth % 9)
                os._exit(int((channel.take().rows["stack"] > 1).any()))
            print(os.wait()[1], end="")
    """
    run = stand_in.alone(tmp_path, code, prelude="")
    assert run.out == "0" * len(wrong), run.err
