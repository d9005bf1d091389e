"""However a program ends, what had finished is kept, and what is missing is said."""

import platform
import signal
import subprocess
import sys
import time

import pytest

from tests.probe import stand_in
from tests.probe.stand_in import recorded

WORK = "for _ in range(100): add()\ngpu.synchronize()\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os._exit(3)", 3),
        ("os.execlp('sh', 'sh', '-c', 'exit 4')", 4),
        ("os.kill(os.getpid(), 15); time.sleep(60)", 128 + signal.SIGTERM),
        ("import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); os.abort()", 128 + signal.SIGABRT),
        ("os.kill(os.getpid(), 10); time.sleep(60)", 128 + signal.SIGUSR1),
        ("raise KeyboardInterrupt", 128 + signal.SIGINT),
    ],
)
def test_ordinary_endings_lose_nothing(tmp_path, ending, status):
    run = recorded(tmp_path, WORK + ending)
    assert (run.status, run.sql("select count(stack) from work")) == (status, [(100,)])
    assert [(source.complete, source.lost) for source in run.capture.sources] == [(True, 0)]


def test_an_interrupt_during_a_collection_still_reaches_the_program(tmp_path):
    code = """
        import ctypes, functools, gc, pickle, weakref
        class Cycle: pass
        add(); assert pickle.loads(pickle.dumps(os._exit)) is os._exit
        garbage = Cycle(); garbage.own = garbage
        interrupt = ctypes.PyDLL(None)["raise"]; interrupt.argtypes = (ctypes.c_int, ctypes.py_object)
        kept = weakref.ref(garbage, functools.partial(interrupt, 2)); del garbage
        gc.collect()
        print("went on")
    """
    run = recorded(tmp_path, code)
    assert (run.status, run.out) == (128 + signal.SIGINT, ""), run.err


def test_a_killed_worker_keeps_a_rank_that_it_learnt_late(tmp_path):
    code = """
        import gc
        add(); os.environ.update(RANK="3", WORLD_SIZE="4")
        time.sleep(0.25); gc.collect(); os.kill(os.getpid(), 9)
    """
    assert [source.rank for source in recorded(tmp_path, code).capture.sources] == [3]


def test_workers_that_are_forked_spawned_or_terminated_lose_nothing(tmp_path):
    code = """
        import multiprocessing, os, gpu
        def work(name):
            gpu.start()
            for _ in range(100): gpu.kernel(name)()
            gpu.synchronize()
        if __name__ == "__main__":
            with gpu.nvtx("before a fork"): pass
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool: pool.map(work, [method])
            work("main")
            if not os.fork(): os._exit(0)
            os.wait()
    """
    run = recorded(tmp_path, code, prelude="")
    found = run.sql("select name, count(stack), count(distinct pid) from work group by 1 order by 1")
    assert found == [(name, 100, 1) for name in ("fork", "main", "spawn")]
    assert [(source.complete, source.program) for source in run.capture.sources] == [(True, "program.py")] * 3


def test_a_killed_program_shows_where_it_hung(tmp_path):
    code = """
        import gpugauge as gg
        for _ in range(100): add()
        gpu.synchronize(); time.sleep(0.5)
        threading.Timer(0.3, os.kill, (os.getpid(), 9)).start()
        with gg.scope("step"), gpu.nvtx("all_reduce"):
            gpu.kernel("_Z4hangv", us=1e9)()
            gpu.synchronize()
    """
    run = recorded(tmp_path, code)
    (source,) = run.capture.sources
    assert (run.status, source.complete, source.lost) == (128 + signal.SIGKILL, False, 1)
    assert "1 launch has no record of its work. The last: hang at program.py:7." in source.warnings[0]
    assert run.sql("select count(*) from work") == [(100,)]
    assert run.sql("select path from scopes order by start_ns") == [("step",), ("step/all_reduce",)]
    assert run.sql("select line from calls join stacks on id = stack order by start_ns") == [(4,), (8,)]


def test_a_killed_program_keeps_what_had_finished_before_a_kernel_that_was_queued_with_it(tmp_path):
    code = """
        import glob
        for _ in range(330): add()
        gpu.kernel("endless", us=1e9)()
        while not glob.glob("t.gauge/work/*.parquet"): time.sleep(0.02)
        os.kill(os.getpid(), 9)
    """
    run = recorded(tmp_path, code)
    assert (run.sql("select count(*) from work"), run.capture.sources[0].lost) == ([(330,)], 1)


redirects_libc = pytest.mark.skipif(platform.machine() != "x86_64", reason="only there is libc redirected")


@redirects_libc
@pytest.mark.parametrize("ending", ["_exit(3)", "execlp(b'sh', b'sh', b'-c', b'exit 3', None)"])
@pytest.mark.parametrize("start", [recorded, stand_in.alone])
def test_native_code_that_ends_a_python_loses_nothing(tmp_path, start, ending):
    code = "import ctypes, subprocess, gpugauge as gg\n"
    code += "" if start is recorded else "gg.record('t.gauge').__enter__()\n"
    code += f"assert subprocess.call(['sh', '-c', 'exit 5']) == 5\n{WORK}ctypes.PyDLL(None).{ending}"
    run = start(tmp_path, code)  # this returns only once the collector has closed its stderr too
    assert (run.status, run.sql("select count(stack) from work")) == (3, [(100,)])
    assert [(source.complete, source.lost) for source in run.capture.sources] == [(True, 0)]


@redirects_libc
@pytest.mark.parametrize(("ending", "status"), [("_exit", 3), ("exec", 4), ("handler", signal.SIGUSR1)])
def test_a_native_program_that_skips_its_exit_handlers_loses_nothing(tmp_path, ending, status):
    source, driver = stand_in.HERE / "programs" / "native.c", stand_in.folder() / "libcuda.so.1"
    subprocess.run(["cc", source, driver, "-pthread", "-o", tmp_path / "native"], check=True)
    run = stand_in.run(tmp_path, [*stand_in.gpugauge_run(), "./native", ending])
    assert (run.status, run.sql("select count(*) from work")) == (status, [(60000,)])
    assert [(source.complete, source.lost) for source in run.capture.sources] == [(True, 0)]


def test_a_signal_ends_a_program_whose_records_cannot_be_saved(tmp_path):
    code = """
        add(); threading.Thread(target=gpu.driver.stand_in_hang).start()
        time.sleep(0.2); os.kill(os.getpid(), 15); time.sleep(60)
    """
    assert recorded(tmp_path, code).status == 128 + signal.SIGTERM


def test_a_gpu_fault_keeps_what_had_finished_and_names_the_kernel(tmp_path):
    run = recorded(tmp_path, WORK + "gpu.kernel('index', us=-5)()\ngpu.synchronize(); add()")
    (source,) = run.capture.sources
    assert (source.complete, source.lost, run.sql("select count(*) from work")) == (False, 1, [(100,)])
    assert "The last: index at program.py:4." in source.warnings[0]


def test_a_program_goes_on_when_its_collector_dies(tmp_path):
    code = """
        add(); os.kill(os.getppid(), 9)
        for _ in range(400_000): add()
        print("finished")
    """
    stand_in.write_program(tmp_path, code)
    (tmp_path / "tmp").mkdir()
    run = stand_in.run(
        tmp_path, [*stand_in.gpugauge_run(), sys.executable, "program.py"], TMPDIR=str(tmp_path / "tmp")
    )
    assert (run.status, run.out) == (-signal.SIGKILL, "finished\n")
    while list((tmp_path / "tmp").iterdir()):  # the collector's folder goes a moment after it
        time.sleep(0.05)


def test_a_run_leaves_no_files_and_a_child_that_outlives_it_goes_on(tmp_path):
    code = """
        add()
        print(oct(os.stat(os.environ["GPUGAUGE_COLLECTOR"]).st_mode)[-3:], flush=True)
        assert os.path.basename(os.environ["GPUGAUGE_COLLECTOR"]) not in open("/proc/net/unix").read()
        open("started", "w").close()
        while os.listdir("tmp"): add(); time.sleep(0.01)
        print("finished")
    """
    stand_in.write_program(tmp_path, code)
    (tmp_path / "tmp").mkdir()
    shell = f"{sys.executable} program.py & until [ -e started ]; do sleep 0.05; done"
    run = stand_in.run(tmp_path, [*stand_in.gpugauge_run(), "sh", "-c", shell], TMPDIR=str(tmp_path / "tmp"))
    assert (run.status, run.out) == (0, "700\nfinished\n")
    assert [(source.complete, source.lost) for source in run.capture.sources] == [(True, 0)]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STAND_IN_VERSION": "139900", "STAND_IN_LONGER_KERNELS": "40"}, None),
        (
            {"STAND_IN_VERSION": "139900", "STAND_IN_GRID": "0"},
            "13.99 is newer than this gpugauge, and its records",
        ),
        ({"STAND_IN_VERSION": "140000"}, "CUPTI 14.0 is too new"),
    ],
)
def test_a_newer_cupti_is_accepted_only_if_its_records_read_right(tmp_path, variables, message):
    run = recorded(tmp_path, WORK, **variables)
    assert (run.status, run.sql("select count(*) from work")) == (0, [(0 if message else 100,)])
    assert message is None or message in run.capture.sources[0].no_work_reason
