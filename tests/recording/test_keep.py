from datetime import timedelta

import pyarrow as pa
import pytest

import gpugauge as gg
from gpugauge.model.source import Clock, Source
from gpugauge.model.tables import Batch
from gpugauge.recording.settings import parse_keep
from gpugauge.recording.writer import LiveWriter
from tests.probe.stand_in import recorded

SECOND = 10**9


def test_run_keeps_the_latest_work_of_each_task_with_its_scope_and_line(tmp_path):
    code = """
        import asyncio, glob, json, gpugauge as gg
        def has_dropped():
            sources = [json.load(open(name)) for name in glob.glob("t.gauge/sources/*.json")]
            return any(t["dropped_rows"] for s in sources for t in s["tables"] if t["name"] == "work")
        async def request(name):
            with gg.scope(name):
                await asyncio.sleep(0.01)
                gpu.kernel(name)()
        async def serve():
            await asyncio.gather(request("a/b"), request("c"))
        gpu.kernel("first")()
        while not has_dropped():
            asyncio.run(serve())
        asyncio.run(serve())
    """
    run = recorded(tmp_path, code, "--keep", "1s")
    assert run.status == 0 and "It dropped what came before" in " ".join(run.err.split()), run.err
    found = run.sql("select distinct name, scope, line from work join stacks on stacks.id = stack order by 1")
    assert found == [("a/b", "a/b", 9), ("c", "c", 9)]
    assert sorted(scope.path for scope in run.capture.summary().scopes) == ["a/b", "c"]
    assert [(source.complete, source.keep_ns) for source in run.capture.sources] == [(True, SECOND)]


def test_processes_that_have_ended_are_dropped_too_once_another_moves_the_window_on(tmp_path):
    def sink(pid, start_s):
        clock = Clock(domain="one", origin_ns=start_s * SECOND)
        return LiveWriter(tmp_path, Source(kind="recording", pid=pid, clock=clock, keep_ns=4 * SECOND))

    idle, sources = sink(99, 0), []
    for pid in range(12):
        worker = sink(pid, 3 * pid)
        worker.write(Batch("stacks", pa.table({"id": [1]})))
        for second in range(3 * pid, 3 * pid + 3):
            worker.write(
                Batch("work", pa.table({"start_ns": [second * SECOND], "end_ns": [second * SECOND + 5]}))
            )
            worker.flush((second + 1) * SECOND)
            sources.append(len(gg.open(tmp_path).sources))
        worker.close((3 * pid + 3) * SECOND, complete=True)
    idle.close(999 * SECOND, complete=True)
    capture = gg.open(tmp_path)
    assert max(sources) <= 6 and len(list(tmp_path.glob("stacks/*"))) <= 4
    assert 4 <= len(capture.table("work")) <= 6 and all(source.complete for source in capture.sources)
    assert sum(source.dropped_sources or 0 for source in capture.sources) == 13 - len(capture.sources)
    assert any("earlier processes or windows" in warning for warning in capture.summary().warnings)


def test_a_length_needs_a_unit_and_must_be_more_than_nothing(tmp_path):
    assert parse_keep("--keep", "1.5h") == parse_keep("keep=", timedelta(minutes=90)) == 5400 * SECOND
    for keep, cause in (
        (600, "is not a time"),
        ("10m", "is not a time"),
        ("0", "nothing"),
        ("-1s", "nothing"),
    ):
        with pytest.raises(gg.InputError, match=cause):
            gg.record(tmp_path / "a.gauge", keep=keep)
