import asyncio
import contextlib
import inspect
import itertools
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import pyarrow as pa
import pytest
import uvloop

import gpugauge as gg
from gpugauge.attribution.attributor import Attributor
from gpugauge.attribution.ranges import STILL_OPEN
from gpugauge.model.scopes import ScopeLog
from gpugauge.model.task_scopes import leave_suspended
from tests.attribution.ranges import ranges_of


class Recording:
    """A listener and the join, on a clock that ticks whenever it is read."""

    def __init__(self):
        self._now = itertools.count(1).__next__
        self._log = ScopeLog(lambda _: self._now())
        self._work = []

    def launch(self, name):
        self._work.append({"name": name, "thread": threading.get_native_id(), "submit_ns": self._now()})

    def __enter__(self):
        self._log.start()
        return self

    def __exit__(self, *_):
        self._log.stop()
        leave_suspended(self._log)
        attributor = Attributor()
        attributor.add_ranges(ranges_of((path.rpartition("/")[2], *row) for path, *row in self._log.closed))
        if self._work:
            work = attributor.attribute(pa.Table.from_pylist(self._work)).to_pylist()
            self.work = {(row["name"], row["scope"]) for row in work}
        self.rows = attributor.retire(STILL_OPEN)[0].rows.to_pylist()
        self.scopes = Counter(row["path"] for row in self.rows)


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    return asyncio.run if request.param == "asyncio" else uvloop.run


def test_each_task_has_its_own_scopes_and_its_own_work(run):
    async def request(name):
        with gg.scope(name):
            for _ in range(3):
                r.launch(name)
                await asyncio.sleep(0)
                with gg.scope("decode"):
                    await asyncio.sleep(0.001)
                    r.launch(f"{name} token")

    async def unscoped():
        for _ in range(5):
            await asyncio.sleep(0)
            r.launch("other")

    async def main():
        with gg.scope("start"):
            await asyncio.sleep(0)
        await asyncio.gather(unscoped(), *map(request, ["alice", "bob"] * 100))

    with Recording() as r, gg.scope("serve"):
        run(main())
        r.launch("after")
    assert r.work == {
        *((name, f"serve/{name}") for name in ("alice", "bob")),
        *((f"{name} token", f"serve/{name}/decode") for name in ("alice", "bob")),
        ("other", "serve"),
        ("after", "serve"),
    }
    calls = {"alice": 100, "bob": 100, "alice/decode": 300, "bob/decode": 300}
    assert r.scopes == {
        "serve": 1,
        "serve/start": 1,
        **{f"serve/{path}": count for path, count in calls.items()},
    }
    requests = [row for row in r.rows if row["path"] == "serve/alice"]
    assert max(row["start_ns"] for row in requests) < min(row["end_ns"] for row in requests)


def test_a_task_that_was_queued_before_the_first_scope_stays_out_of_it():
    @gg.scope("first")
    async def first():
        await asyncio.sleep(0)

    async def second():
        r.launch("second")

    async def main():
        await asyncio.gather(first(), second())

    with Recording() as r:
        asyncio.run(main())
    assert r.work == {("second", None)}


def test_tasks_and_threads_begin_in_the_scope_that_started_them(run):
    def in_thread():
        r.launch("thread")
        with gg.scope("inner"):
            r.launch("inner")

    async def child():
        await asyncio.sleep(0)
        r.launch("child")

    async def request(name):
        with gg.scope(name):
            await asyncio.gather(child(), asyncio.to_thread(in_thread))
            late = asyncio.create_task(child())
        await late

    async def main():
        await asyncio.gather(request("a"), request("b"))

    with Recording() as r:
        run(main())
    assert r.work == {
        (work, name + end)
        for name in "ab"
        for work, end in [("child", ""), ("thread", ""), ("inner", "/inner")]
    }
    assert r.scopes == {"a": 1, "b": 1, "a/inner": 1, "b/inner": 1}


def test_a_task_without_a_scope_does_not_get_that_of_another_tasks_thread():
    begun, launched = threading.Event(), threading.Event()

    @gg.scope("request")
    async def request():
        await asyncio.to_thread(lambda: (begun.set(), launched.wait()))

    async def main():
        task = asyncio.create_task(request())
        while not begun.is_set():
            await asyncio.sleep(0)
        r.launch("other")
        launched.set()
        await task

    with Recording() as r:
        asyncio.run(main())
    assert r.work == {("other", None)}


def test_a_task_can_still_hand_work_to_another_process():
    @gg.scope("a")
    async def main():
        with ProcessPoolExecutor(1) as pool:
            return await asyncio.get_running_loop().run_in_executor(pool, abs, -3)

    with Recording():
        assert asyncio.run(main()) == 3


def test_tasks_that_are_cancelled_or_outlast_the_recording_keep_their_scopes(run):
    async def waiting(name):
        with gg.scope(name), gg.scope("wait"):
            try:
                await asyncio.Event().wait()
            finally:
                r.launch(name)

    async def main():
        with r:
            tasks = [asyncio.create_task(waiting(name)) for name in ("cancelled", "unfinished")]
            await asyncio.sleep(0.001)
            tasks[0].cancel()
            await asyncio.wait(tasks[:1])

    r = Recording()
    run(main())
    assert r.work == {("cancelled", "cancelled/wait")}
    assert r.scopes == dict.fromkeys(["cancelled", "cancelled/wait", "unfinished", "unfinished/wait"], 1)


def test_a_decorated_generator_is_in_its_scope_only_while_it_runs():
    @gg.scope("load")
    def loader():
        try:
            r.launch((yield 1))
            yield 2
        except KeyError:
            r.launch("caught")
            return 7

    assert inspect.isgeneratorfunction(loader)
    with Recording() as r:
        running = loader()
        assert [next(running), running.send("sent")] == [1, 2]
        r.launch("consumer")
        with pytest.raises(StopIteration, match="7"):
            running.throw(KeyError())
        abandoned = loader()
        next(abandoned)
        abandoned.close()
    assert r.work == {("sent", "load"), ("caught", "load"), ("consumer", None)}


def test_a_decorated_async_generator_is_in_its_scope_only_while_it_runs(run):
    @gg.scope("stream")
    async def tokens():
        for token in range(3):
            await asyncio.sleep(0)
            r.launch("token")
            yield token

    async def client():
        async for token in tokens():
            r.launch("consumer")
            if token == 1:
                break

    async def main():
        await asyncio.gather(client(), client())

    with Recording() as r:
        run(main())
    assert r.work == {("token", "stream"), ("consumer", None)}


@contextlib.contextmanager
def phase(name):
    with gg.scope(name):
        yield


@pytest.mark.parametrize("scope", [gg.scope, phase])
def test_a_paused_generators_scope_is_not_around_its_consumers(scope):
    def loader():
        with scope("load"):
            for batch in range(3):
                r.launch("copy")
                yield batch

    with Recording() as r, scope("epoch"):
        for _ in loader():
            with scope("train"):
                r.launch("gemm")
        r.launch("after")
    assert r.work == {("copy", "epoch/load"), ("gemm", "epoch/train"), ("after", "epoch")}
    assert r.scopes == {"epoch": 1, "epoch/load": 1, "epoch/train": 3}


@pytest.mark.parametrize("taken", [2, 9])
def test_a_generator_that_is_dropped_leaves_its_scope(taken):
    def loader():
        with gg.scope("load"):
            for batch in range(3):
                r.launch("copy")
                yield batch

    with Recording() as r:
        for _ in itertools.islice(loader(), taken):
            r.launch("bare")
        r.launch("after")
    assert r.work == {
        ("copy", "load"),
        ("bare", None if sys.version_info >= (3, 12) else "load"),
        ("after", None),
    }
    assert r.scopes == {"load": 1}


def test_an_async_generator_keeps_its_scope_over_awaits_but_not_around_its_consumers(run):
    async def step():
        with gg.scope("step"):
            r.launch("step")

    async def tokens():
        with gg.scope("generate"):
            for token in range(3):
                await asyncio.create_task(step())
                r.launch("token")
                yield token

    async def client():
        async for _ in tokens():
            with gg.scope("send"):
                await asyncio.sleep(0)
                r.launch("send")

    async def main():
        await asyncio.gather(client(), client())

    with Recording() as r:
        run(main())
    assert r.work == {("step", "generate/step"), ("token", "generate"), ("send", "send")}
    assert r.scopes == {"generate": 2, "generate/step": 6, "send": 6}


def test_scopes_load_nothing_but_the_standard_library():
    program = (
        "import sys; before = set(sys.modules); import gpugauge as gg; gg.scope('a')(gg.frame)();"
        "print({name.partition('.')[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout.strip() == "{'gpugauge'}"
