import pytest

import gpugauge as gg
from gpugauge.model.source import Process, Source
from tests.analysis.captures import add_source, kernel
from tests.reports.browser import chromium, find_chromium, visit


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        pytest.skip("needs Chromium")
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens the report of a capture. No page may log an error, open a dialog or ask for anything."""
    visits = []

    def opened(root, scheme="light", width=1280, **options):
        path = gg.open(root).report(tmp_path / f"{len(visits)}.html", **options)
        visits.append(visit(browser, path, width, color_scheme=scheme))
        return visits[-1]

    yield opened
    for seen in visits:
        assert seen.problems == []
        seen.page.close()


@pytest.fixture
def small(tmp_path):
    work = [
        kernel(0, 400, name="void at::native::gemm<float>(float*)", scope="forward", grid=[8, 2, 1]),
        kernel(300, 500, -100, name="overlapping", scope="forward"),
        *(kernel(600 + 40 * n, 605 + 40 * n, name=f"tiny {n}", queue="stream 20") for n in range(9)),
        *(kernel(990 + n, 991 + n, name=f"zest {n}", queue="stream 20") for n in range(10)),
    ]
    return add_source(tmp_path / "small.gauge", Source(processes=[Process(1, "train")]), work=work)
