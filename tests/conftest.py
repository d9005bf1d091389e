import ctypes
import functools
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"


@functools.cache
def has_nvidia_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_addoption(parser):
    parser.addoption(
        "--skip-only-gpu", action="store_true", help="Fail any test that skips, unless it is marked gpu."
    )


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and the programs under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and item.config.getoption("--skip-only-gpu") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]}, and only GPU tests may skip here."
    return report


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_nvidia_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def shared():
    """The folder of real traces and series beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the real traces in ../shared")
    return SHARED


class Finished:
    def __init__(self, status, out, err):
        self.status, self.out, self.err = status, out, err

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs the command in this process: cli("info", path, "--json").json()."""
    from gpugauge.cli.main import main

    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return Finished(stopped.value.code or 0, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def python():
    """Runs a fresh interpreter: python("-m", "gpugauge", "info", path), or python("-c", code)."""

    def run(*arguments, **options):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False, **options
        )
        return Finished(done.returncode, done.stdout, done.stderr)

    return run
