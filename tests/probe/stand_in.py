"""Runs programs on a simulated GPU: the real probe and collector, against stand_in.c for driver and CUPTI.

    capture = recorded(tmp_path, 'add = gpu.kernel("add", us=5)\\nfor _ in range(10): add()').capture

programs/gpu.py says what a program can do.
"""

import functools
import os
import subprocess
import sys
import tempfile
import textwrap
import zlib
from pathlib import Path
from typing import NamedTuple

import gpugauge as gg

HERE = Path(__file__).parent
# One line, so that line n of a test's code is line n + 1 of its program.py.
PRELUDE = "import os, sys, threading, time, gpu; gpu.start(); add = gpu.kernel('add')\n"


@functools.cache
def folder():
    """Where the stand-in is, as libcupti.so.13 and libcuda.so.1. It is built once for each source."""
    source = HERE / "stand_in.c"
    built = Path(
        tempfile.gettempdir(), f"gpugauge-stand-in-{os.getuid()}-{zlib.crc32(source.read_bytes()):x}"
    )
    if not built.exists():
        stage = Path(tempfile.mkdtemp())
        flags = [
            "-O1",
            "-g",
            "-Wall",
            "-Werror",
            "-shared",
            "-fPIC",
            "-pthread",
            "-Wl,-soname,libcupti.so.13",
        ]
        subprocess.run(["cc", *flags, source, "-ldl", "-o", stage / "libcupti.so.13"], check=True)
        (stage / "libcuda.so.1").symlink_to("libcupti.so.13")
        try:
            stage.rename(built)
        except OSError:  # another worker was quicker
            return stage
    return built


def environment(**more):
    paths = os.pathsep.join(filter(None, [str(HERE / "programs"), os.environ.get("PYTHONPATH")]))
    return (
        os.environ
        | {"LD_LIBRARY_PATH": str(folder()), "PYTHONPATH": paths, "XDG_CACHE_HOME": str(folder())}
        | more
    )


class Run(NamedTuple):
    status: int
    out: str
    err: str
    path: Path

    @property
    def capture(self):
        return gg.open(self.path)

    def sql(self, query):
        return [tuple(row.values()) for row in self.capture.sql(query).to_pylist()]


def run(cwd, command, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment(**variables), capture_output=True, text=True
    )
    return Run(done.returncode, done.stdout, done.stderr, cwd / "t.gauge")


def gpugauge_run(*options):
    return [sys.executable, "-m", "gpugauge", "run", "-o", "t.gauge", *options, "--"]


def write_program(cwd, code, prelude=PRELUDE):
    (cwd / "program.py").write_text(prelude + textwrap.dedent(code).lstrip("\n"), encoding="utf-8")


def recorded(cwd, code, *options, python=sys.executable, prelude=PRELUDE, **variables):
    """Runs the code as program.py under `gpugauge run`, with these options and environment variables."""
    write_program(cwd, code, prelude)
    return run(cwd, [*gpugauge_run(*options), python, "program.py"], **variables)


def alone(cwd, code, prelude=PRELUDE, **variables):
    """Runs the code without `gpugauge run`. It may record into t.gauge by itself."""
    write_program(cwd, code, prelude)
    return run(cwd, [sys.executable, "program.py"], **variables)


def check_facts(folder, headers, facts, includes):
    """Fails unless the C compiler finds each of the expressions true."""
    lines = [f"#include <{header}>" for header in ("stddef.h", *headers)]
    lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (folder / "check.c").write_text("\n".join(lines) + "\n", encoding="utf-8")
    command = ["cc", "-fsyntax-only", "-w", *(f"-I{each}" for each in includes), folder / "check.c"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
