"""From the paths that a user gives to one capture."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from gpugauge.capture import layout
from gpugauge.capture.outputs import Target, staged_capture
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError
from gpugauge.parallel.local import Map, local_map

PathLike = str | os.PathLike[str]

# Kept apart from the readers, so that a copy pickled to a worker owns nothing.
_removers: weakref.WeakKeyDictionary[CaptureReader, Callable[[], object]] = weakref.WeakKeyDictionary()
_inputs: weakref.WeakKeyDictionary[CaptureReader, list[Path]] = weakref.WeakKeyDictionary()


def open_reader(paths: PathLike | Sequence[PathLike], map: Map = local_map) -> CaptureReader:
    """A reader for these paths. One capture is read in place.

    Anything else is imported into a temporary capture, which lasts as long as the reader.
    """
    given = _as_paths(paths)
    if len(given) == 1 and layout.is_capture(given[0]):
        return CaptureReader(given[0].absolute(), str(given[0]))
    from gpugauge.importing.filling import fill_capture
    from gpugauge.importing.inputs import sort_inputs

    inputs = sort_inputs(given)
    folder = Path(tempfile.mkdtemp(prefix="gpugauge-"))
    try:
        fill_capture(folder, inputs, map)
        more = f" and {len(given) - 1:,} more" if len(given) > 1 else ""
        reader = CaptureReader(folder, f"{given[0]}{more}")
    except BaseException:
        _remove(folder, os.getpid())
        raise
    _removers[reader] = weakref.finalize(reader, _remove, folder, os.getpid())
    _inputs[reader] = [path.absolute() for path in given]
    return reader


def inputs_of(reader: CaptureReader) -> list[Path]:
    """The files and folders that the reader was opened from."""
    return _inputs.get(reader, [reader.root])


def release(reader: CaptureReader) -> None:
    """Delete the reader's capture now, if it is a temporary one."""
    if remove := _removers.pop(reader, None):
        remove()


def import_into(target: Target, paths: PathLike | Sequence[PathLike], map: Map = local_map) -> CaptureReader:
    """Store the inputs as one capture, which appears only once it is whole."""
    from gpugauge.importing.filling import fill_capture
    from gpugauge.importing.inputs import sort_inputs

    inputs = sort_inputs(_as_paths(paths))
    with staged_capture(target) as output:
        fill_capture(output.stage, inputs, map)
    return CaptureReader(output.path.absolute(), str(output.path))


def _as_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if "" in listed:
        raise InputError("A path is empty. Name a capture, a trace or a folder of traces.")
    return [Path(path) for path in listed]


def _remove(folder: Path, owner_pid: int) -> None:
    # A forked child, such as a data loader, inherits the reader and must leave the files to its parent.
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)
