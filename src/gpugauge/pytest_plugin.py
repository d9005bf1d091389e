"""The pytest plugin. Every pytest run loads this file, so the rest is imported only once it is used."""

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from gpugauge.testing.run import Gauge, GaugedRun

_NAME = "gpugauge-run"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("gpugauge", "GPU measurements").addoption
    add("--gauge-save", metavar="CAPTURE", help="Save the measurements of the gauge fixture.")
    add("--gauge-force", action="store_true", help="Let a run that passes replace the capture to save.")
    add("--gauge-baseline", metavar="CAPTURE", help="Compare the measurements with those saved here.")
    add(
        "--gauge-fail-above",
        metavar="PERCENT",
        help="Fail a test that is this much slower than the baseline.",
    )


def pytest_configure(config: pytest.Config) -> None:
    if any(config.getoption(f"gauge_{name}") is not None for name in ("save", "baseline", "fail_above")):
        _run(config)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Takes the measurements of a pytest-xdist worker."""
    if handed := getattr(node, "workeroutput", {}).get("gpugauge"):
        _run(node.config).take_over(handed)


@pytest.fixture
def gauge(request: pytest.FixtureRequest) -> "Gauge":
    """gauge(workload, **options) is gpugauge.measure, named for this test and its parameters."""
    from gpugauge.testing.run import Gauge

    return Gauge(_run(request.config), request.node)


def _run(config: pytest.Config) -> "GaugedRun":
    from gpugauge.testing.run import GaugedRun

    run: GaugedRun | None = config.pluginmanager.get_plugin(_NAME)
    if run is None:
        config.pluginmanager.register(run := GaugedRun(config), _NAME)
    return run
