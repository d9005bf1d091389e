"""A real Dask scheduler and two workers, each a process of its own, on loopback."""

import json
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import gpugauge as gg
from gpugauge.importing.filling import import_trace
from gpugauge.importing.inputs import sort_inputs
from gpugauge.parallel import cluster
from tests.parallel.rank_files import FAILS_WHEN_READ, kernels_by_rank, write_ranks

# Holds the first worker that writes a source's rows just there, with the source unfinished.
STALL = """
import os, time
from gpugauge.capture.writer import SourceWriter
def stalling(self, complete=True, close=SourceWriter.close):
    if self.source.rank == 5:
        self.flush()
        try:
            os.symlink(str(os.getpid()), "stalled")
            time.sleep(200)
        except FileExistsError:
            pass
    close(self, complete)
SourceWriter.close = stalling
"""


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "stall.py").write_text(STALL)
    common = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common += ["--scheduler-file", "scheduler.json"]
    worker = [
        "worker",
        "--nthreads",
        "1",
        "--no-nanny",
        "--local-directory",
        ".",
        "--preload",
        str(folder / "stall.py"),
    ]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "dask", *role, *common], cwd=folder, stderr=subprocess.DEVNULL
        )
        for role in (["scheduler", "--port", "0"], worker, worker)
    ]
    try:
        described = folder / "scheduler.json"
        wait_for(lambda: described.exists() and described.read_text().endswith("}"))
        address = json.loads(described.read_text())["address"]
        with cluster.connect(address) as client:
            client.wait_for_workers(2, timeout=120)
        yield address, folder, {process.pid: process for process in processes[1:]}
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_worker_killed_midway_changes_nothing_and_doubles_no_row(dask, cli, tmp_path):
    address, folder, workers = dask
    ranks = write_ranks(tmp_path / "ranks", 12, kernels=20)

    def kill_the_stalled_worker():
        wait_for((folder / "stalled").is_symlink)
        workers[int(str((folder / "stalled").readlink()))].kill()

    killer = threading.Thread(target=kill_the_stalled_worker, daemon=True)
    killer.start()
    done = cli("import", ranks, "-o", tmp_path / "job.gauge", "--cluster", address, "--json")
    killer.join()

    assert sorted(process.poll() is None for process in workers.values()) == [False, True]
    assert done.json() == cli("summary", tmp_path / "job.gauge", "--json").json()
    on_cluster, local = gg.open(tmp_path / "job.gauge"), gg.open(ranks)
    assert kernels_by_rank(on_cluster) == dict.fromkeys(range(12), 20)
    assert on_cluster.table("work").drop_columns("source") == local.table("work").drop_columns("source")
    assert [source.complete for source in on_cluster.sources] == [True] * 12
    assert [path.name for path in tmp_path.rglob(".*")] == []


def test_summary_and_report_give_the_same_on_the_cluster(dask, python, tmp_path):
    ranks = write_ranks(tmp_path / "ranks", 4, kernels=20)
    here, there = (
        python("-m", "gpugauge", "summary", ranks, "--json", *where) for where in ([], ["--cluster", dask[0]])
    )
    assert (there.json(), there.err) == (here.json(), "")
    pages = [
        gg.open(ranks, cluster=at).report(tmp_path / "a.html", force=True).read_bytes()
        for at in (None, dask[0])
    ]
    assert pages[0] == pages[1]


def test_a_bad_file_on_the_cluster_is_named_and_leaves_no_capture(dask, cli, tmp_path):
    ranks = write_ranks(tmp_path / "ranks", 3)
    (ranks / "rank-3.json").write_bytes(FAILS_WHEN_READ)
    done = cli("import", ranks, "-o", tmp_path / "job.gauge", "--cluster", dask[0])
    assert done.status == 2
    assert "rank-3.json" in done.err
    assert list(tmp_path.iterdir()) == [ranks]


def test_a_worker_without_the_shared_storage_says_so(tmp_path):
    (trace,) = sort_inputs([write_ranks(tmp_path, 1)]).traces
    with pytest.raises(gg.InputError, match="storage that every worker has"):
        import_trace(Path(tmp_path, "not-mounted"), (0, trace))


def test_an_address_where_no_scheduler_listens(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        done = cli("import", write_ranks(tmp_path, 1), "-o", tmp_path / "job.gauge", "--cluster", address)
    assert done.status == 2
    assert f"No Dask scheduler answers at {address}" in done.err


def test_a_cluster_that_has_lost_all_its_workers_is_an_error_and_not_a_hang(dask, cli, tmp_path, monkeypatch):
    address, _, workers = dask
    for process in workers.values():
        process.kill()
    monkeypatch.setattr(cluster, "_LOOK_EVERY_S", 0.1)
    monkeypatch.setattr(cluster, "NO_WORKER_TIMEOUT_S", 0.3)
    done = cli("import", write_ranks(tmp_path, 1), "-o", tmp_path / "job.gauge", "--cluster", address)
    assert done.status == 2
    assert f"dask worker {address}" in done.err
