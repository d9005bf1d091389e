"""Puts every output in place: captures, recordings, pages and exports.

An output is written aside, and takes its name only once it is whole. It replaces only something of its own
kind, and only if it is not empty.
"""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpugauge.capture import layout
from gpugauge.capture.guards import holding, is_held, unwinding_on_signals
from gpugauge.capture.layout import scratch_folder
from gpugauge.capture.replacing import (
    SUCCESSOR_LOCK,
    WRITER_LOCK,
    has_results,
    is_named_as_own,
    remove,
    sole_writer,
    swap,
)
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.model.source import Source


@dataclass(frozen=True)
class Target:
    """Where an output is to go, and what to do if something is there. "renumber" tries NAME-2, NAME-3..."""

    path: Path
    if_taken: Literal["refuse", "replace", "append", "renumber"] = "refuse"
    inputs: tuple[Path, ...] = ()  # files and folders that are being read, which nothing may replace


def target_of(
    path: str | os.PathLike[str] | None,
    default: str = "",
    *,
    force: bool = False,
    append: bool = False,
    inputs: Sequence[Path] = (),
) -> Target:
    """The target that a user's options mean. Without a path, it is the first free name like `default`."""
    if path is None:
        return Target(Path(default), "renumber")
    return Target(Path(path), "append" if append else "replace" if force else "refuse", tuple(inputs))


@dataclass
class Output:
    """Write to `stage`. Once the block has ended, `path` is where the result lies."""

    stage: Path
    path: Path
    note: str | None = None  # for the user, if a recording did not replace what it was meant to
    discarded: bool = False  # then `path` holds what it held before


def check_file(target: Target) -> None:
    """Raise InputError if a file cannot go there. Call it before long work; writing checks again."""
    path = target.path
    if target.if_taken == "renumber":
        return
    _check_inputs(target)
    place = path.resolve()
    if any(layout.is_capture(root) and is_named_as_own(place, root) for root in place.parents[:2]):
        raise InputError(
            f"{path} would be taken for a file of the capture that it is in. Choose another name."
        )
    if _taken(path):
        _check_kind(target, path.is_file(), "file")


def check_capture(target: Target) -> None:
    """The same for a capture."""
    if target.if_taken in ("refuse", "replace") and _taken(target.path):
        if not target.path.is_dir():
            _check_inputs(target)
        _check_kind(target, layout.is_capture(target.path), "capture")


@contextmanager
def staged_file(target: Target) -> Iterator[Output]:
    """Give a path to write, which takes its place only if the block succeeds."""
    check_file(target)
    with scratch_folder(target.path.resolve().parent) as scratch:
        output = Output(scratch / "new", target.path)
        yield output
        if target.if_taken != "replace":
            output.path = _claim(output.stage, target)
        elif output.stage.stat().st_size or not _taken(target.path):
            check_file(target)
            output.stage.replace(target.path.resolve())
        else:
            raise NoWorkError(f"The result is empty, so {target.path} was left as it is.")


@contextmanager
def staged_capture(target: Target) -> Iterator[Output]:
    """Give an empty capture to fill, which takes its place only if the block succeeds."""
    check_capture(target)
    root = target.path.resolve()
    if target.if_taken == "append":
        with unwinding_on_signals(), live_capture(target) as output:
            yield output
    elif target.if_taken == "replace" and _taken(root):
        with sole_writer(target.path) as old, scratch_folder(root) as scratch:
            layout.create_or_join(scratch / "new")
            yield Output(scratch / "new", target.path)
            if has_results(root) and not has_results(scratch / "new"):
                raise NoWorkError(
                    f"The result holds no GPU work, frames or measurements, so {target.path} was left as it "
                    "is. Choose another name to keep it."
                )
            swap(root, old, scratch / "new")
    else:
        with scratch_folder(root.parent) as scratch:
            output = Output(scratch / "new", target.path)
            layout.create_or_join(output.stage)
            yield output
            output.path = _claim(output.stage, target)


@contextmanager
def live_capture(target: Target) -> Iterator[Output]:
    """Give a capture for a recording, which can be read while it grows and outlasts a killed writer.

    Nothing can replace it until the block ends. A recording that is to replace a capture grows beside it,
    under the next free name, and stays there unless it ends complete. If it ends empty, it is thrown away.
    """
    check_capture(target)
    if target.if_taken == "replace" and _taken(target.path):
        with _successor(target.path) as output:
            yield output
        return
    if target.if_taken == "append":
        layout.create_or_join(path := target.path)
    else:
        with staged_capture(target) as empty:
            pass
        path = empty.path
    # Absolute, since the program may change its working folder.
    with holding(path.resolve() / f"{WRITER_LOCK}{layout.new_id()}"):
        yield Output(path.resolve(), path)


def live_root(path: Path) -> Path:
    """Where the recording that was started with this output is being written just now."""
    names = (
        lock.name.removeprefix(SUCCESSOR_LOCK) for lock in path.glob(f"{SUCCESSOR_LOCK}*") if is_held(lock)
    )
    return next((path.resolve().with_name(name) for name in names), path)


def _claim(stage: Path, target: Target) -> Path:
    """Move a file or a capture to a name that is free. Of two writers that want one name, one gets it."""
    wanted = target.path
    others = (wanted.with_name(f"{wanted.stem}-{n}{wanted.suffix}") for n in itertools.count(2))
    for path in itertools.chain([wanted], others if target.if_taken == "renumber" else ()):
        if _taken(path):
            continue
        try:
            # A rename fails onto a folder that holds something, but silently replaces a file.
            if stage.is_file():
                path.touch(exist_ok=False)
            stage.replace(path)
        except OSError as error:
            if not (isinstance(error, FileExistsError) or path.is_dir()):
                raise
        else:
            return path
    raise InputError(f"{wanted} has just been made by another program. Choose another name.")


@contextmanager
def _successor(path: Path) -> Iterator[Output]:
    """Give a new capture beside the one at `path`, whose place it takes when the recording ends well."""
    root, owner = path.resolve(), os.getpid()
    with sole_writer(path) as old, ExitStack() as recording:
        new = recording.enter_context(live_capture(Target(root, "renumber"))).stage
        recording.enter_context(holding(root / f"{SUCCESSOR_LOCK}{new.name}"))
        output = Output(new, path)
        try:
            yield output
        finally:
            if os.getpid() == owner:  # and not a child that the program forked
                recording.close()
                _succeed(root, old, output)


def _succeed(root: Path, old: Sequence[Path], output: Output) -> None:
    """Decide what becomes of a recording that was to replace the capture at `root`."""
    new, path = output.stage, output.path
    sources = [layout.read_json(file, Source) for file in (new / layout.SOURCES).glob("*.json")]
    if has_results(root) and not has_results(new):
        reasons = dict.fromkeys(
            why for each in sources for why in (each.no_work_reason, *each.warnings) if why
        )
        output.note = "\n".join([f"Nothing was recorded, so {path} was left as it is.", *reasons])
        output.discarded = True
    elif has_results(root) and not all(source.complete for source in sources):
        output.note = f"The recording is incomplete, so {path} was left as it is. The new one is {new}."
        output.path = new
        return
    else:
        swap(root, old, new)
    remove(new)


def _check_inputs(target: Target) -> None:
    path = target.path
    for source in target.inputs if path.is_file() else ():
        if source.exists() and (path.samefile(source) or path.resolve().is_relative_to(source.resolve())):
            raise InputError(f"The output {path} would replace the input {source}. Choose another name.")


def _check_kind(target: Target, is_that_kind: bool, kind: str) -> None:
    path = target.path
    if not is_that_kind:
        found = "a folder that gpugauge will not replace"
        found = found if path.is_dir() else f"not a {kind}, so gpugauge will not replace it"
        raise InputError(f"{path} is {found}. Choose another name.")
    if target.if_taken == "refuse":
        raise InputError(f"{path} exists. Choose another name, or replace it with --force (force=True).")


def _taken(path: Path) -> bool:
    return path.is_symlink() or path.exists()
