"""Nsight Systems' SQLite exports and reports, and nvprof's databases."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from gpugauge.importers.protocol import SQLITE, TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

# An .nsys-rep or .qdrep begins with the name of the product that Nsight Systems grew out of.
_REPORT = b"NVIDIA Tegra Profiler Report"


def recognises(head: bytes) -> bool:
    return head.startswith((SQLITE, _REPORT))


def is_companion(file: TraceFile) -> bool:
    """A report that lies beside its export. Any other is a run of its own."""
    if not file.head.startswith(_REPORT):
        return False
    exports = [other for other in file.neighbours() if ".sqlite" in PurePath(other.name).suffixes]
    reports = [other for other in file.neighbours() if ".nsys-rep" in PurePath(other.name).suffixes]
    # An export can be given any name, so where there is one for each report, they are taken to be theirs.
    return _run(file) in map(_run, exports) or len(exports) > len(reports)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    from gpugauge.importers.nsys.activities import read_database
    from gpugauge.importers.plumbing.sqlite import with_log_applied

    if file.head.startswith(_REPORT):
        with file.on_disk() as path, tempfile.TemporaryDirectory(prefix="gpugauge-") as folder:
            yield from read_database(_exported(path, file.name, Path(folder)), file.name, source)
    else:
        with with_log_applied(file) as path:
            yield from read_database(path, file.name, source)


def _run(file: TraceFile) -> str:
    return PurePath(file.name.removesuffix(".gz")).stem


def _exported(report: Path, name: str, folder: Path) -> Path:
    """Have the `nsys` on the PATH export a report into the folder."""
    command = f"nsys export --type sqlite {shlex.quote(name)}"
    if (nsys := shutil.which("nsys")) is None:
        raise InputError(
            f"{name} is an Nsight Systems report, which only Nsight Systems can read, and there is no nsys "
            f"on the PATH. Export it where there is one, then open the .sqlite file: {command}"
        )
    if report.suffix not in (".nsys-rep", ".qdrep"):  # nsys goes by the name
        report = Path(shutil.copyfile(report, folder / "report.nsys-rep"))
    export = folder / "report.sqlite"
    done = subprocess.run(
        [nsys, "export", "--type", "sqlite", "--output", export, report],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode or not export.exists():
        raise InputError(
            f"{nsys} could not export {name}: {' '.join((done.stderr or done.stdout).split())[-300:]}\n"
            f"With a version at least as new as the one that recorded it, run: {command}"
        )
    return export
