import os
import time

import loky
import pytest

from gpugauge import GaugeError, InputError
from gpugauge.parallel import local
from gpugauge.parallel.local import local_map, mapper
from tests.parallel.rank_files import write_ranks


@pytest.fixture
def eager(monkeypatch):
    """A pool starts at once, and takes over while this process sleeps through its items."""
    monkeypatch.setattr(local, "_WORTH_A_POOL_S", 0)
    monkeypatch.setattr(local, "_LOOK_EVERY_S", 0.01)


def here_or_there(action):
    # A closure goes to the workers by value, so they need not import this file.
    parent = os.getpid()
    return lambda item: (time.sleep(0.2), item, parent)[1:] if os.getpid() == parent else action(item)


def test_a_small_job_stays_in_this_process():
    assert list(local_map(lambda n: (n, os.getpid()), range(50))) == [(n, os.getpid()) for n in range(50)]


def test_a_long_job_moves_to_other_processes_and_keeps_its_order(eager):
    results = list(local_map(here_or_there(lambda item: (item, os.getpid())), range(200), jobs=2))
    assert [item for item, _ in results] == list(range(200))
    assert results[0][1] == os.getpid() != results[-1][1]


def test_a_workers_error_is_raised_as_it_is(eager):
    def fail(item):
        raise InputError("rank-3.json is bad")

    with pytest.raises(InputError, match=r"^rank-3\.json is bad$"):
        list(local_map(here_or_there(fail), range(200), jobs=2))


def test_a_worker_that_dies_is_an_error_and_not_a_hang(eager):
    with pytest.raises(GaugeError, match="worker process died"):
        list(local_map(here_or_there(lambda item: os._exit(1)), range(200), jobs=2))


def test_a_worker_that_dies_while_items_are_still_handed_out_is_an_error_too(eager, monkeypatch):
    submit = loky.ProcessPoolExecutor.submit

    def submit_and_wait(*given):
        future = submit(*given)
        future.exception()
        return future

    monkeypatch.setattr(loky.ProcessPoolExecutor, "submit", submit_and_wait)
    with pytest.raises(GaugeError, match="worker process died"):
        list(local_map(here_or_there(lambda item: os._exit(1)), range(200), jobs=2))


def test_jobs_must_be_positive():
    with pytest.raises(InputError, match="at least 1"), mapper(jobs=0):
        pass


def test_a_script_without_a_main_guard_runs_once_under_spawn(python, tmp_path):
    write_ranks(tmp_path / "ranks", 60)
    (tmp_path / "script.py").write_text(
        "import multiprocessing\n"
        "import gpugauge as gg, gpugauge.parallel.local as workers\n"
        "multiprocessing.set_start_method('spawn')\n"
        "workers._WORTH_A_POOL_S, workers._LOOK_EVERY_S = 0, 0.001\n"
        # Only this process is slowed, and it counts the files that it reads itself.
        "import time, gpugauge.importing.filling as importing\n"
        "writer, here = importing.SourceWriter, []\n"
        "importing.SourceWriter = lambda *given: here.append(time.sleep(0.5)) or writer(*given)\n"
        "print('began', flush=True)\n"
        "print(len(gg.open('ranks', jobs=2).table('work')))\n"
        "print(len(here) < 60)\n"
    )
    done = python("script.py", cwd=tmp_path)
    assert (done.status, done.out.split(), done.err) == (0, ["began", "180", "True"], "")
