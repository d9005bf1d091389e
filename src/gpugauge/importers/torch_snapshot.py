"""The pickles of `torch.cuda.memory._dump_snapshot`. Only their data is read, and nothing in one runs."""

import pickle
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import NoReturn

from gpugauge.attribution.torch_memory import Record, TorchMemory, is_python
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.locations import stored_name
from gpugauge.model.source import Clock, Device, Source
from gpugauge.model.stacks import StackTree
from gpugauge.model.tables import Batch

_PROTOCOLS = tuple(bytes([0x80, number]) for number in range(2, 6))
# What a pickle of something else, or a damaged one, makes of our reading.
_MISFITS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, MemoryError)


class _NamesCodeError(pickle.UnpicklingError):
    """The pickle names a class or a function, which no snapshot does."""


class _PlainData(pickle.Unpickler):
    """A pickle can call only what it gets from `find_class`, so this one can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesCodeError(f"{module}.{name}")


def recognises(head: bytes) -> bool:
    return head.startswith(_PROTOCOLS) and (b"segments" in head[:64] or b"device_traces" in head)


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    try:
        with file.open() as content:
            return iter(_batches(_PlainData(content).load(), source))
    except _NamesCodeError as error:
        raise InputError(
            f"{file.name} is a pickle that asks for {str(error)[:200]!r}. A memory snapshot holds only "
            "data. Nothing in this file was run; do not open it with `pickle.load` unless you trust it."
        ) from None
    except (pickle.UnpicklingError, EOFError) as error:
        raise InputError(
            f"{file.name} is a memory snapshot that was cut short or damaged ({error}). Dump it again."
        ) from None
    except _MISFITS as error:
        raise InputError(
            f"{file.name} is a pickle, but not as torch.cuda.memory._dump_snapshot writes them "
            f"({type(error).__name__}: {str(error)[:200]})."
        ) from None


def _batches(snapshot: Record, source: Source) -> list[Batch]:
    events = [event for trace in snapshot.get("device_traces", ()) for event in trace]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    times_us = [event["time_us"] for event in events if "time_us" in event]
    origin_ns = 1000 * min(times_us, default=0)
    folder, tree = _program_folder([*events, *blocks]), StackTree()
    memory = TorchMemory(tree, lambda path: (*stored_name(path, folder), None))
    memory.add(snapshot, 0, -origin_ns)
    end_ns = max((held.now_ns for held in memory.devices.values()), default=0) + 1
    for held in memory.devices.values():
        held.cut(end_ns)

    source.api, source.devices = "CUDA", [Device(index=index) for index in memory.devices]
    source.clock = Clock(origin_unix_ns=origin_ns or None)
    if not events:
        source.warnings.append(
            "The snapshot has no history, so it shows one moment, which need not be the peak. Call "
            "torch.cuda.memory._record_memory_history() before the work, or use `gpugauge run --memory`."
        )
    if not memory.devices:
        source.no_work_reason = "It is a memory snapshot of a process that had allocated nothing."
    return [Batch("stacks", tree.new_rows()), *(held.take() for held in memory.devices.values())]


def _program_folder(records: list[Record]) -> str | None:
    """That of the outermost of the user's own frames in the first stack that has one."""
    paths = (frame["filename"] for record in records for frame in reversed(record.get("frames") or ()))
    own = (path for path in paths if is_python(path) and path[0] != "<" and stored_name(path, None)[1])
    script = PurePosixPath(next(own, "").replace("\\", "/"))
    # Names that began any nearer to the root could hold that of a home folder.
    return str(script.parent) if len(script.parents) > 3 else None
