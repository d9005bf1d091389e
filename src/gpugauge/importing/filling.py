"""Fills one capture from outside traces and other captures."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from gpugauge.capture import layout
from gpugauge.capture.reader import CaptureReader
from gpugauge.capture.writer import SourceWriter, copy_source
from gpugauge.importers import formats
from gpugauge.importing.inputs import NAMES_SHOWN, Inputs, Trace, ZippedCapture
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import SCHEMAS
from gpugauge.model.units import listed
from gpugauge.parallel.local import Map


def fill_capture(root: Path, inputs: Inputs, map: Map) -> None:
    """Put all the inputs into the empty capture at `root`. On an error, the caller throws it away."""
    layout.create_or_join(root)
    for path in inputs.captures:
        copy_sources(CaptureReader(path), root)
    for zipped in inputs.zipped_captures:
        with _scratch(root) as scratch:
            _move_sources(_unzip(zipped, Path(scratch)), root)
    if inputs.traces:
        _import_traces(root, inputs, map)


def copy_sources(reader: CaptureReader, root: Path) -> None:
    for source in reader.sources:
        copy_source(reader, source, root)


def _move_sources(reader: CaptureReader, root: Path, ids: set[str] | None = None) -> None:
    for source in reader.sources:
        if ids is None or source.id in ids:
            copy_source(reader, source, root, os.replace)


def _scratch(root: Path) -> "tempfile.TemporaryDirectory[str]":
    """A folder from which files reach `root` by a rename."""
    return tempfile.TemporaryDirectory(prefix=".", dir=root, ignore_cleanup_errors=True)


def _unzip(zipped: ZippedCapture, folder: Path) -> CaptureReader:
    for place, file in zipped.files.items():
        if place.parts == (layout.HEADER,) or place.parent.name in (layout.SOURCES, *SCHEMAS):
            (folder / place).parent.mkdir(exist_ok=True)
            file.copy_to(folder / place)
            if file.cut_short:
                raise InputError(f"{file.name} was cut short. Copy the zip again.")
    try:
        return CaptureReader(folder)
    except InputError as error:
        raise InputError(str(error).replace(str(folder), zipped.name)) from None


def _import_traces(root: Path, inputs: Inputs, map: Map) -> None:
    # A cluster runs a file again if its worker dies, and may even run it twice at once. So each attempt
    # writes a source of its own, and only those that reported back go into the capture.
    attempts = root.absolute() / ".attempts"
    layout.create_or_join(attempts)
    jobs = list(enumerate(inputs.traces))
    ids = [id for own in with_progress(map(partial(import_trace, attempts), jobs), len(jobs)) for id in own]
    _move_sources(CaptureReader(attempts), root, set(ids))
    shutil.rmtree(attempts, ignore_errors=True)
    if inputs.left_out:
        path = root / layout.SOURCES / f"{ids[0]}.json"
        source = layout.read_json(path, Source)
        names = listed(inputs.left_out, NAMES_SHOWN)
        source.warnings.append(f"Left out, since they are not traces: {names}.")
        layout.write_json(path, source)


def import_trace(root: Path, job: tuple[int, Trace]) -> list[str]:
    """Write one file as new sources, and give their ids. This is what a worker runs."""
    number, trace = job
    file = trace.file
    for needed in (root, file.path):
        if not needed.exists():
            raise InputError(
                f"A worker cannot see {needed}. On a cluster, the traces and the output (TMPDIR, where "
                "there is no output) must be on storage that every worker has at the same path."
            )
    name = file.place.name.encode(errors="replace").decode()
    writers: list[SourceWriter] = []

    def begin(source: Source) -> Source:
        # The numbers keep files of one name, and the sources of one file, in the order given.
        source.id = f"{number:05x}{len(writers):04x}{layout.new_id()[5:]}"
        complete = source.complete
        writers.append(SourceWriter(root, source))
        source.complete = complete
        return source

    first = begin(Source(kind="import", format=trace.format, file=name, complete=True))
    try:
        for found in formats.importer(trace.format).read(file, first):
            if isinstance(found, Source):
                writers[-1].flush()
                begin(found)
            else:
                writers[-1].write(found)
    except InputError as error:
        if name in str(error) or file.name in str(error):
            raise
        raise type(error)(f"{file.name}: {error}") from None
    if file.cut_short and first.complete:
        first.warnings.append(f"{name} was cut short: its gzip stream has no end. What is whole was read.")
    for writer in writers:
        writer.close(complete=writer.source.complete and not file.cut_short)
    return [writer.source.id for writer in writers]


def with_progress(results: Iterable[list[str]], files: int) -> Iterable[list[str]]:
    """Shows a bar on the terminal while many files are imported."""
    if files < 2 or not (sys.stderr and sys.stderr.isatty()):
        return results
    from rich.console import Console
    from rich.progress import track

    return track(results, f"importing {files:,} files", files, console=Console(stderr=True), transient=True)
