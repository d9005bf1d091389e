"""The pickles of `torch.cuda.memory._dump_snapshot`. Only their data is read, and nothing in one runs.

A snapshot lists the segments and blocks of PyTorch's allocator as they are, and the history that led there.
"""

import bisect
import pickle
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, NoReturn

from gpugauge.attribution.allocations import NONE, REFUSED, Allocations, Event, event_columns
from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.locations import stored_name
from gpugauge.model.source import Clock, Device, Source
from gpugauge.model.stacks import Frame, StackTree
from gpugauge.model.tables import Batch

Record = dict[str, Any]

# What a pickle of something else, or a damaged one, makes of our reading.
_MISFITS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, MemoryError)
# As in PyTorch: the smallest block, and the largest that comes from the pool of small ones.
_GRAIN_BYTES, _SMALL_BYTES = 512, 1 << 20
# The actions that add to the reserved memory, and those that take from it.
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class _NamesCodeError(pickle.UnpicklingError):
    """The pickle names a class or a function, which no snapshot does."""


class _PlainData(pickle.Unpickler):
    """A pickle can call only what it gets from `find_class`, so this one can call nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NamesCodeError(f"{module}.{name}")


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
    traces, segments = dict(enumerate(snapshot.get("device_traces", ()))), snapshot["segments"]
    history = [entry for trace in traces.values() for entry in trace]
    origin_ns = 1000 * min((entry["time_us"] for entry in history if "time_us" in entry), default=0)
    stacks = _Stacks([*history, *(block for segment in segments for block in segment["blocks"])])
    devices = {device for device, trace in traces.items() if trace} | {each["device"] for each in segments}
    pools = {device: Allocations("pytorch", device) for device in sorted(devices)}
    for device, pool in pools.items():
        replay = _Replay(traces.get(device, []), snapshot.get("allocator_settings") or {}, stacks.node)
        before = replay.rewind([segment for segment in segments if segment["device"] == device])
        pool.add(event_columns([*before, *replay.play(origin_ns)]))
    end_ns = max((pool.now_ns for pool in pools.values()), default=0) + 1
    for pool in pools.values():
        pool.cut(end_ns)

    source.api, source.devices = "CUDA", [Device(index=index) for index in pools]
    source.clock = Clock(origin_unix_ns=origin_ns or None)
    if not history:
        source.warnings.append(
            "The snapshot has no history, so it shows one moment, which need not be the peak. Call "
            "torch.cuda.memory._record_memory_history() before the work, or use `gpugauge run --memory`."
        )
    elif not origin_ns:
        source.warnings.append("This PyTorch stored no times, so the history's events are put 1 ns apart.")
    if not pools:
        source.no_work_reason = "It is a memory snapshot of a process that had allocated nothing."
    return [Batch("stacks", stacks.tree.new_rows()), *(pool.take() for pool in pools.values())]


class _Stacks:
    """The Python stacks of a snapshot's blocks and entries, with files named from the program's folder."""

    def __init__(self, records: list[Record]) -> None:
        self.tree = StackTree()
        self._nodes: dict[tuple[int, ...], int] = {}
        paths = (frame["filename"] for record in records for frame in reversed(record.get("frames") or ()))
        own = (path for path in paths if path.endswith(".py") and stored_name(path, None)[1])
        script = PurePosixPath(next(own, "").replace("\\", "/"))
        # Names that began any nearer to the root could hold that of a home folder.
        self._folder = str(script.parent) if len(script.parents) > 3 else None

    def node(self, record: Record) -> int:
        frames = record.get("frames") or []
        # PyTorch makes equal frames one object, and comparing those is quick.
        if (identity := tuple(map(id, frames))) not in self._nodes:
            self._nodes[identity] = self.tree.add(self._python_frames(frames))
        return self._nodes[identity]

    def _python_frames(self, frames: list[Record]) -> Iterator[Frame]:
        for frame in reversed(frames):
            path, line = frame["filename"], frame["line"]
            if path.endswith(".py") or (path.startswith("<") and path != "<invalid>"):  # others are of C++
                file, user = stored_name(path, self._folder)
                yield Frame(file, line if 0 < line < 1 << 31 else None, str(frame["name"]), user)


class _Replay:
    """Turns one device's history into events. Call `rewind`, and then `play`.

    The history says only what was asked for, and PyTorch counts the block that it gave. That is rounded up,
    and includes a remainder that is too small to split off. So this follows where the large blocks lie.
    """

    def __init__(self, trace: list[Record], settings: Record, node: Callable[[Record], int]) -> None:
        self._trace, self._node = trace, node
        self._edges: list[int] = []  # where large blocks begin and segments end
        self._reserved = 0
        self._splits_all = False  # as expandable segments do
        self._largest_split = largest if (largest := settings.get("max_split_size", -1)) > 0 else 1 << 63
        self._divisions = [count for _, count in (settings.get("roundup_power2_divisions") or {}).items()]

    def rewind(self, segments: list[Record]) -> list[Event]:
        """Undo the history, from the segments as they are at its end. Gives what was held before it."""
        blocks = dict(_blocks(segments))
        ends = {segment["address"] + segment["total_size"] for segment in segments}
        self._reserved = sum(segment["total_size"] for segment in segments)
        self._splits_all = any(segment.get("is_expandable") for segment in segments)
        for entry in reversed(self._trace):
            action = entry["action"]
            if action == "alloc":
                blocks.pop(entry["addr"], None)
            elif action in ("free_requested", "free_completed"):
                state = "active_allocated" if action == "free_requested" else "awaiting"
                blocks[entry["addr"]] = {"state": state, "requested_size": entry["size"]}
            elif sign := _RESERVING.get(action):
                self._reserved -= sign * entry["size"]
                self._splits_all |= action.endswith("map")
                (ends.discard if sign > 0 else ends.add)(entry["addr"] + entry["size"])
        self._edges = sorted([*ends, *(at for at, block in blocks.items() if _asked(block) > _SMALL_BYTES)])
        events = [Event(0, reserved_bytes=self._reserved)]
        for address, block in sorted(blocks.items()):
            if block["state"] == "active_allocated":
                size = block.get("size") or self._block_bytes(address, _asked(block))
                events.append(Event(0, address, size, self._node(block), is_earlier=True))
        return events

    def play(self, origin_ns: int) -> Iterator[Event]:
        for entry in self._trace:
            action, address, size = entry["action"], entry.get("addr", NONE), entry["size"]
            time_ns = entry["time_us"] * 1000 - origin_ns if "time_us" in entry else 0
            if action == "alloc":
                yield Event(time_ns, address, self._block_bytes(address, size), self._node(entry))
                if size > _SMALL_BYTES:
                    bisect.insort(self._edges, address)
            elif action == "free_requested":
                yield Event(time_ns, address)
            elif action == "free_completed" and size > _SMALL_BYTES:
                self._drop_edge(address)
            elif action == "oom":
                yield Event(
                    time_ns, REFUSED, size, self._node(entry), free_bytes=entry.get("device_free", NONE)
                )
            elif sign := _RESERVING.get(action):
                self._reserved += sign * size
                yield Event(time_ns, reserved_bytes=self._reserved)
                if sign > 0:
                    bisect.insort(self._edges, address + size)
                else:
                    self._drop_edge(address + size)

    def _drop_edge(self, address: int) -> None:
        at = bisect.bisect_left(self._edges, address)
        if self._edges[at : at + 1] == [address]:
            del self._edges[at]

    def _block_bytes(self, address: int, asked: int) -> int:
        """The size of the block that PyTorch gives at this address for a request."""
        grain, power = _GRAIN_BYTES, max(asked, 1).bit_length() - 1
        if self._divisions:  # for each power of two from a megabyte on
            count = self._divisions[min(max(power - 20, 0), len(self._divisions) - 1)]
            grain = (1 << power) // count if count > 1 and asked > _GRAIN_BYTES * count else grain
        size = -(-asked // grain) * grain
        if size <= _SMALL_BYTES or self._splits_all:
            return size
        at = bisect.bisect_right(self._edges, address)
        room = max(self._edges[at] - address, size) if at < len(self._edges) else size
        return size if room - size > _SMALL_BYTES and size < self._largest_split else room


def _blocks(segments: list[Record]) -> Iterator[tuple[int, Record]]:
    """The address of each block that is not free. They lie end to end in their segment."""
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                yield address, block
            address += block["size"]


def _asked(block: Record) -> int:
    return int(block.get("requested_size") or block["size"])
