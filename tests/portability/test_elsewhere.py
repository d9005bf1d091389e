"""Importing and reporting need no GPU library, and nothing that only Linux has."""

import ast
import gzip
import json
import os
import re
import shutil
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.importers.profiler_files import kernel, kineto

ROOT = Path(__file__).resolve().parents[2]
ELSEWHERE = Path(__file__).with_name("elsewhere.py")
UNIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
BROUGHT_BY_USERS = {"pytest", "torch", "triton"}
# What Python gives a pipe or a file on an English Windows.
WINDOWS = {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}


@pytest.fixture
def elsewhere(python, tmp_path):
    def run(*commands):
        options = {"cwd": tmp_path, "env": os.environ | WINDOWS, "errors": "replace"}
        done = python(ELSEWHERE, json.dumps(commands), **options)
        assert done.status == 0, done.err
        return done.out

    return run


def test_every_command_that_reads(elsewhere, tmp_path):
    trace, capture = "träce 核.json.gz", "my jöb.gauge"
    (tmp_path / trace).write_bytes(gzip.compress(kineto([kernel("gemm_核", 0, 40, 1)]).encode()))
    printed = elsewhere(
        ["summary", trace],
        ["import", trace, "-o", capture],
        ["import", trace, "-o", capture, "--force"],
        ["info", capture],
        ["summary", capture, "--json"],
        ["sql", capture, "select name from work"],
        ["diff", capture, trace],
        ["diff", capture, trace, "--markdown"],
        ["report", capture, "-o", "out.html"],
        *(["export", capture, "-o", f"out.{suffix}"] for suffix in ("csv", "json", "pftrace")),
    )
    assert "gemm_" in printed
    assert "gemm_核" in (tmp_path / "out.csv").read_text("utf-8")
    shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, capture)
    assert "gemm_" in elsewhere(["summary", "zipped.zip"])


def test_every_format(elsewhere, shared, tmp_path):
    (tmp_path / "nsys.gz").write_bytes(
        gzip.compress((shared / "traces/nsys/nsight-2025.5.2.sqlite").read_bytes(), 1)
    )
    names = (
        "etl/gpuvis_steamvr.etl.zip",
        "ftrace/amdgpu_steamvr.dat.gz",
        "ftrace/amdgpu_steamvr.report.txt.gz",
        "presentmon/case0_v2.csv",
        "rocprof/v3_908_results.json.gz",
        "rocprof/v3_decode_kernel_trace.csv",
    )
    traces = ["nsys.gz", *(str(shared / "traces" / name) for name in names)]
    elsewhere(*(["import", trace, "-o", f"{n}.gauge"] for n, trace in enumerate(traces)))
    assert len(list(tmp_path.glob("*.gauge/sources/*.json"))) == len(traces)


@pytest.mark.skipif(sys.platform != "linux", reason="open files are found through /proc")
def test_renaming_an_open_file_is_noticed(python, tmp_path):
    code = """
import os, runpy, sys
rules = runpy.run_path(sys.argv[1])
sys.addaudithook(rules["audit"])
with open("held", "wb"):
    os.rename("held", "moved")
print(rules["faults"])
"""
    assert "held is open" in python("-c", code, ELSEWHERE, cwd=tmp_path).out


def imported_packages(pattern="src/**/*.py"):
    nodes = [node for file in ROOT.glob(pattern) for node in ast.walk(ast.parse(file.read_bytes()))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def test_no_module_that_only_unix_has_is_imported():
    files = (file.relative_to(ROOT).as_posix() for file in ROOT.glob("src/**/*.py"))
    found = {file: unix for file in files if (unix := imported_packages(file) & UNIX_MODULES)}
    # It makes and locks the ring of a graphics layer, inside functions that only Linux reaches.
    assert found == {"src/gpugauge/layers/records.py": {"fcntl", "resource"}}


def test_the_dependencies_are_what_is_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]}
    outside = (
        imported_packages() - sys.stdlib_module_names - BROUGHT_BY_USERS - {"gpugauge", "distributed", "wgpu"}
    )
    homes = packages_distributions()
    # Of Plotly, only its JavaScript is read.
    used = {"plotly"} | {homes[name][0].lower().replace("_", "-") for name in outside - {"cuda"}}
    assert used == declared - {"cuda-pathfinder"}
