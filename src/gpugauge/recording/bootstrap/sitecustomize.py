"""`gpugauge run` puts this folder first on PYTHONPATH, so every Python below it begins here."""

import importlib
import os.path
import sys


def _begin() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow the start of every process
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        from gpugauge.recording.deferred_start import arm
    except (ImportError, SyntaxError):
        print(
            f"gpugauge: not installed for {sys.executable}, so this process is not traced.", file=sys.stderr
        )
    else:
        arm()

    # This file stands in the way of the program's own, or the system's.
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_begin()
