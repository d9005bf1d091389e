"""Under `gpugauge run`, a process is one source, whichever of scopes, graphics and CUDA it uses."""

import sys

import pytest

from tests.mesa import LAVAPIPE
from tests.mesa.drivers import ROOT
from tests.probe import stand_in

PRELUDE = f"""import sys; sys.path.append({str(ROOT)!r})
import gpugauge as gg
from tests.recording.programs import PROGRAMS, draw_frame
"""


def recorded(cwd, code, **variables):
    stand_in.write_program(cwd, code, PRELUDE)
    mesa = {name: value for name, value in LAVAPIPE.environment().items() if name != "PYTHONPATH"}
    mesa = mesa | {"LD_LIBRARY_PATH": str(stand_in.folder()), "XDG_CACHE_HOME": str(cwd)} | variables
    run = stand_in.run(cwd, [*stand_in.gpugauge_run(), sys.executable, "program.py"], **mesa)
    assert run.status == 0, run.err
    return run


def test_cuda_and_vulkan_share_scopes_and_frames_and_keep_their_gpus_apart(tmp_path):
    code = """
        import gpu
        with PROGRAMS["vulkan"]() as program:
            for step in range(3):
                with gg.scope("render"), program.submission() as commands: program.job(commands)
                program.wait()
                if not step: gpu.start()
                with gg.scope("simulate"): gpu.kernel("add")()
                gg.frame()
    """
    run = recorded(tmp_path, code)
    (source,) = run.capture.sources
    assert (source.api, source.complete, source.lost, source.frames) == ("CUDA, Vulkan", True, 0, 3)
    names = {device.index: device.name.split()[0] for device in source.devices}
    query = "select distinct frame, scope, device from work where scope is not null order by 1, 2"
    assert [(frame, scope, names[device]) for frame, scope, device in run.sql(query)] == [
        (frame, *each) for frame in range(3) for each in (("render", "llvmpipe"), ("simulate", "Stand-in"))
    ]
    summary = run.capture.summary()
    assert ([device.label for device in summary.devices], len(summary.processes)) == (["GPU 0", "GPU 1"], 1)


def test_graphics_work_is_still_recorded_where_cuda_cannot_be(tmp_path):
    code = """
        import gpu, time
        with PROGRAMS["vulkan"]() as program:
            gpu.start(); gpu.kernel("add")()
            while not __import__("glob").glob("t.gauge/sources/*"): time.sleep(0.05)
            time.sleep(0.1)
            with program.submission() as commands: program.job(commands)
            program.wait()
    """
    run = recorded(tmp_path, code, STAND_IN_VERSION="140000")
    assert "CUPTI 14.0 is too new" in run.err
    assert run.sql("select count(*) > 0 from work where kind = 'submission'") == [(True,)]


@pytest.mark.parametrize("api", ["opengl", "vulkan"])
def test_scopes_label_graphics_work_and_marks_are_its_frames(tmp_path, api):
    code = f"""
        with PROGRAMS["{api}"]() as program, gg.scope("level"):
            for _ in range(5):
                draw_frame(program)
                program.wait()
                gg.frame()
    """
    run = recorded(tmp_path, code)
    (source,) = run.capture.sources
    assert (source.api.lower(), source.complete, source.lost, source.frames) == (api, True, 0, 5)
    assert run.sql("select distinct frame, scope from work where scope like '%/%/%' order by 1, 2") == [
        (frame, f"level/frame/{name}") for frame in range(5) for name in ("heavy", "light")
    ]
    summary = run.capture.summary()
    assert [(len(summary.processes), stream.count, stream.stream) for stream in summary.frames] == [
        (1, 5, "frames")
    ]
