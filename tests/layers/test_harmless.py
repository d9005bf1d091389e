"""The layers never harm a program, and leave alone one that uses no graphics."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import pytest

import gpugauge as gg
from gpugauge.layers.records import Ring
from gpugauge.recording.graphics import environment
from gpugauge.recording.settings import Window
from tests.layers.programs import opengl, vulkan
from tests.mesa import LAVAPIPE, LLVMPIPE
from tests.mesa.drivers import ROOT
from tests.probe import stand_in

each_api = pytest.mark.parametrize("program", [vulkan, opengl])


def python(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def test_nothing_starts_in_a_program_that_only_loads_the_libraries(record):
    code = """
        import ctypes
        for name in ("libGL.so.1", "libEGL.so.1", "libvulkan.so.1"):
            ctypes.CDLL(name)
        maps = [line.split()[-1] for line in open("/proc/self/maps") if " r-xp " in line]
        print(sum(name.endswith("/libc.so.6") for name in maps), sum("libEGL_" in name for name in maps))
    """
    assert record(LLVMPIPE, python(code)).output == "1 0\n"


def test_the_private_python_has_no_heavy_library(record):
    code = """
        import gpugauge as gg
        with gg.Vulkan.create(), gg.OpenGL.headless() as gl:
            gl.context.gl.glClear(0x4000), gl.context.gl.glFinish()
            maps = [line.split()[-1] for line in open("/proc/self/maps") if " r-xp " in line]
        for part in ("/libc.so.6", "_multiarray_umath", "/libarrow."):
            print(sum(part in name for name in maps))
    """
    recorded = record(LLVMPIPE, python(code), ["overview"])
    assert recorded.output == "2\n1\n0\n"
    assert recorded.source.api == "Vulkan, OpenGL"


@each_api
@pytest.mark.parametrize("missing", ["library", "package"])
def test_a_layer_that_cannot_start_says_why_and_the_program_runs(record, program, missing):
    broken = mock.patch.object(environment, "_libpython", return_value=Path("/no/libpython3.so"))
    if missing == "package":
        absent = environment._START.replace("layers.start", "absent")
        broken = mock.patch.object(environment, "_START", absent)
    with broken:
        recorded = record(LLVMPIPE, program("own_queries"))
    assert recorded.output.split()[0] in ("128", "15")
    assert len(recorded.output.splitlines()) == 1
    (source,) = recorded.capture.sources
    assert "could not start" in source.warnings[0]
    assert ("libpython3" if missing == "library" else "gpugauge.absent") in source.warnings[0]


@pytest.mark.parametrize(
    ("program", "broken"),
    [
        (vulkan, "gpugauge.layers.vulkan.commands; gpugauge.layers.vulkan.commands.Commands.begin"),
        (vulkan, "gpugauge.layers.vulkan.device; gpugauge.layers.vulkan.device.Device.__init__"),
        (opengl, "gpugauge.layers.opengl.submissions; gpugauge.layers.opengl.submissions.Submissions._mark"),
    ],
)
def test_a_call_goes_through_if_its_hook_fails(record, program, broken):
    failing = environment._START.replace("    start()", f"    start(); import {broken} = lambda *_: 1 / 0")
    with mock.patch.object(environment, "_START", failing):
        recorded = record(LAVAPIPE, program("own_queries"))
    assert recorded.output.split()[0] in ("128", "15")
    assert len(recorded.output.splitlines()) == 1
    assert "ZeroDivisionError" in recorded.capture.sources[0].warnings[0]


def test_a_program_that_exits_without_cleaning_up_keeps_its_status_and_its_work(record):
    assert record(LAVAPIPE, vulkan("without_cleanup"), status=7).counts("submission") == {"submission": 3}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGPIPE, signal.SIGKILL], ids=lambda n: n.name)
def test_signals_are_the_programs_own(record, number):
    code = f"""
        import subprocess
        child = subprocess.Popen({list(map(str, vulkan("until_killed")))}, stdout=subprocess.PIPE)
        child.stdout.readline()
        child.send_signal({int(number)})
        print(child.wait())
    """
    recorded = record(LLVMPIPE, python(code))
    assert recorded.output == f"{-number}\n"
    assert recorded.counts("submission") == {"submission": 3}


def test_the_child_of_a_fork_is_recorded_apart(record):
    recorded = record(LLVMPIPE, vulkan("forking"))
    query = "select count(*) from work where kind = 'submission' group by source, pid order by 1"
    assert recorded.sql(query) == [(3,), (6,)]


def test_a_process_that_outlives_the_run_still_has_its_drivers(tmp_path):
    (folder := tmp_path / "run").mkdir()
    base = LLVMPIPE.environment()
    variables = base | environment.layer_environment(folder, base, ())
    folder.rename(tmp_path / "gone")
    for program in (opengl, vulkan):
        subprocess.run(list(map(str, program("nested"))), env=variables, check=True)
    assert not folder.exists()


@pytest.mark.parametrize("api", ["Vulkan", "EGL", "GLX"])
def test_a_program_that_cannot_load_the_probe_runs_and_the_capture_says_why(record, display, tmp_path, api):
    """To a program of 64 bits, this library is what the probe is to one of 32."""
    library = bytearray(environment.library_path().read_bytes())
    library[4] = 1  # ELFCLASS32
    (tmp_path / "probe.so").write_bytes(library)
    glx = ["glmark2", "--size", "8x8", "-b", "clear:nframes=2"]
    command = {"Vulkan": vulkan("nested"), "EGL": opengl("nested"), "GLX": glx}[api]
    with mock.patch.object(environment, "library_path", return_value=tmp_path / "probe.so"):
        (source,) = record(LLVMPIPE, command, DISPLAY=display).capture.sources
    assert "could not load gpugauge's layer" in source.warnings[0]


def test_egl_has_each_vendor_once_and_a_program_may_choose_its_own(record, tmp_path):
    code = """
        import os, sys
        from gpugauge.backends.opengl import headless
        if sys.argv[1:]:
            del os.environ["__EGL_VENDOR_LIBRARY_FILENAMES"]
            os.environ["__EGL_VENDOR_LIBRARY_DIRS"] = sys.argv[1]
        print(len(headless.devices()))
    """
    alone = subprocess.run(python(code), env=LLVMPIPE.environment(), capture_output=True, text=True).stdout
    assert record(LLVMPIPE, python(code)).output == alone != "0\n"
    assert record(LLVMPIPE, [*python(code), tmp_path]).output == "0\n"


def test_a_run_inside_a_run_has_the_program_to_itself(record, tmp_path):
    inner = [sys.executable, "-m", "gpugauge", "run", "-o", tmp_path / "inner.gauge", "--"]
    outer = record(LLVMPIPE, [*inner, *opengl("nested")])
    assert outer.capture is None or not any(source.api or source.warnings for source in outer.capture.sources)
    (source,) = gg.open(tmp_path / "inner.gauge").sources
    assert (source.api, source.warnings) == ("OpenGL", [])


def test_the_temporary_folder_may_have_any_name(record):
    with tempfile.TemporaryDirectory(prefix="é ") as folder, mock.patch.object(tempfile, "tempdir", folder):
        assert record(LLVMPIPE, opengl("nested")).counts("submission") == {"submission": 3}


def test_a_title_with_arguments_is_not_taken_for_the_programs_name(record):
    titled = ["bash", "-c", 'exec -a "game --password=secret" "$@"', "bash", *opengl("nested")]
    assert record(LLVMPIPE, titled).source.program == "opengl"


def test_a_limit_on_the_size_of_files_does_not_end_the_program(record):
    limited = ["sh", "-c", 'ulimit -f 100; exec "$@"', "sh", *opengl("nested")]
    (source,) = record(LLVMPIPE, limited, MESA_SHADER_CACHE_DISABLE="true").capture.sources
    assert "no room for its records (File too large)" in source.warnings[0]


def test_a_paused_recording_stores_nothing(record):
    assert record(LLVMPIPE, opengl("nested"), window=Window(paused=True)).capture is None


def test_cuda_and_vulkan_share_a_timeline(tmp_path):
    code = """
        import gpugauge as gg
        from tests.backends.vulkan.rig import device_with_job
        with device_with_job() as (on, job):
            for _ in range(3):
                add(); gpu.synchronize(); time.sleep(0.02)
                on.execute(job); time.sleep(0.02)
    """
    variables = {name: value for name, value in LLVMPIPE.environment().items() if name not in os.environ}
    paths = os.pathsep.join([str(ROOT), stand_in.environment()["PYTHONPATH"]])
    done = stand_in.recorded(tmp_path, code, **variables, PYTHONPATH=paths)
    assert done.status == 0, done.err
    assert len({source.clock.domain for source in done.capture.sources}) == 1
    order = done.sql("""
        select work.kind from work join sources using (source) where work.kind in ('kernel', 'submission')
        order by clock.origin_ns + submit_ns
    """)
    assert order == [("kernel",), ("submission",)] * 3


def test_a_ring_wraps_round_and_refuses_what_it_has_no_room_for(tmp_path):
    writer = Ring(tmp_path / "a.ring", create=True)
    reader = Ring(tmp_path / "a.ring")
    for turn in range(5):
        records = [(turn, bytes([turn]) * 3_000_001)]
        assert [writer.write(records) for _ in range(3)] == [True, True, False]
        assert reader.read() == records * 2
    assert reader.has_writer()
    writer.close()
    assert not reader.has_writer()
