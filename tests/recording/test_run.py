"""`gpugauge run` and `gg.record` on real processes. Without a GPU, they record scopes and frames."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

import gpugauge as gg

GPUGAUGE = [sys.executable, "-m", "gpugauge"]
STEPPING = """
    import time, gpugauge as gg
    print("ready", flush=True)
    while True:
        with gg.scope("step"): time.sleep(0.01)
        gg.frame()
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def popen(code, *options, arguments=(), **environment):
        (tmp_path / "program.py").write_text(textwrap.dedent(code))
        program = [sys.executable, "program.py", *arguments]
        command = [*GPUGAUGE, "run", "-o", "t.gauge", *options, "--", *program]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen(
                command, cwd=tmp_path, env=os.environ | environment, start_new_session=True, **pipes
            )
        )
        return started[-1]

    yield popen
    for each in started:
        if each.poll() is None:
            os.killpg(each.pid, signal.SIGKILL)
        each.communicate()


def paths(tmp_path):
    return sorted(gg.open(tmp_path / "t.gauge").table("scopes")["path"].to_pylist())


def wait_for_frames(tmp_path):
    while not list(tmp_path.glob("t.gauge/frames/*.parquet")):
        time.sleep(0.05)


def test_the_program_is_left_alone(start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("THEIRS = 1")
    run = start(
        """
        import sys, signal, sitecustomize
        print("numpy" in sys.modules, sitecustomize.THEIRS, any("bootstrap" in entry for entry in sys.path))
        import gpugauge
        print(sys.argv[1:], signal.getsignal(signal.SIGTERM) == signal.SIG_DFL, type(__import__).__name__)
        with gpugauge.scope("only"): sys.exit(5)
        """,
        arguments=["--force", "s3cret", "a b"],
        PYTHONPATH=os.pathsep.join([str(tmp_path / "site"), *sys.path]),
    )
    out, err = run.communicate()
    assert out == "False 1 False\n['--force', 's3cret', 'a b'] True builtin_function_or_method\n"
    assert (run.returncode, paths(tmp_path)) == (5, ["only"])
    assert "no GPU work" in err
    assert "rocprofv3" in err
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.glob("t.gauge/**/*.json"))


def test_children_of_every_kind_join_with_their_ranks(start, tmp_path):
    run = start("""
        import multiprocessing, os, gpugauge as gg
        def work(method, rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="3")
            with gg.scope(method): pass
        if __name__ == "__main__":
            os.chdir("/")
            for job in zip(("fork", "spawn", "forkserver"), range(3)):
                with gg.scope("parent"):
                    child = multiprocessing.get_context(job[0]).Process(target=work, args=job)
                    child.start(); child.join()
    """)
    assert run.wait() == 0
    assert paths(tmp_path) == ["fork", "forkserver", "parent", "parent", "parent", "spawn"]
    assert [(s.rank, s.complete) for s in gg.open(tmp_path / "t.gauge").sources] == [
        (r, True) for r in (None, 0, 1, 2)
    ]


def test_a_killed_run_leaves_a_capture_that_says_so(start, tmp_path):
    run = start(STEPPING)
    wait_for_frames(tmp_path)
    os.killpg(run.pid, signal.SIGKILL)
    run.wait()
    summary = gg.open(tmp_path / "t.gauge").summary()
    assert summary.processes[0].frames > 5
    assert any("incomplete" in warning for warning in summary.warnings)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_program(start, tmp_path, sent):
    run = start(STEPPING)
    wait_for_frames(tmp_path)
    run.send_signal(sent)
    assert " steps" in run.communicate()[1]
    assert run.returncode == 128 + sent
    assert gg.open(tmp_path / "t.gauge").sources[0].complete


def test_start_and_stop_make_a_source_of_each_window(start, tmp_path, cli):
    run = start(STEPPING, "--paused")
    run.stdout.readline()
    for windows in (1, 2):
        assert cli("start", tmp_path / "t.gauge").status == 0
        time.sleep(0.2)
        assert cli("stop", tmp_path / "t.gauge").status == 0
        assert [s.complete for s in gg.open(tmp_path / "t.gauge").sources] == [True] * windows
    run.terminate()
    run.wait()
    assert "Nothing is running" in cli("start", tmp_path / "t.gauge").err


def test_delay_and_duration_choose_a_window(start, tmp_path):
    run = start(
        """
        import glob, time, gpugauge as gg
        for name, on in (("early", True), ("inside", False)):
            with gg.scope(name): pass
            while bool(glob.glob("t.gauge/.runs/*/recording")) != on: time.sleep(0.01)
        with gg.scope("late"): pass
        """,
        "--delay=2",
        "--duration=1",
    )
    assert (run.wait(), paths(tmp_path)) == (0, ["inside"])


def test_hosts_join_one_capture_only_when_asked(start, tmp_path):
    code = "import gpugauge as gg\nwith gg.scope('a'): pass"
    assert [start(code, *options).wait() for options in ((), (), ("--append",))] == [0, 2, 0]
    assert paths(tmp_path) == ["a", "a"]


def test_a_program_that_is_not_python_or_not_there(cli, tmp_path):
    done = cli("run", "-o", tmp_path / "t.gauge", "sh", "-c", "exit 3")
    assert (done.status, "no CUDA work" in done.err) == (3, True)
    done = cli("run", "-o", tmp_path / "u.gauge", "train.py")
    assert (done.status, "python train.py" in done.err, (tmp_path / "u.gauge").exists()) == (2, True, False)


def test_light_is_refused_beside_what_it_leaves_out(cli, tmp_path):
    done = cli("run", "-o", tmp_path / "t.gauge", "--light", "--frame-on", "adam", sys.executable, "-c", "")
    assert (done.status, "Choose one" in done.err) == (2, True)
    with pytest.raises(gg.InputError, match="Choose one"):
        gg.record(tmp_path / "t.gauge", light=True, api=True)
    assert not (tmp_path / "t.gauge").exists()


def test_a_full_disk_stops_the_recording_and_not_the_program(python, tmp_path):
    code = """
        import os, resource, time, gpugauge as gg
        with gg.record("t.gauge"):
            collector = int(open(f"/proc/self/task/{os.getpid()}/children").read())
            resource.prlimit(collector, resource.RLIMIT_FSIZE, (100, 100))
            for _ in range(150):
                with gg.scope("step"): time.sleep(0.01)
        print("finished")
    """
    done = python("-c", textwrap.dedent(code), cwd=tmp_path)
    assert (done.status, done.out) == (0, "finished\n")
    assert done.err.count("the recording has stopped") == 1
    assert not gg.open(tmp_path / "t.gauge").sources[0].complete


def test_without_the_probe_and_a_driver_scopes_and_frames_are_still_recorded(tmp_path, monkeypatch):
    monkeypatch.setattr("gpugauge.api.recording.LIBRARY", tmp_path / "absent.so")
    monkeypatch.setattr("gpugauge.backends.cuda.driver.is_installed", lambda: False)
    monkeypatch.setattr(subprocess, "Popen", None)
    with gg.record(tmp_path / "t.gauge", frame_on="last") as recording:
        for _ in range(2):
            with gg.scope("step"), gg.scope("a/b"):
                pass
            gg.frame()
        with gg.scope("last"):
            pass
    assert paths(tmp_path) == ["last", "step", "step", "step/a/b", "step/a/b"]
    assert '["step", "a/b"]' in recording.open().table("scopes")["scope_levels"].to_pylist()
    assert [(source.frames, source.complete) for source in recording.open().sources] == [(3, True)]


def test_an_error_in_the_block_keeps_what_was_recorded(tmp_path):
    with pytest.raises(ZeroDivisionError), gg.record(tmp_path / "t.gauge"), gg.scope("failing"):
        raise ZeroDivisionError
    assert paths(tmp_path) == ["failing"]
    with pytest.raises(gg.InputError, match="exists"), gg.record(tmp_path / "t.gauge"):
        pass
    assert paths(tmp_path) == ["failing"]


def test_a_block_that_is_never_left_ends_with_the_program(python, tmp_path):
    code = "import gpugauge as gg; kept = gg.record('t.gauge').__enter__(); gg.scope('only')(int)()"
    done = python("-c", code, cwd=tmp_path)
    assert (done.status, done.err, paths(tmp_path)) == (0, "", ["only"])
    assert gg.open(tmp_path / "t.gauge").sources[0].complete
