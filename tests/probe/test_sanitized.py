"""The probe, built with warnings as errors and with sanitizers, against the stand-in for CUPTI."""

import signal
import subprocess
import sys

import pytest

from gpugauge.probe import build
from tests.probe import stand_in

SANITIZERS = ["-g", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
NATIVE = stand_in.HERE / "programs" / "native.c"


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The start of a command that runs a program with that probe in place of the installed one."""
    probe = tmp_path_factory.mktemp("probe") / build.LIBRARY.name
    build.compile_library(probe, ["-Werror", *SANITIZERS])
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    names = ("CUDA_INJECTION64_PATH", "NVTX_INJECTION64_PATH", "GPUGAUGE_PROBE")
    # A buffer that is lent at exit is no leak, and Python has leaks of its own.
    options = "ASAN_OPTIONS=detect_leaks=0"
    return ["env", f"LD_PRELOAD={runtime}", options, *(f"{name}={probe}" for name in names)]


@pytest.mark.parametrize(
    ("ending", "flags", "status"), [("exits", ["-g"], 0), ("terminated", ["-no-pie"], 128 + signal.SIGTERM)]
)
def test_a_native_program_with_threads_and_a_fork(tmp_path, sanitized, ending, flags, status):
    driver = stand_in.folder() / "libcuda.so.1"
    subprocess.run(["cc", *flags, NATIVE, driver, "-pthread", "-o", tmp_path / "native"], check=True)
    run = stand_in.run(tmp_path, [*stand_in.gpugauge_run(), *sanitized, "./native", ending])
    assert (run.status, "Sanitizer" in run.err, "runtime error" in run.err) == (status, False, False), run.err
    (source,) = run.capture.sources
    assert (source.program, source.complete, source.lost) == ("native", True, 0)
    assert source.launch_overhead_ns >= 0

    callers = "from work join stacks on stacks.id = stack where stacks.user"
    found = run.sql(f"select scope, name, function, line, count(*) {callers} group by all")
    lines = (15, 16) if "-g" in flags else (None, None)
    assert sorted(found) == [
        (scope, name, function, line, 15000)
        for scope in ("main", "other")
        for name, function, line in zip(("first", "second"), ("forward", "backward"), lines, strict=True)
    ]


def test_a_python_whose_threads_and_code_come_and_go_while_it_is_sampled(tmp_path, sanitized):
    code = """
        import gpugauge as gg
        def dive(depth): return dive(depth - 1) if depth else add()
        def work(number):
            with gg.scope("thread"):
                exec(compile("\\n" * number + "dive(600 if number == 7 else 3)", "<made>", "exec"))
        for first in range(0, 200, 20):
            threads = [threading.Thread(target=work, args=(first + n,)) for n in range(20)]
            for thread in threads: thread.start()
            for thread in threads: thread.join()
        def forever():
            while True: gpu.kernel("daemon")(); time.sleep(1e-4)
        threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.05)
    """
    stand_in.write_program(tmp_path, code)
    run = stand_in.run(tmp_path, [*stand_in.gpugauge_run(), *sanitized, sys.executable, "program.py"])
    assert (run.status, "Sanitizer" in run.err, "runtime error" in run.err) == (0, False, False), run.err
    assert run.sql("select count(stack) from work where scope = 'thread'") == [(200,)]
    # The one stack that is too deep keeps its innermost frames.
    assert set(run.sql("select line from stacks where file = '<made>'")) >= {
        (n + 1,) for n in range(200) if n != 7
    }
