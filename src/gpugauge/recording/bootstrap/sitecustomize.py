"""`gpugauge run` puts this folder on PYTHONPATH, so every Python below it, however old, begins here."""

import importlib
import os.path
import sys


def _begin():  # type: () -> None
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow the start of every process
    sys.path[:] = [entry for entry in sys.path if entry != here]
    if sys.version_info >= (3, 8) and "GPUGAUGE_PROBE" in os.environ:
        try:
            _join_run(here + "/../../probe")
        except Exception as error:  # such as a Python without ctypes, whose GPU work is recorded all the same
            sys.stderr.write("gpugauge: this process is recorded only in part. " + str(error) + "\n")

    # This file stands in the way of the program's own, or the system's.
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _join_run(folder):  # type: (str) -> None
    """The program may have no gpugauge, or another, so the probe's folder becomes a package by itself."""
    package = sys.modules["gpugauge_probe"] = type(sys)("gpugauge_probe")
    package.__path__ = [os.path.normpath(folder)]
    importlib.import_module("gpugauge_probe.guest").join_run()


_begin()
