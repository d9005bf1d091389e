"""Reads snapshots of PyTorch's caching allocator, from a recorded program or from a user's file.

A snapshot lists the allocator's segments and blocks as they are, and the history that led there. It holds
only plain dictionaries, lists, numbers and texts.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from gpugauge.attribution.allocations import NONE, Allocations
from gpugauge.model.stacks import Frame, StackTree

Record = dict[str, Any]
# Gives a source file's stored name, whether it is the user's, and its checksum.
NameFile = Callable[[str], tuple[str, bool, str | None]]

# As in PyTorch: the smallest block, and the largest that comes from the pool of small ones.
_GRAIN_BYTES, _SMALL_BYTES = 512, 1 << 20
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class TorchMemory:
    """Follows one process through its snapshots. The history in each takes up from the one before."""

    def __init__(self, tree: StackTree, name_file: NameFile) -> None:
        self.devices: dict[int, Allocations] = {}
        self._tree, self._name_file = tree, name_file
        self._nodes: dict[tuple[tuple[str, int, str], ...], int] = {}
        self._nodes_by_identity: dict[tuple[int, ...], int] = {}

    def add(self, snapshot: Record, from_ns: int, offset_ns: int) -> None:
        """Its history begins at `from_ns`, and `offset_ns` takes its times to ours."""
        self._nodes_by_identity.clear()
        traces, segments = dict(enumerate(snapshot.get("device_traces", ()))), snapshot.get("segments")
        used = {device for device, trace in traces.items() if trace}
        used |= {segment["device"] for segment in segments or ()} | self.devices.keys()
        for device in sorted(used):
            held = self.devices.setdefault(device, Allocations("pytorch", device))
            replay = _Replay(held, snapshot.get("allocator_settings") or {}, self._node)
            if segments is not None:
                own = [segment for segment in segments if segment["device"] == device]
                replay.begin(own, traces.get(device, []), from_ns)
            replay.follow(traces.get(device, []), offset_ns)

    def _node(self, record: Record) -> int:
        """The stack of an event or a block. Equal frames of one snapshot are one object, which is quick."""
        frames = record.get("frames") or ()
        node = self._nodes_by_identity.get(identity := tuple(map(id, frames)))
        if node is None:
            places = tuple((frame["filename"], frame["line"], frame["name"]) for frame in frames)
            if places not in self._nodes:
                self._nodes[places] = self._tree.add(self._python_frames(places))
            node = self._nodes_by_identity[identity] = self._nodes[places]
        return node

    def _python_frames(self, places: tuple[tuple[str, int, str], ...]) -> Iterator[Frame]:
        for path, line, function in reversed(places):
            if is_python(path):
                file, user, checksum = self._name_file(path)
                yield Frame(file, line if 0 < line < 1 << 31 else None, str(function), user, None, checksum)


def is_python(path: str) -> bool:
    """Whether a frame with this file is Python's. The others are of PyTorch's C++."""
    return path.endswith(".py") or (path.startswith("<") and path != "<invalid>")


class _Replay:
    """One device's history in one snapshot.

    It says only what was asked for, and PyTorch counts the block that it gave: that is rounded up, and takes
    along a remainder that is too small to split off. So this follows where the large blocks lie.
    """

    def __init__(self, held: Allocations, settings: Record, node: Callable[[Record], int]) -> None:
        self._held, self._node = held, node
        self._edges: list[int] = []  # where large blocks begin and segments end
        self._reserved = 0
        self._splits_all = False  # as expandable segments do
        self._largest_split = largest if (largest := settings.get("max_split_size", -1)) > 0 else 1 << 63
        self._divisions = [count for _, count in (settings.get("roundup_power2_divisions") or {}).items()]

    def begin(self, segments: list[Record], trace: list[Record], time_ns: int) -> None:
        """Undo the history, and so learn of all that happened before it and that we have not heard of."""
        blocks = dict(_blocks(segments))
        ends = {segment["address"] + segment["total_size"] for segment in segments}
        self._reserved = sum(segment["total_size"] for segment in segments)
        self._splits_all = any(segment.get("is_expandable") for segment in segments)
        for event in reversed(trace):
            action = event["action"]
            if action == "alloc":
                blocks.pop(event["addr"], None)
            elif action in ("free_requested", "free_completed"):
                state = "active_allocated" if action == "free_requested" else "awaiting"
                blocks[event["addr"]] = {"state": state, "requested_size": event["size"]}
            elif sign := _RESERVING.get(action):
                self._reserved -= sign * event["size"]
                self._splits_all |= action.endswith("map")
                (ends.discard if sign > 0 else ends.add)(event["addr"] + event["size"])
        self._edges = sorted([*ends, *(at for at, block in blocks.items() if _asked(block) > _SMALL_BYTES)])

        held, used = self._held, {at for at, block in blocks.items() if block["state"] == "active_allocated"}
        for address in held.live.keys() - used - {"reserved"}:
            held.free(time_ns, address)
        held.reserve(time_ns, self._reserved)
        for address in sorted(used - held.live.keys()):
            block = blocks[address]
            size = block.get("size") or self._block_bytes(address, _asked(block))
            held.allocate(time_ns, address, size, self._node(block), seen=False)

    def follow(self, trace: list[Record], offset_ns: int) -> None:
        held, edges = self._held, self._edges
        for event in trace:
            action, size = event["action"], event["size"]
            time_ns = event["time_us"] * 1000 + offset_ns if "time_us" in event else 0
            if action == "alloc":
                held.allocate(
                    time_ns, event["addr"], self._block_bytes(event["addr"], size), self._node(event)
                )
                if size > _SMALL_BYTES:
                    bisect.insort(edges, event["addr"])
            elif action == "free_requested":
                held.free(time_ns, event["addr"])
            elif action == "free_completed" and size > _SMALL_BYTES:
                self._drop_edge(event["addr"])
            elif action == "oom":
                held.fail(time_ns, size, self._node(event), event.get("device_free", NONE))
            elif sign := _RESERVING.get(action):
                self._reserved += sign * size
                held.reserve(time_ns, self._reserved)
                if sign > 0:
                    bisect.insort(edges, event["addr"] + size)
                else:
                    self._drop_edge(event["addr"] + size)

    def _drop_edge(self, address: int) -> None:
        at = bisect.bisect_left(self._edges, address)
        if self._edges[at : at + 1] == [address]:
            del self._edges[at]

    def _block_bytes(self, address: int, asked: int) -> int:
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
