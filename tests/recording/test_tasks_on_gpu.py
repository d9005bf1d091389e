import asyncio

import pytest

import gpugauge as gg

pytestmark = pytest.mark.gpu


@pytest.fixture
def serve():
    torch = pytest.importorskip("torch")
    x = torch.ones(1 << 16, device="cuda")

    async def request(name, launch):
        with gg.scope(name):
            for _ in range(3):
                launch(x)
                await asyncio.sleep(0)
            await asyncio.to_thread(launch, x)

    async def main():
        await asyncio.gather(*(request(*kind) for kind in [("GET /sin", torch.sin), ("cos", torch.cos)] * 20))

    asyncio.run(main())
    return lambda: asyncio.run(main())


def test_a_recording_gives_each_task_its_own_kernels(serve, tmp_path):
    with gg.record(tmp_path / "a.gauge") as recording:
        serve()
    capture = recording.open()
    found = capture.sql("select scope, name like '%sin_kernel%', count(*) from work group by all order by 1")
    assert [tuple(row.values()) for row in found.to_pylist()] == [("GET /sin", True, 80), ("cos", False, 80)]
    assert sorted((scope.path, scope.calls) for scope in capture.summary().scopes) == [
        ("GET /sin", 20),
        ("cos", 20),
    ]


def test_a_measurement_gives_each_task_its_own_kernels(serve):
    m = gg.measure(serve, iterations=3)
    assert {path: scope.calls for path, scope in m.scopes.items()} == {"GET /sin": 20, "cos": 20}
    assert {(d.path, "sin_kernel" in d.name) for d in m.dispatches} == {("GET /sin", True), ("cos", False)}
