"""What the traces of AMD's GPUs have in common, whichever profiler wrote them."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated

import numpy as np
import pyarrow as pa
from msgspec import Meta, Struct

from gpugauge.attribution.ranges import only
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import column, integers, same_label, triples, with_columns
from gpugauge.columns.codes import Numbering, in_order, label_rows, map_rows, named, relabelled
from gpugauge.importers.formats import ROCPROFV3
from gpugauge.importers.protocol import AMD, gpu
from gpugauge.importers.records import Records
from gpugauge.model.source import Device, Source
from gpugauge.model.tables import Batch
from gpugauge.model.units import duration

_TRANSFER = re.compile(r"(MEMORY_COPY_|__amd_rocclr_(copy|(?P<fill>fill))).*")
# Neighbours on a queue do overlap, by some microseconds.
_OVERRUN_NS = 1_000_000
_DEVICE_WAIT = re.compile("hipDeviceSynchronize")
_DESCRIPTOR_SUFFIX = re.compile(r"(\.kd| \[clone \.kd\]| \(\.kd\))$")


class _Uuid(Struct):
    bytes: dict[str, Annotated[int, Meta(ge=0, le=255)]] = {}


class _MemoryBank(Struct):
    size_in_bytes: Annotated[int, Meta(ge=0, lt=1 << 62)] = 0


class Agent(Struct):
    """A GPU or a CPU, as rocprofv3 describes it in JSON."""

    product_name: str | None = None
    device_id: Annotated[int, Meta(ge=0, lt=1 << 32)] | None = None
    uuid: _Uuid | None = None
    mem_banks: list[_MemoryBank] = []

    def device(self, index: int) -> Device:
        # The first eight bytes are the id that rocminfo prints, lowest first.
        uuid = bytes(self.uuid.bytes.get(f"value{at}", 0) for at in range(8)) if self.uuid else b""
        return gpu(
            AMD,
            index=index,
            name=self.product_name or None,
            uuid=f"GPU-{uuid[::-1].hex()}" if any(uuid) else None,
            product_id=self.device_id or None,
            memory_bytes=max((bank.size_in_bytes for bank in self.mem_banks), default=0) or None,
        )


class Node(Struct, frozen=True):
    """The machine, under rocprofv3's names."""

    hostname: str | None = None
    system_name: str | None = None
    release: str | None = None
    hardware_name: str | None = None

    def describe(self, source: Source) -> None:
        source.host, source.architecture = self.hostname, self.hardware_name
        source.os = " ".join(filter(None, (self.system_name, self.release))) or None


def read_rocprof(rows: Iterable[Batch], agents: Mapping[int, Agent], source: Source) -> Iterator[Batch]:
    """Joins the rows of any of rocprof's formats. `rows` are for `Records`, and `agents` go by `device`."""
    records = Records()
    source.api, source.records = "HIP", records.add_all(rows)
    source.devices = [agents.get(index, Agent()).device(index) for index in records.devices()]
    mend(records, source)
    return records.batches(source, f"The trace holds no kernels. Record it with: {ROCPROFV3}")


def kernels(rows: pa.Table, work_items: Ints, block: Ints) -> Batch:
    """Work from rocprof's dispatches, whose `name` is still a symbol and whose `queue` a number."""
    name, queue = relabelled(rows["name"], kernel_name), relabelled(rows["queue"], "queue {}".format)
    shape, kind = launch_shape(work_items, block), same_label("kernel", len(rows))
    return Batch("work", with_columns(rows, **shape, name=name, queue=queue, kind=kind))


def copies(rows: pa.Table, origin: Ints, destination: Ints) -> Batch:
    """Work from rocprof's copies between these agents, whose `name` is like MEMORY_COPY_HOST_TO_DEVICE.

    Each direction is a queue. A copy from host to host is no GPU work, and is left out.
    """
    direction = relabelled(rows["name"], direction_of)
    columns = {
        "name": relabelled(rows["name"], lambda text: f"Memcpy {direction_of(text) or text}"),
        "queue": relabelled(direction, "copies {}".format),
        "kind": same_label("copy", len(rows)),
        "device": column(np.where(map_rows(lambda way: way == "HtoD", direction), destination, origin)),
    }
    on_gpu = map_rows(lambda way: way != "HtoH", direction) > 0
    return Batch("work", only(with_columns(rows, **columns, direction=direction), on_gpu))


def are_markers(domains: pa.Array) -> Bools:
    """Which of rocprof's calls are ROCTx ranges, from domains such as MARKER_CORE_API."""
    return map_rows(lambda domain: "MARKER" in (domain or "").upper(), domains) > 0


def kernel_name(symbol: str) -> str:
    """A kernel's name, without the ending such as ".kd" that rocprof gives it."""
    return _DESCRIPTOR_SUFFIX.sub("", symbol)


def launch_shape(work_items: Ints, block: Ints) -> dict[str, pa.Array]:
    """The `grid` and `block` columns, from arrays of shape (rows, 3).

    rocprof gives a grid in work-items, and a capture stores it in blocks.
    """
    x, y, z = ((block < 1) | (work_items < 0)).T
    unknown = x | y | z
    return {
        "grid": triples(-(-work_items // np.maximum(block, 1)), unknown),
        "block": triples(block, unknown),
    }


def direction_of(operation: str) -> str | None:
    """Turns text such as HOST_TO_DEVICE into HtoD."""
    ends = re.search("(HOST|DEVICE)_TO_(HOST|DEVICE)", operation.upper())
    return f"{ends[1][0]}to{ends[2][0]}" if ends else None


def mend(records: Records, source: Source) -> None:
    """Mark ROCm's own copy and fill kernels as copies and memsets, and clip impossible durations."""
    if len(work := records.take_work()):
        waits = records.calls_named(_DEVICE_WAIT)
        records.add("work", _without_overruns(_with_transfers(work), waits, source))


def _with_transfers(work: pa.Table) -> pa.Table:
    """The work with `kind` and `direction` set for the kernels that ROCm copies and fills with."""
    if not named(work, _TRANSFER).any():
        return work
    named_by = work.select([name for name in ("name", "direction") if name in work.column_names]).columns
    kind, direction = label_rows(_kind, work["name"], work["kind"]), label_rows(_direction, *named_by)
    return with_columns(work, kind=kind, direction=direction)


def _without_overruns(work: pa.Table, waits: pa.Table, source: Source) -> pa.Table:
    """The work with each impossible duration cut at the start of the next kernel on its queue.

    ROCm sometimes stamps a kernel's end late, by up to seconds. A queue runs its launches in order, so a
    kernel cannot be running long after the next launch has ended, or after a later one of the `waits`
    for the whole device has. The latter cuts the last kernel of a queue.
    """
    kernels = np.flatnonzero(map_rows(lambda kind: kind == "kernel", work["kind"]))
    queues = Numbering[object]()
    queue = map_rows(lambda *own: queues.number(own), work["device"], work["pid"], work["queue"])
    start, end, launch = (integers(work[name]) for name in ("start_ns", "end_ns", "correlation"))
    order = kernels[np.argsort(start[kernels], kind="stable")]
    order = order[in_order(queue[order])]
    this, following = order[:-1], order[1:]
    late = (queue[this] == queue[following]) & (end[this] - end[following] > _OVERRUN_NS)
    # The branches of one graph launch do run side by side.
    late &= (launch[this] != launch[following]) | (launch[this] < 0)
    limit = np.minimum(end, _ends_of_waits(work, waits))
    limit = np.where(end - limit > _OVERRUN_NS, limit, end)
    limit[this[late]] = np.minimum(limit[this[late]], start[following[late]])
    if not len(this := np.flatnonzero(limit < end)):
        return work
    source.details["clipped_durations"] = len(this)
    source.warnings.append(
        f"{source.file} has kernels of an impossible length, up to {duration((end - start)[this].max())}: "
        f"they outlast later ones on their queue, or a wait for the GPU. They were clipped: {len(this):,}."
    )
    return with_columns(work, end_ns=column(limit))


def _ends_of_waits(work: pa.Table, waits: pa.Table) -> Ints:
    """For each piece of work, the end of the first wait after its launch, or else its own end.

    A wait does not say which GPU it is for, so waits are used only in a trace of one GPU and one process.
    """
    start, end, launch = (integers(work[name]) for name in ("start_ns", "end_ns", "correlation"))
    if len(waits["pid"].unique()) != 1 or any(len(work[by].unique()) > 1 for by in ("device", "pid")):
        return end
    waits = waits.sort_by("correlation")
    following = np.searchsorted(integers(waits["correlation"].drop_null()), launch, side="right")
    waited = np.append(integers(waits["end_ns"].filter(waits["correlation"].is_valid())), -1)[following]
    return np.where((launch > 0) & (waited > start), waited, end)


def _kind(name: str | None, kind: str) -> str:
    transfer = _TRANSFER.fullmatch(name or "")
    return kind if transfer is None else "memset" if transfer["fill"] else "copy"


def _direction(name: str | None, known: str | None = None) -> str | None:
    return known or (direction_of(name) if name and name.startswith("MEMORY_COPY_") else None)
