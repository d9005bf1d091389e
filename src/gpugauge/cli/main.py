"""Builds the command from the modules in `commands/`, and turns errors into plain messages."""

import atexit
import ctypes
import gc
import inspect
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Annotated

import typer

from gpugauge.capture.guards import exit_on_signals
from gpugauge.cli import commands
from gpugauge.cli.printing import drop_output
from gpugauge.model.errors import GaugeError
from gpugauge.model.version import VERSION
from gpugauge.reports.text import tell

BAD_INPUT = 2
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
# For glibc's `mallopt`: the size from which a block is mapped by itself, and how much free memory is kept.
_MALLOC_OPTIONS = {-3: 32 << 20, -1: 64 << 20}


class _WithoutPandas(PathFinder):
    """Arrow and DuckDB import pandas wherever they find it, which doubles the time of a small command."""

    @classmethod
    def find_spec(
        cls, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return None if fullname == "pandas" else super().find_spec(fullname, path, target)


def _speed_up() -> None:
    """Tunes a process that runs one command and ends. The user's programs inherit none of this."""
    # numpy's OpenBLAS would start a spinning thread for each core, which adds a fifth to a small command.
    if "run" not in sys.argv:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Dask would warn that the client lacks a package that its workers have.
    if not any(word.startswith("--cluster") for word in sys.argv):
        sys.meta_path[:] = [_WithoutPandas if finder is PathFinder else finder for finder in sys.meta_path]
    # Importing makes many objects and no garbage, and what is left at the end needs no collecting.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # Otherwise the memory of one chunk's arrays goes back to the system, and is faulted in for the next.
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        for option, size in _MALLOC_OPTIONS.items():
            mallopt(option, size)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gpugauge {VERSION}")
        raise typer.Exit


def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A GPU profiler for every vendor: converged timings, hardware counters and queue timelines."""


def build_app() -> typer.Typer:
    # Rich's help pages take longer to import than everything else here together.
    app = typer.Typer(
        callback=_about,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        # Left to itself, the list of commands cuts each line off at the terminal's width.
        first_line = (inspect.getdoc(module.command) or "").partition("\n")[0]
        settings = getattr(module, "SETTINGS", None)
        app.command(found.name.rstrip("_"), short_help=first_line, context_settings=settings)(module.command)
    return app


def main(arguments: list[str] | None = None) -> None:
    # Windows gives a pipe or a file a code page that lacks the tables' lines and most names.
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    if arguments is None:
        _speed_up()
        exit_on_signals()
    try:
        build_app()(arguments, prog_name="gpugauge")
    except BrokenPipeError:
        drop_output()
    except (GaugeError, OSError) as error:
        tell(f"error: {error}")
        sys.exit(BAD_INPUT)
