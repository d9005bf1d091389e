"""Which adapter, engine and process a context or hardware queue belonged to at a given time."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, labels_from
from gpugauge.columns.codes import Numbering
from gpugauge.importers.etl.events import START, STOP
from gpugauge.importers.etl.rows import Events, around, concatenate, distinct, first_known, nearest, pick
from gpugauge.importers.etl.scan import Scan
from gpugauge.importers.protocol import gpu
from gpugauge.model.source import VENDORS, Device

_ENGINE_TYPES = {
    1: "3D",
    2: "Video decode",
    3: "Video encode",
    4: "Video processing",
    5: "Scene assembly",
    6: "Copy",
    7: "Overlay",
    8: "Crypto",
}


class Lane(NamedTuple):
    """Something that runs one packet at a time: an engine, or one of the hardware queues that share one."""

    adapter: int
    node: int
    handle: int  # UNKNOWN for a whole engine. Otherwise its packets' times include waiting for other lanes.


class Engines:
    def __init__(self, scan: Scan) -> None:
        self.lanes_with_work: set[Lane] = set()
        self.hardware_queues = scan.take("hardware_queues")
        self._contexts, self._devices = scan.take("contexts"), scan.take("devices")
        self._hardware = scan.take("hardware")
        self._names = scan.engines
        self._adapters = Numbering(scan.adapters)
        self._only_adapter = next(iter(scan.adapters)) if len(scan.adapters) == 1 else UNKNOWN
        self._lane_numbers: Numbering[Lane] = Numbering()
        self._selections = Events.empty("time", "adapter", "handle", "node")

    def advance(self, selections: Events) -> None:
        """Take the next slice's selection events, in which the scheduler names a context's engine."""
        newest, _ = distinct(self._selections.handle)
        self._selections = concatenate([self._selections[newest], selections])

    def place(self, packets: Events, on_hardware_queues: bool) -> Events:
        """Adds `lane`, `context` and `owner` (a pid) to packets, which have a `handle` and a `time`."""
        context = packets.handle
        if on_hardware_queues:
            context = pick(self.hardware_queues.context, _alive(packets, self.hardware_queues), context)
        contexts = Events(handle=context, time=packets.time)
        created = _alive(contexts, self._contexts)
        device = _alive(contexts.having(handle=pick(self._contexts.device, created)), self._devices)
        adapter, node = pick(self._devices.adapter, device), pick(self._contexts.node, created)
        if (adapter == UNKNOWN).any():
            selected = nearest(contexts, self._selections, "handle")
            adapter = first_known(adapter, pick(self._selections.adapter, selected, self._only_adapter))
            node = first_known(node, pick(self._selections.node, selected))
        alone = np.where(on_hardware_queues | (node == UNKNOWN), packets.handle, UNKNOWN)
        owner = pick(self._devices.owner, device)
        return packets.having(
            lane=self._lanes(adapter, node, alone),
            context=context,
            owner=np.where(owner > 0, owner, UNKNOWN),
        )

    def devices_and_queues(self, lane: Ints) -> tuple[Ints, pa.DictionaryArray]:
        """The `device` and `queue` columns for packets that ran."""
        numbers, codes = np.unique(lane, return_inverse=True)
        lanes = [self._lane_numbers.keys[number] for number in numbers.tolist()]
        self.lanes_with_work.update(lanes)
        devices = self.device_numbers(np.array([each.adapter for each in lanes]))
        return devices[codes], labels_from(codes, map(self._engine_name, lanes))

    def device_numbers(self, adapters: Ints) -> Ints:
        handles, codes = np.unique(adapters, return_inverse=True)
        return np.array(self._adapters.numbers(handles.tolist()), np.int64)[codes]

    def devices(self) -> list[Device]:
        columns = (self._hardware.vendor, self._hardware.product, self._hardware.revision)
        facts = dict(zip(self._hardware.adapter.tolist(), np.stack(columns, 1).tolist(), strict=True))
        return [_device(index, *facts.get(handle, ())) for index, handle in enumerate(self._adapters.keys)]

    def _lanes(self, adapter: Ints, node: Ints, alone: Ints) -> Ints:
        examples, codes = distinct(adapter, node, alone)
        lanes = map(Lane._make, np.stack([adapter[examples], node[examples], alone[examples]], 1).tolist())
        return np.array(self._lane_numbers.numbers(lanes), np.int64)[codes]

    def _engine_name(self, lane: Lane) -> str:
        if lane.node == UNKNOWN:
            return f"context {lane.handle % 2**64:#x}"
        kind, given = self._names.get((lane.adapter, lane.node), (0, ""))
        title = given or _ENGINE_TYPES.get(kind)
        # Drivers give several engines one name, so the node is always part of it.
        return f"{title} (node {lane.node})" if title else f"node {lane.node}"


def _alive(uses: Events, lives: Events) -> Ints:
    """For each use of a handle, the row of `lives` for the object that had the handle then, or -1.

    Windows reuses handles. The row is the last one before the use, unless that is a stop. Failing that it is
    the next, unless that is a start: a late rundown and a stop both describe an object that already existed.
    """
    before, after = around(uses, lives, "handle")
    following = np.where(pick(lives.phase, after, START) != START, after, -1)
    return np.where(pick(lives.phase, before, STOP) != STOP, before, following)


def _device(index: int, vendor_id: int = 0, product_id: int = 0, revision: int = 0) -> Device:
    if not vendor_id:
        return Device(index=index)
    # The events hold no marketing name. The PCI ids are what a user can look one up by.
    name = f"{VENDORS.get(vendor_id, 'GPU')} {vendor_id:04x}:{product_id:04x}"
    return gpu(vendor_id, index=index, name=name, product_id=product_id, stepping=revision)
